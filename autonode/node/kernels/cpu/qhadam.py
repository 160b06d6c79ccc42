"""The QHAdam update as a CPU kernel."""

import numpy as np
from numba import prange

from autonode.node.kernels.cpu.launcher import kernel, partition_range, register_parallel
from autonode.node.kernels.cpu.simd import LANES, greater, load_half, maximum, sqrt, store

Array = np.ndarray


@kernel
def qhadam_update(
    partition: int,
    partition_count: int,
    values: Array,
    gradients: Array,
    first_moments: Array,
    second_moments: Array,
    coefficients: Array,
) -> None:
    """Update flat arrays whose length is a multiple of `LANES // 2`. See `QHAdam` for `coefficients`."""
    decay, learning_rate, first_gain, second_gain = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    nu, epsilon = coefficients[4], coefficients[5]
    for index in partition_range(2 * len(values) // LANES, partition, partition_count):
        gradient = load_half(gradients, index)
        first_moment = load_half(first_moments, index)
        second_moment = load_half(second_moments, index)
        first_moment += (gradient - first_moment) * first_gain
        second_moment += (gradient * gradient - second_moment) * second_gain
        # The moments of an unused logit decay towards zero. Flush them, because denormals would slow every step.
        first_moment = first_moment * greater(maximum(first_moment, 0 - first_moment), 1e-30)
        second_moment = second_moment * greater(second_moment, 1e-30)
        store(first_moments, index, first_moment)
        store(second_moments, index, second_moment)
        direction = (gradient + (first_moment - gradient) * nu) / (sqrt(second_moment) + epsilon)
        store(values, index, load_half(values, index) * decay - direction * learning_rate)


@register_parallel(qhadam_update)
def _qhadam_update_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        qhadam_update(np.intp(partition), partition_count, *args)
