"""A training step directly on the CPU kernels, without autograd, whose overhead is large on small steps."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from autonode.node.kernels import dispatch
from autonode.node.kernels.cpu import fused_network, sparse_selectors
from autonode.node.network import NodeNetwork
from autonode.node.training.optimizer import QHAdam


class CpuStep:
    """Holds views of the parameters, their gradients and `batch`, so these must not be reallocated."""

    def __init__(self, network: NodeNetwork, optimizer: QHAdam, batch: np.ndarray) -> None:
        dense, self._tensors = network.get_tensors()
        self._network, self._optimizer, self._batch = network, optimizer, batch
        self._dense, self._head_requires_grad = dispatch.to_arrays(dense), dense.head.requires_grad
        self._layers = [dispatch.to_arrays(layer) for layer in self._tensors]
        self._entmax_thresholds = [sparse_selectors.create_entmax_thresholds(layer[0]) for layer in self._layers]
        self._gradients = [optimizer.get_gradient_view(tensor).numpy() for tensor in chain(dense, *self._tensors)]
        self._state: fused_network.ForwardState | None = None

    def __call__(self, loss_gradient: Callable[[np.ndarray], np.ndarray]) -> None:
        """Take one step. `loss_gradient` maps the outputs to the loss's gradient with respect to them."""
        thread_count = dispatch.choose_thread_count(len(self._batch), self._tensors)
        layers = [
            fused_network.build_layer_from_logits(layer, thread_count, thresholds)
            for layer, thresholds in zip(self._layers, self._entmax_thresholds, strict=True)
        ]
        *embedding, head, bias = self._dense
        head_factor = np.asarray(self._network.draw_head_factor(), np.float32)
        network = fused_network.FusedNetwork([*embedding, head * head_factor, bias], layers, self._head_requires_grad)
        self._state = self._state or network.allocate_state(len(self._batch))
        d_outputs = loss_gradient(network.forward(self._batch, thread_count, self._state))
        network.backward(d_outputs, self._state, thread_count, self._gradients)
        self._gradients[len(embedding)] *= head_factor
        self._optimizer.apply_update()
