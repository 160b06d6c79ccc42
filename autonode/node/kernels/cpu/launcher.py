"""Decorators that compile the CPU kernels, and their launch on one or more threads.

A launchable kernel takes `partition` and `partition_count` first, and processes that partition of its work. Indices in
hot loops are unsigned, which avoids Numba's check for negative indices.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from autonode.support.jit import jit_kernel

kernel = jit_kernel(error_model="numpy", no_cfunc_wrapper=True)
inline_kernel = numba.njit(inline="always", error_model="numpy")
_parallel_kernels: dict[Any, Any] = {}
_launch_lock = threading.Lock()  # Numba's fallback thread pool aborts on concurrent launches


@inline_kernel
def partition_range(count: int, partition: int, partition_count: int) -> range:
    """Return the contiguous part of `range(count)` that belongs to `partition`."""
    return range(count * partition // partition_count, count * (partition + 1) // partition_count)


@kernel
def allocate_aligned(size: int) -> np.ndarray:
    """Allocate `size` float32 zeros, aligned to a cache line."""
    memory = np.zeros(size + 16, np.float32)
    return memory[-np.intp(memory.ctypes.data) % 64 // 4 :][:size]


def register_parallel(serial_kernel: Any) -> Callable[[Any], Any]:
    """Return a decorator that registers the `prange` loop over the partitions of `serial_kernel`.

    Numba caches by function and cannot cache a closure, so each kernel needs its own loop function.
    """
    return lambda parallel_loop: _parallel_kernels.setdefault(
        serial_kernel, jit_kernel(parallel=True, no_cfunc_wrapper=True)(parallel_loop)
    )


def launch(serial_kernel: Any, thread_count: int, *args: Any) -> None:
    """Run `serial_kernel(partition, partition_count, *args)` with one partition per thread."""
    if thread_count == 1:
        serial_kernel(0, 1, *args)
        return
    with _launch_lock:
        thread_count = min(thread_count, numba.config.NUMBA_NUM_THREADS)
        if numba.get_num_threads() != thread_count:
            numba.set_num_threads(thread_count)
        _parallel_kernels[serial_kernel](thread_count, args)
