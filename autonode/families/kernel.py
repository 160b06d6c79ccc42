"""Kernel ridge and logistic regression with a Laplace kernel on a learned metric, in Nyström form.

The metric is the average outer product of a pilot model's gradients, as in recursive feature machines (Radhakrishnan
et al., 2024). Each center is the mean of several neighboring rows, so the saved model holds no training row.
"""

from importlib import import_module

import numpy as np

from autonode.data.table import Table
from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict, deserialize_arrays, serialize_arrays
from autonode.families.convex import (
    Arrays,
    Objective,
    PenalizedModel,
    follow_penalty_path,
    predict_from_basis,
    predict_in_blocks,
)
from autonode.node import features as node_features
from autonode.node.features import NodeFeatures

Array = np.ndarray
_PILOT_ROW_COUNT, _PILOT_CENTER_COUNT, _PILOT_PENALTY = 4000, 500, 0.3
_GRADIENT_ROW_COUNT, _MAX_GRADIENT_OUTPUT_COUNT = 1500, 8
_MAX_COLUMN_COUNT, _MAX_DIMENSION = 384, 128
_BANDWIDTH_ROW_COUNT = 300
_ROWS_PER_CENTER, _NEIGHBOR_POOL_SIZE = 3, 6000
_MAX_KERNEL_CELL_COUNT = 60_000_000  # beyond this it trains on a sample
_HESSIAN_ROW_COUNT = 20_000
_FIRST_PENALTY, _GROWTH, _MAX_STEP = 7.5, 4, 4**7
_MIN_DISTANCE, _JITTER = 2e-3, 1e-3  # above float32's rounding errors


def warm_up() -> None:
    import_module("scipy.linalg")
    node_features.warm_up()


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    from scipy.linalg import cho_solve

    task = context.task
    rows = np.random.default_rng(context.seed).permutation(len(data.train))
    train = data.train.take(rows[: _MAX_KERNEL_CELL_COUNT // params["centers"]])
    features, inputs = NodeFeatures.fit(train, task, params["linearity"])
    targets = Objective.from_labels(train.labels, task).targets
    pilot_inputs, pilot_targets = inputs[:_PILOT_ROW_COUNT], targets[:_PILOT_ROW_COUNT]
    columns = _select_columns(pilot_inputs, pilot_targets)
    learned = _learn_projection(pilot_inputs[:, columns], pilot_targets, params, context)
    projection = np.zeros((inputs.shape[1], learned.shape[1]), np.float32)
    projection[columns] = learned
    points = inputs @ projection
    centers = _choose_centers(points, params["centers"])
    model = PenalizedModel(_compute_kernel(points, centers), train.labels, context)
    valid_basis = _compute_kernel(features.transform(data.valid) @ projection, centers)
    hessian, penalty = model.estimate_hessian(_HESSIAN_ROW_COUNT), _compute_kernel(centers, centers)
    penalty += _JITTER * np.eye(len(centers), dtype=np.float32)

    def fit_at_step(step: int) -> Arrays:
        strength = model.mean_hessian * _FIRST_PENALTY / step
        factor = _factorize(hessian + strength * penalty)
        return model.fit_coefficients(
            lambda weights: strength * (penalty @ weights),
            lambda gradient: cho_solve(factor, gradient, check_finite=False),
            4 if task.is_regression else 10,
        )

    coefficients = follow_penalty_path(
        fit_at_step, lambda each: predict_from_basis(valid_basis, each, task), _GROWTH, _MAX_STEP, context
    )
    arrays = features.to_arrays() | coefficients | {"projection": projection, "centers": centers}
    return {"model.safetensors": serialize_arrays(arrays)}


def load(files: Files, task: Task, threads: int) -> Predict:
    arrays = deserialize_arrays(files["model.safetensors"])
    features = NodeFeatures.from_arrays(arrays)
    # The products cancel heavily. In float32, a row's result would depend on how BLAS blocks its batch.
    arrays |= {name: arrays[name].astype(np.float64) for name in ("projection", "centers", "weights")}
    centers = _augment_centers(arrays["centers"])

    def predict_block(inputs: Array) -> Array:
        distances = _compute_distances(inputs @ arrays["projection"], centers)
        return predict_from_basis(np.exp(np.negative(distances, out=distances), out=distances), arrays, task)

    def predict(table: Table) -> Array:
        return predict_in_blocks(predict_block, features.transform(table))

    return predict


def _select_columns(inputs: Array, targets: Array) -> Array:
    """Return the columns that covary most with the target. Learning a metric is cubic in their number."""
    covariances = np.square(inputs.T @ (targets - targets.mean(0))).sum(1)
    return np.sort(np.argsort(-covariances, kind="stable")[:_MAX_COLUMN_COUNT])


def _learn_projection(inputs: Array, targets: Array, params: Params, context: FitContext) -> Array:
    """Return shape (input_count, dimension), which stretches the directions in which the target changes."""
    from scipy.linalg import cho_solve

    def normalize_scale(projection: Array) -> Array:
        points = inputs[:_BANDWIDTH_ROW_COUNT] @ projection
        distance = np.sqrt(2 * points.var(0).sum()) or 1  # the root mean square between two rows
        return (projection / (distance * params["bandwidth"])).astype(np.float32)

    projection, targets = normalize_scale(np.eye(inputs.shape[1])), targets - targets.mean(0)
    for _ in range(params["metric_iterations"]):
        if context.early_stopping.is_past_deadline():
            break
        points = inputs @ projection
        centers = points[:_PILOT_CENTER_COUNT]
        distances = _compute_distances(points, _augment_centers(centers))
        kernel = np.exp(-distances)
        centered = kernel - kernel.mean(0)
        factor = _factorize(centered.T @ centered + _PILOT_PENALTY * kernel[: len(centers)])
        weights = cho_solve(factor, centered.T @ targets[:, :_MAX_GRADIENT_OUTPUT_COUNT]).astype(np.float32)
        rows = slice(-_GRADIENT_ROW_COUNT, None)
        derivatives = kernel[rows] / distances[rows] * (distances[rows] > 2 * _MIN_DISTANCE)  # 0 at a center
        gradients = np.vstack(
            [derivatives @ (each * centers) - derivatives @ each * points[rows] for each in weights.T[..., None]]
        )
        metric = projection @ (gradients.T @ gradients).astype(np.float64) @ projection.T
        if not metric.any():
            break
        metric += params["diagonal_weight"] * (np.diag(metric.diagonal()) - metric)
        eigenvalues, vectors = np.linalg.eigh(metric)
        projection = normalize_scale((vectors * np.sqrt(eigenvalues.clip(0)))[:, -_MAX_DIMENSION:])
    return projection


def _choose_centers(points: Array, count: int) -> Array:
    pool = points[: max(_NEIGHBOR_POOL_SIZE, count)]
    augmented, neighbor_count = _augment_centers(pool), min(_ROWS_PER_CENTER, len(pool))

    def average_neighbors(block: Array) -> Array:
        distances, total = _compute_distances(block, augmented), np.zeros_like(block)
        for _ in range(neighbor_count):
            total += pool[nearest := distances.argmin(1)]
            distances[np.arange(len(block)), nearest] = np.inf
        return total / neighbor_count

    return np.unique(predict_in_blocks(average_neighbors, pool[:count]), axis=0)


def _factorize(matrix: Array) -> tuple[Array, bool]:
    """Return the Cholesky factor of a matrix that float32's rounding may have left slightly indefinite."""
    from scipy.linalg import cho_factor

    jitter = 1e-5 * matrix.diagonal().mean()
    while True:
        try:
            return cho_factor(matrix + np.diag(np.full(len(matrix), jitter, np.float32)), overwrite_a=True)
        except np.linalg.LinAlgError:
            jitter = 10 * jitter + 1e-9


def _augment_centers(centers: Array) -> Array:
    """Return shape (dimension + 2, center_count), with which squared distances are one matrix product."""
    return np.vstack([-2 * centers.T, np.square(centers).sum(1), np.ones(len(centers), np.float32)])


def _compute_distances(points: Array, augmented_centers: Array) -> Array:
    # Smoothed near zero, where a square root would amplify the rounding errors of the product.
    norms = np.square(points).sum(1) + _MIN_DISTANCE**2
    squares = np.column_stack([points, np.ones(len(points), np.float32), norms]) @ augmented_centers
    squares = squares.astype(np.float32, copy=False)
    return np.sqrt(np.maximum(squares, _MIN_DISTANCE**2, out=squares), out=squares)


def _compute_kernel(points: Array, centers: Array) -> Array:
    augmented = _augment_centers(centers)
    return predict_in_blocks(lambda block: np.exp(-_compute_distances(block, augmented)), points)
