"""QHAdam (Ma and Yarats, 2019) with the NODE paper's settings, and checkpoint averaging."""

from collections import deque
from collections.abc import Iterable, Sequence
from importlib import import_module

import torch
from torch import Tensor, nn

from autonode.node.kernels import dispatch
from autonode.node.kernels.cpu import launcher, qhadam

BETAS = (0.95, 0.998)
NU = 0.7  # the weight of the momentum in the update; the second ν is 1, as in Adam
EPSILON = 1e-8
_MIN_PARALLEL_SIZE = 1 << 17
_SIZE_MULTIPLE = 32  # whole SIMD vectors on any CPU; saved checkpoints have the padded length


def _pad_size(size: int) -> int:
    return size + -size % _SIZE_MULTIPLE


class QHAdam:
    """Moves the parameters into one flat tensor, `values`, so that an update or a checkpoint is a single pass.

    A step is `begin_step`, `gather_gradients` and `apply_update`. Only the first involves the host, so the others can
    be captured in a CUDA graph.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float = 0.0, beta2: float = BETAS[1]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.numel()]
        sizes = [parameter.numel() for parameter in self.parameters]
        self.values = self.parameters[0].new_zeros(_pad_size(sum(sizes)))
        self._gradients, self.first_moments, self.second_moments = (torch.zeros_like(self.values) for _ in range(3))
        self._used_gradients = self._gradients[: sum(sizes)]
        self._gradient_views: dict[Tensor, Tensor] = {}
        views = (flat[: sum(sizes)].split(sizes) for flat in (self.values, self._gradients))
        for parameter, value, gradient in zip(self.parameters, *views, strict=True):
            parameter.data = value.view_as(parameter).copy_(parameter.data)
            self._gradient_views[parameter] = gradient.view_as(parameter)
        self._coefficients = self.values.new_zeros(6)
        self._weight_decay, self._backend = weight_decay, dispatch.select_backend(self.values)
        self._tensors = (self.values, self._gradients, self.first_moments, self.second_moments, self._coefficients)
        self._arrays = dispatch.to_arrays(self._tensors) if self._backend == "numba" else []
        self.step_count, self._betas = 0, (BETAS[0], beta2)

    def begin_step(self, learning_rate: float) -> None:
        """Advance `step_count`, and write the six coefficients that the update kernels read."""
        self.step_count += 1
        # The gains start at 1, which keeps the moments unbiased without a separate correction.
        first_gain, second_gain = ((1 - beta) / (1 - beta**self.step_count) for beta in self._betas)
        decay = 1 - learning_rate * self._weight_decay
        coefficients = [decay, learning_rate, first_gain, second_gain, NU, EPSILON]
        if self._arrays:
            self._arrays[-1][:] = coefficients
        else:  # only CUDA has read a temporary by the time that a non-blocking copy returns
            self._coefficients.copy_(
                torch.tensor(coefficients, dtype=self.values.dtype), non_blocking=self.values.is_cuda
            )

    def gather_gradients(self, gradients: Sequence[Tensor], accumulate: bool = False) -> None:
        flat = [gradient.reshape(-1) for gradient in gradients]
        if accumulate:
            self._used_gradients += torch.cat(flat)
        else:
            torch.cat(flat, out=self._used_gradients)

    def get_gradient_view(self, tensor: Tensor) -> Tensor:
        """Return the gradient buffer of `tensor`. Writing to it replaces `gather_gradients`.

        A tensor that is not optimised gets a dummy buffer.
        """
        return self._gradient_views[tensor] if tensor in self._gradient_views else torch.zeros_like(tensor)

    def split_before(self, parameters: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Split the update kernel's arguments at `parameters`, so that later groups can be updated earlier.

        Boundaries are rounded up to `_SIZE_MULTIPLE`, so a group may start inside its first parameter.
        """
        boundaries = [_pad_size(int(parameter.storage_offset())) for parameter in parameters]
        groups = zip(*(flat.tensor_split(boundaries) for flat in self._tensors[:-1]), strict=True)
        return [(*group, self._coefficients) for group in groups]

    def apply_update(self) -> None:
        if self._backend == "numba":
            thread_count = torch.get_num_threads() if self.values.numel() >= _MIN_PARALLEL_SIZE else 1
            launcher.launch(qhadam.qhadam_update, thread_count, *self._arrays)
        elif self._backend == "triton":
            import_module("autonode.node.kernels.gpu.qhadam").update(*self._tensors)
        else:
            decay, learning_rate, first_gain, second_gain, nu, epsilon = self._coefficients
            self.first_moments.lerp_(self._gradients, first_gain)
            self.second_moments.lerp_(self._gradients.square(), second_gain)
            direction = self._gradients.lerp(self.first_moments, nu).div_(self.second_moments.sqrt().add_(epsilon))
            self.values.mul_(decay).sub_(direction.mul_(learning_rate))


class CheckpointAverager:
    """The latest `max_count` snapshots of the parameter values."""

    def __init__(self, max_count: int) -> None:
        self.snapshots: deque[Tensor] = deque(maxlen=max_count)

    def add(self, values: Tensor) -> None:
        self.snapshots.append(values.clone())

    @property
    def last(self) -> Tensor:
        return self.snapshots[-1]

    def compute_mean(self) -> Tensor:
        total = torch.zeros_like(self.last)
        for snapshot in self.snapshots:
            total += snapshot
        return total.div_(len(self.snapshots))
