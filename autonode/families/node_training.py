"""Fit one NODE: build the network, train it with early stopping, and keep the best checkpoint average."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.families.base import FitContext, FoldData, Params, deserialize_arrays, serialize_arrays
from autonode.node.features import NodeFeatures
from autonode.node.frozen import FrozenNetwork
from autonode.node.kernels.cpu.qhadam import qhadam_update
from autonode.node.links import ALPHAS, average_group_predictions
from autonode.node.loss_gradients import get_loss_gradient
from autonode.node.losses import build_objective, squared_error
from autonode.node.network import NodeNetwork
from autonode.node.training.memory import MemoryPlan, estimate_training_bytes, plan_memory
from autonode.node.training.seeding import fork_seeded_rng
from autonode.node.training.trainer import Trainer, TrainingConfig
from autonode.support.jit import lock_compilation

_MAX_EMBEDDED_FEATURES = 256
_TRAINING_ROWS_PER_VALIDATION_ROW = 3  # keeps validation to about a tenth of the time
_USABLE_GPU_FRACTION = 0.9
_IMPORT_PID = os.getpid()


@cache
def warm_up() -> None:
    """Load the kernels or, the first time on a machine, compile them."""
    arrays = [np.eye(2, dtype=np.float32), np.zeros(2, np.float32)]
    with torch.random.fork_rng([]):
        network = NodeNetwork(2, 1, trees=1, depth=2, head="linear", embedding_dim=1)
    with lock_compilation(qhadam_update):
        trainer = Trainer(network, arrays, TrainingConfig(squared_error, 2, 0.0, MemoryPlan(2, True), 0), "cpu")
        trainer.train(1, 0.0, math.inf)
        trainer.predict_group_outputs(trainer.checkpoints.last, arrays[0])


def fit(data: FoldData, params: Params, context: FitContext) -> dict[str, np.ndarray]:
    """Implement `Family.fit`, returning the model as arrays for `families.node` to serialize."""
    train, valid = data.train, data.valid

    def encode_features() -> tuple[NodeFeatures, np.ndarray, np.ndarray]:
        features, inputs = NodeFeatures.fit(train, context.task, params["linearity"])
        return features, np.ascontiguousarray(inputs), features.transform(valid)

    features, inputs, valid_inputs = data.prepare_once(params["linearity"], encode_features)
    with _isolate_torch_settings(context):
        frozen = _fit_network(inputs, features.continuous_count, train.labels, valid_inputs, params, context)
    return features.to_arrays() | frozen.to_arrays() | {"link_alpha": np.array([ALPHAS[params["link"]]])}


@contextmanager
def _isolate_torch_settings(context: FitContext) -> Iterator[None]:
    """Make the fit independent of the caller's global torch settings, and restore them afterwards."""
    device = torch.device(context.device)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(context.threads if os.getpid() == _IMPORT_PID else 1)  # OpenMP hangs after a fork
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for mode in (torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False)):
            stack.enter_context(mode)
        if torch.get_default_device().type != "cpu":  # only if needed: this context slows every torch call
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(fork_seeded_rng(context.seed, device))
        if device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32"
            stack.callback(torch.cuda.empty_cache)  # the next fit on this GPU may be another family's
            stack.callback(gc.collect)
        yield


def _fit_network(
    inputs: np.ndarray,
    continuous_count: int,
    labels: Labels,
    valid_inputs: np.ndarray,
    params: Params,
    context: FitContext,
) -> FrozenNetwork:
    task = context.task
    loss_options = params["loss"], params["link"], params["label_smoothing"]
    loss, targets = build_objective(task, labels, *loss_options)
    arrays = [inputs, targets, *([] if labels.weights is None else [labels.weights.astype(np.float32)])]
    network, memory_plan = _build_network(inputs, continuous_count, params, context)
    _initialize_bias(network, labels, task, params)
    config_options = {name: params[name] for name in ("batch_size", "weight_decay", "averaged_checkpoints", "beta2")}
    config = TrainingConfig(
        loss,
        memory=memory_plan,
        seed=context.seed,
        loss_gradient=get_loss_gradient(task, *loss_options),
        **config_options,
    )
    if context.loss:
        config = replace(config, loss=context.loss, loss_gradient=None, is_capturable=False)
    trainer_class: Any = Trainer
    if context.other_devices:
        trainer_class = import_module("autonode.node.training.distributed").DistributedTrainer
    trainer = trainer_class(network, arrays, config, context.device)
    best_parameters = _initialize_or_restore(trainer, context)
    with ExitStack() as stack:
        if context.other_devices:
            stack.enter_context(trainer.start_workers(context.other_devices))
        return _run_training_loop(trainer, best_parameters, valid_inputs, params, context)


def _build_network(
    inputs: np.ndarray, continuous_count: int, params: Params, context: FitContext
) -> tuple[NodeNetwork, MemoryPlan]:
    task, feature_count, layer_count = context.task, inputs.shape[1], params["layers"]
    output_count = 3 * params["components"] if task.has_distribution else task.output_count
    group_count = params["groups"] if params["head"] == "linear" else 1
    tree_count = math.ceil(params["total_trees"] / layer_count / group_count) * group_count
    embedding_dim = min(params["embedding_dim"], _MAX_EMBEDDED_FEATURES // max(continuous_count, 1))

    channel_count = params["tree_dim"] if params["head"] == "linear" else max(params["tree_dim"], output_count)
    selectable_count = feature_count + continuous_count * embedding_dim + params["mixes"]
    required_bytes = estimate_training_bytes(
        selectable_count, layer_count, tree_count, params["depth"], channel_count, params["averaged_checkpoints"]
    )
    if (device := torch.device(context.device)).type == "cuda":
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory
        available_bytes = gpu_bytes * context.gpu_fraction * _USABLE_GPU_FRACTION
        memory_plan = plan_memory(*required_bytes, inputs.nbytes, available_bytes)
    else:
        memory_plan = plan_memory(*required_bytes, 0, context.memory_bytes)

    names = ("depth", "tree_dim", "head", "mixes", "frequency_scale", "dropout", "split_scale", "choice", "alpha")
    options: Params = {name: params[name] for name in names}
    options |= {"embedded_features": continuous_count, "embedding_dim": embedding_dim, "groups": group_count}
    return NodeNetwork(feature_count, output_count, layer_count, tree_count, **options), memory_plan


def _initialize_bias(network: NodeNetwork, labels: Labels, task: Task, params: Params) -> None:
    """Initialize a linear head's bias from the marginal distribution of the target."""
    if params["head"] != "linear":
        return
    if task.has_distribution:  # components that start apart find separate modes
        component_count = params["components"]
        means = np.quantile(labels.target, (np.arange(component_count) + 0.5) / component_count)
        log_scales = np.full(component_count, -math.log(component_count))
        bias = np.stack([np.zeros(component_count), means, log_scales], 1).ravel()
    elif task.is_regression or params["link"] != "softmax":
        return
    else:
        logits = np.log(labels.compute_class_totals(len(task.classes)) + 0.5)
        bias = logits[1:] - logits[0] if task.kind == "binary" else logits - logits.mean()
    network.bias.data[:] = torch.from_numpy(bias)[:, None]


def _initialize_or_restore(trainer: Trainer, context: FitContext) -> list[torch.Tensor]:
    """Return the best checkpoint average so far and the last checkpoint in it, or an empty list for a new fit."""
    if context.checkpoint is None:
        trainer.initialize()
        return []
    state = deserialize_arrays(context.checkpoint)
    trainer.restore_state(state)
    context.early_stopping.restore_state(state)
    return list(torch.tensor(state["best"], device=trainer.device))


def _run_training_loop(
    trainer: Trainer, best_parameters: list[torch.Tensor], valid_inputs: np.ndarray, params: Params, context: FitContext
) -> FrozenNetwork:
    """Train while validating the average of the latest checkpoints, and return the network with the best average."""
    early_stopping, batch_size = context.early_stopping, trainer.batches.batch_size
    interval, stopping_steps = params["checkpoint_steps"], params["patience"]
    if params["shorten_for_small_tables"]:
        interval = int(np.clip(len(trainer.batches.arrays[0]) // batch_size, 4, interval))
        stopping_steps = stopping_steps * interval // params["checkpoint_steps"]
    steps_per_validation = len(valid_inputs) * _TRAINING_ROWS_PER_VALIDATION_ROW / batch_size
    checkpoints_per_validation = math.ceil(steps_per_validation / interval)

    def predict(parameters: torch.Tensor) -> np.ndarray:
        group_outputs = trainer.predict_group_outputs(parameters, valid_inputs)
        return average_group_predictions(group_outputs, context.task, ALPHAS[params["link"]])

    def compute_loss(predictions: np.ndarray) -> float:
        return early_stopping.metric.compute_loss(early_stopping.labels, predictions)

    def serialize_state() -> bytes:
        best_state = {"best": torch.stack(best_parameters).numpy(force=True)}
        return serialize_arrays(trainer.get_state() | early_stopping.get_state() | best_state)

    should_continue = True
    while should_continue and trainer.step_count < params["max_steps"]:
        if best_parameters:
            context.offer_checkpoint(serialize_state)
        for _ in range(checkpoints_per_validation):
            step_count = min(interval, params["max_steps"] - trainer.step_count)
            trainer.train(step_count, params["learning_rate"], early_stopping.deadline)
            if early_stopping.is_past_deadline() or trainer.step_count == params["max_steps"]:
                break
        averaged = trainer.checkpoints.compute_mean()
        should_continue = early_stopping.update(trainer.step_count, predict(averaged), stopping_steps)
        if early_stopping.best_step == trainer.step_count or not best_parameters:
            best_parameters = [averaged, trainer.checkpoints.last]
        if context.validates_last_checkpoint:
            last_predictions = predict(trainer.checkpoints.last)
            if np.isfinite(last_predictions).all():
                early_stopping.unaveraged_curve.append((trainer.step_count, compute_loss(last_predictions)))
    for name, parameters in zip(("averaged", "last_checkpoint"), best_parameters, strict=True):
        early_stopping.extra_losses[name] = compute_loss(predict(parameters))
    with trainer.use_parameters(best_parameters[0]) as network:
        return network.freeze()
