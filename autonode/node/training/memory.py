"""Estimate a fit's memory before allocating it, and detect out-of-memory errors."""

from dataclasses import dataclass

import torch

from autonode.errors import InputError

_PARAMETER_COPIES = 11  # besides the checkpoints: the optimiser's four, three means, the gradient and the selectors
_MAX_TABLE_FRACTION = 0.5  # of the memory left after the parameters


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_size: int  # the maximum row count of one forward and backward pass
    is_resident: bool  # the training rows fit on the device


def estimate_training_bytes(
    input_count: int, layer_count: int, tree_count: int, depth: int, channel_count: int, checkpoint_count: int
) -> tuple[int, int]:
    """Return the bytes needed regardless of batch size, and per batch row. `tree_count` is per layer."""
    output_count, split_count = tree_count * channel_count, tree_count * depth
    logit_count = split_count * (layer_count * input_count + output_count * layer_count * (layer_count - 1) // 2)
    values_per_row = 6 * input_count + 4 * layer_count * output_count + 2 * layer_count * split_count
    return 4 * (_PARAMETER_COPIES + checkpoint_count) * (
        logit_count + layer_count * output_count * 2**depth
    ), 4 * values_per_row


def plan_memory(fixed_bytes: int, bytes_per_row: int, table_bytes: int, available_bytes: float) -> MemoryPlan:
    """Choose the micro-batch size, and whether a table of `table_bytes` stays on the device.

    Raises:
        InputError: If the network and one row exceed `available_bytes`.
    """
    if fixed_bytes + bytes_per_row > available_bytes:
        raise InputError(
            f"This NODE needs about {fixed_bytes / 2**30:.1f} GiB, and {available_bytes / 2**30:.1f} GiB is available. "
            "Reduce its layers or total_trees."
        )
    is_resident = table_bytes <= _MAX_TABLE_FRACTION * (available_bytes - fixed_bytes)
    return MemoryPlan(
        max(int(min((available_bytes - fixed_bytes - is_resident * table_bytes) / bytes_per_row, 1 << 30)), 1),
        is_resident,
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. Torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
