"""A training step directly on the GPU kernels. It has a third of autograd's launches, and overlaps some of them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from autonode.node.kernels.gpu import embedding, fused_forest, loss_gradient, qhadam
from autonode.node.kernels.gpu.streams import SideStreams, get_side_streams
from autonode.node.kernels.reference import DenseTensors, LayerTensors
from autonode.node.loss_gradients import LossGradient, squared_error_gradient
from autonode.node.network import NodeNetwork
from autonode.node.training.cuda_graph import CudaGraphRunner
from autonode.node.training.optimizer import QHAdam


class GpuStep:
    """Holds the parameters and `batch`, so these must not be reallocated.

    Args:
        batch: The features, the targets and, optionally, the sample weights.
        gradient_function: The closed-form loss gradient, or None to use autograd for the loss.
        is_capturable: Replay the step as a CUDA graph.
    """

    def __init__(
        self,
        network: NodeNetwork,
        optimizer: QHAdam,
        batch: Sequence[Tensor],
        gradient_function: LossGradient | None,
        is_capturable: bool,
    ) -> None:
        self._network = network
        self._batch = batch
        self._loss_gradient_function = gradient_function
        device = batch[0].device
        self._dense, self._layers = network.get_tensors()
        self._d_dense = DenseTensors(*map(optimizer.get_gradient_view, self._dense))
        self._d_layers = [LayerTensors(*map(optimizer.get_gradient_view, layer)) for layer in self._layers]
        # The layers' parameters come last in the optimiser's flat tensor.
        self._update_groups = optimizer.split_before([layer.logits for layer in self._layers[1:]])
        self._graph_runner = CudaGraphRunner(device) if is_capturable and device.type == "cuda" else None
        self._streams = SideStreams(get_side_streams(device) if self._graph_runner else ())
        # Activation slices: the features, their periodic embedding, their mixes and the trees' outputs.
        features_end = fused_forest.PADDING + network.in_features
        outputs_start = fused_forest.get_output_offset(self._layers)
        mixes_start = outputs_start - len(self._dense.mixes)
        self._features, self._periodic = slice(fused_forest.PADDING, features_end), slice(features_end, mixes_start)
        self._mixes, self._outputs = slice(mixes_start, outputs_start), slice(outputs_start, None)

    def __call__(self, loss: Callable[[Tensor], Tensor]) -> None:
        """Take one step. `loss` takes the whole batch's outputs, and is used only without `gradient_function`."""
        if self._graph_runner:
            self._graph_runner(partial(self._run, loss))
        else:
            self._run(loss)

    def _run(self, loss: Callable[[Tensor], Tensor]) -> None:
        with torch.no_grad(), torch.cuda.device_of(self._batch[0]):
            try:
                self._step(loss)
            finally:
                self._streams.join()

    def _step(self, loss: Callable[[Tensor], Tensor]) -> None:
        dense, streams, layers = self._dense, self._streams, [fused_forest.align_layer(layer) for layer in self._layers]
        state = fused_forest.allocate_state(layers, len(self._batch[0]))
        activations, d_activations = state.activations, torch.empty_like(state.activations)
        with streams.fork(1):
            d_activations[: self._outputs.start].zero_()
            head_factor = self._network.draw_head_factor()
            head = self._network.get_tensors(head_factor)[0].head
        with streams.fork(0):
            self._embed(activations)
        fused_forest.forward(layers, state, streams)

        trees, d_trees = (
            tensor[self._outputs].unflatten(0, (len(head), -1)) for tensor in (activations, d_activations)
        )
        d_outputs = self._compute_loss_gradient(torch.bmm(head, trees), loss)
        if dense.head.requires_grad:
            with streams.fork(0):
                torch.bmm(d_outputs, trees.mT, out=self._d_dense.head).mul_(head_factor)
                torch.sum(d_outputs, 2, keepdim=True, out=self._d_dense.bias)
        torch.bmm(head.mT, d_outputs, out=d_trees)
        grad_input_count = self._outputs.start - self._periodic.start
        fused_forest.backward(
            layers, state, d_activations, grad_input_count, self._d_layers, streams, self._update_later_layer
        )
        self._embed_backward(activations, d_activations)
        streams.join()
        qhadam.update(*self._update_groups[0])

    def _update_later_layer(self, index: int) -> None:
        """Update any layer but the first, whose group includes the embedding and so must wait."""
        if index:
            qhadam.update(*self._update_groups[index])

    def _embed(self, activations: Tensor) -> None:
        dense, features = self._dense, activations[self._features]
        embedding.copy_padded(self._batch[0].T, activations[: self._features.stop])
        if len(dense.mixes):
            with self._streams.fork(1):
                torch.mm(dense.mixes, features, out=activations[self._mixes])
        if len(dense.phases):
            embedding.forward(dense, features, activations[self._periodic])

    def _embed_backward(self, activations: Tensor, d_activations: Tensor) -> None:
        dense, features = self._dense, activations[self._features]
        if len(dense.mixes):
            with self._streams.fork(1):
                torch.mm(d_activations[self._mixes], features.T, out=self._d_dense.mixes)
        if len(dense.phases):
            embedding.backward(dense, features, d_activations[self._periodic], self._d_dense)

    def _compute_loss_gradient(self, products: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the gradient with respect to the head's `products`, with zeros for padding rows."""
        if self._loss_gradient_function:
            return loss_gradient.compute_loss_gradient(
                products, self._dense.bias, self._loss_gradient_function is squared_error_gradient, *self._batch[1:]
            )
        with torch.enable_grad():
            outputs = products.requires_grad_()[..., : len(self._batch[0])] + self._dense.bias.detach()
            return torch.autograd.grad(loss(outputs), products)[0]
