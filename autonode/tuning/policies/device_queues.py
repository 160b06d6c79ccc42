"""Assign the model families to the CPU and GPU slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autonode.tuning.policies.config import TimeBudgetConfig


class WorkerSlot(Protocol):
    """The resources of a worker that runs one fit at a time."""

    @property
    def threads(self) -> int: ...

    @property
    def device(self) -> str: ...


@dataclass(frozen=True)
class DeviceQueue:
    """A set of interchangeable slots, and the families that they run."""

    families: Sequence[str]
    slot_count: int
    thread_count: int  # of the smallest slot


def build_device_queues(
    slots: Sequence[WorkerSlot], families: Sequence[str], config: TimeBudgetConfig
) -> dict[str, DeviceQueue]:
    """Return the queue of each device type. If both exist, NODE gets the GPUs and the other families the CPUs."""
    devices = {slot.device for slot in slots}
    if len(devices) < 2 or "node" not in families:
        return {device: DeviceQueue(families, len(slots), min(slot.threads for slot in slots)) for device in devices}
    cpu_threads = [slot.threads for slot in slots if slot.device == "cpu"]
    return {
        "cpu": DeviceQueue([family for family in families if family != "node"], len(cpu_threads), min(cpu_threads)),
        "gpu": DeviceQueue(["node"], len(slots) - len(cpu_threads), config.gpu_thread_equivalent),
    }
