"""The NODE family. Training needs torch; a saved model predicts with NumPy and Numba alone."""

from importlib import import_module

from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict, deserialize_arrays, serialize_arrays
from autonode.node.features import NodeFeatures
from autonode.node.frozen import FrozenNetwork
from autonode.node.links import average_group_predictions

_TRAINING_MODULE = "autonode.families.node_training"


def warm_up() -> None:
    import_module(_TRAINING_MODULE).warm_up()


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    return {"model.safetensors": serialize_arrays(import_module(_TRAINING_MODULE).fit(data, params, context))}


def deserialize_model(files: Files) -> tuple[NodeFeatures, FrozenNetwork, float]:
    """Return the feature encoder, the network, and the entmax α of the link from logits to probabilities."""
    arrays = deserialize_arrays(files["model.safetensors"])
    alpha = float(arrays["link_alpha"][0]) if "link_alpha" in arrays else 1.0  # format 1 had only softmax
    return NodeFeatures.from_arrays(arrays), FrozenNetwork.from_arrays(arrays), alpha


def load(files: Files, task: Task, threads: int) -> Predict:
    features, network, alpha = deserialize_model(files)
    return lambda table: average_group_predictions(
        network.predict_group_outputs(features.transform(table), threads), task, alpha
    )
