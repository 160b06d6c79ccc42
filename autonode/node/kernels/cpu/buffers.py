"""Float32 buffers for the CPU kernels, aligned to cache lines."""

import math
import threading

import numpy as np

_ALIGNMENT = 64
_thread_buffers = threading.local()


def allocate_buffer(*shape: int) -> np.ndarray:
    memory = np.empty(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, memory, -memory.ctypes.data % _ALIGNMENT)


def get_scratch_buffer(name: str, *shape: int) -> np.ndarray:
    """Return the thread-local buffer `name`, reused because page faults can take longer than the kernels."""
    buffers, size = vars(_thread_buffers), math.prod(shape)
    if name not in buffers or len(buffers[name]) < size:
        buffers[name] = allocate_buffer(size)
    return np.ndarray(shape, np.float32, buffers[name])
