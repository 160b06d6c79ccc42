"""A penalized additive model: a linear spline of each number, and an effect for each category.

It takes NODE's inputs. A spline is a sum of ramps between knots, so a ridge penalty on them favors a straight line.
"""

from itertools import pairwise

import numpy as np

from autonode.data.table import Table
from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict, deserialize_arrays, serialize_arrays
from autonode.families.convex import Arrays, PenalizedModel, follow_penalty_path, predict_from_basis, predict_in_blocks
from autonode.node import features as node_features
from autonode.node.features import NodeFeatures

Array = np.ndarray
_KNOT_RANGE = 2.5  # in standard deviations
_MAX_BASIS_COUNT, _MAX_BASIS_CELL_COUNT = 1000, 100_000_000  # beyond these there are fewer knots
_MAX_DECOMPOSED_COUNT = 1200  # beyond this an eigendecomposition costs more iterations than it saves
_HESSIAN_ROW_COUNT = 6000
_FIRST_PENALTY, _GROWTH, _MAX_STEP = 1200.0, 3, 3**11
_MAX_ITERATIONS = 20


def warm_up() -> None:
    node_features.warm_up()


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    features, inputs = NodeFeatures.fit(data.train, context.task, params["linearity"])
    max_ramp_count = min(_MAX_BASIS_COUNT, _MAX_BASIS_CELL_COUNT // len(inputs)) - inputs.shape[1]
    ramp_count = max(min(params["segments"], max_ramp_count // max(features.continuous_count, 1)), 1)
    knots = np.linspace(-_KNOT_RANGE, _KNOT_RANGE, ramp_count + 1 if ramp_count > 1 else 0, dtype=np.float32)
    basis = _expand_splines(inputs, features, knots)
    valid_basis = _expand_splines(features.transform(data.valid), features, knots)
    model = PenalizedModel(basis, data.train.labels, context)
    penalties = np.ones((basis.shape[1], 1), np.float32)  # relative
    penalties[inputs.shape[1] :] = params["smoothness"] * 2 * _KNOT_RANGE / ramp_count
    if basis.shape[1] <= _MAX_DECOMPOSED_COUNT:
        scales = penalties**-0.5
        eigenvalues, vectors = np.linalg.eigh(scales * model.estimate_hessian(_HESSIAN_ROW_COUNT) * scales.T)
        hessian_diagonal, vectors = eigenvalues.clip(0)[:, None], scales * vectors
    else:
        hessian_diagonal, vectors = model.mean_hessian * np.einsum("ij,ij->j", basis, basis)[:, None], None

    def fit_at_step(step: int) -> Arrays:
        strength = _FIRST_PENALTY / step

        def precondition_gradient(gradient: Array) -> Array:
            if vectors is None:
                return gradient / (hessian_diagonal + strength * penalties)
            return vectors @ (vectors.T @ gradient / (hessian_diagonal + strength))

        return model.fit_coefficients(
            lambda weights: strength * penalties * weights, precondition_gradient, _MAX_ITERATIONS
        )

    coefficients = follow_penalty_path(
        fit_at_step, lambda each: predict_from_basis(valid_basis, each, context.task), _GROWTH, _MAX_STEP, context
    )
    return {"model.safetensors": serialize_arrays(features.to_arrays() | coefficients | {"spline_knots": knots})}


def load(files: Files, task: Task, threads: int) -> Predict:
    arrays = deserialize_arrays(files["model.safetensors"])
    features = NodeFeatures.from_arrays(arrays)

    def predict_block(inputs: Array) -> Array:
        return predict_from_basis(_expand_splines(inputs, features, arrays["spline_knots"]), arrays, task)

    def predict(table: Table) -> Array:
        return predict_in_blocks(predict_block, features.transform(table))

    return predict


def _expand_splines(inputs: Array, features: NodeFeatures, knots: Array) -> Array:
    """Return `inputs`, then a ramp of each continuous one for each segment between `knots`."""
    if not len(knots):
        return inputs
    continuous = inputs.T[: features.continuous_count]
    return np.concatenate([inputs.T, *(continuous.clip(low, high) for low, high in pairwise(knots))]).T
