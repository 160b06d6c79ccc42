"""Divide a cluster's nodes into slots. A slot is the resources for one fit at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_MAX_CPU_SLOTS_PER_NODE = 16
_MAX_SLOTS_PER_GPU = 4
_WORKER_BYTES = 1 << 30
_TABLE_COPIES_PER_FIT = 6
_GPU_BYTES_PER_FIT = 3 << 30  # the CUDA context, and a NODE of the default search space


@dataclass(frozen=True)
class Slot:
    """The resources of one worker."""

    threads: int
    gpus: float = 0.0  # a fraction if several slots share a GPU
    memory: float = field(default=math.inf, compare=False)  # host memory, in bytes

    @property
    def device(self) -> str:
        return "gpu" if self.gpus else "cpu"


@dataclass(frozen=True)
class ResourceDemand:
    """The size of a search's table, and its resource limits across the cluster."""

    table_bytes: int = 0
    max_cpus: float = math.inf
    max_gpus: float = math.inf
    gpus_per_fit: int = 1


def allocate_slots(nodes: Sequence[dict[str, float]], demand: ResourceDemand) -> list[Slot]:
    """Return the slots that fit on `nodes`, GPU slots first.

    Args:
        nodes: Each node's Ray resources (`CPU`, `GPU`, `memory`), and `gpu_memory`, the bytes of one GPU, if known.
        demand: The limits. Nodes with GPUs count against them first.
    """
    slots: list[Slot] = []
    remaining_cpus, remaining_gpus = demand.max_cpus, demand.max_gpus
    for node in sorted(nodes, key=lambda node: not node.get("GPU")):
        cpu_count = int(min(node.get("CPU", 0), remaining_cpus))
        gpu_count = int(min(node.get("GPU", 0), remaining_gpus))
        remaining_cpus, remaining_gpus = remaining_cpus - cpu_count, remaining_gpus - gpu_count
        if cpu_count:
            slots += _allocate_node_slots(node, cpu_count, gpu_count, demand)
    return sorted(slots, key=lambda slot: not slot.gpus)


def _allocate_node_slots(
    node: dict[str, float], cpu_count: int, gpu_count: int, demand: ResourceDemand
) -> Iterator[Slot]:
    memory = node.get("memory", math.inf)
    max_slot_count = max(int(min(memory / (_WORKER_BYTES + _TABLE_COPIES_PER_FIT * demand.table_bytes), cpu_count)), 1)
    if demand.gpus_per_fit > 1:
        threads_per_gpu_slot, gpus_per_slot = demand.gpus_per_fit, float(demand.gpus_per_fit)
        gpu_slot_count = min(min(gpu_count, cpu_count) // demand.gpus_per_fit, max_slot_count)
    else:  # A small network underuses a GPU, so several share one. Half of the cores are reserved for the boosters.
        fits_in_gpu_memory = node.get("gpu_memory", math.inf) / (_GPU_BYTES_PER_FIT + 2 * demand.table_bytes)
        slots_per_gpu = max(int(min(fits_in_gpu_memory, _MAX_SLOTS_PER_GPU)), 1)
        gpu_slot_count = min(gpu_count * slots_per_gpu, max(cpu_count // 2, gpu_count), max_slot_count)
        threads_per_gpu_slot = 1
        gpus_per_slot = math.floor(100 / math.ceil(gpu_slot_count / gpu_count)) / 100 if gpu_count else 0.0
    free_cpu_count = cpu_count - gpu_slot_count * threads_per_gpu_slot
    cpu_slot_count = min(free_cpu_count, _MAX_CPU_SLOTS_PER_NODE, max_slot_count - gpu_slot_count)
    memory_per_slot = memory / (gpu_slot_count + cpu_slot_count)
    yield from [Slot(threads_per_gpu_slot, gpus_per_slot, memory_per_slot)] * gpu_slot_count
    yield from (Slot(free_cpu_count // cpu_slot_count, 0.0, memory_per_slot) for _ in range(cpu_slot_count))
