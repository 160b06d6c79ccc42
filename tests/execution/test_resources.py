"""Allocation of slots on nodes."""

from collections import Counter

import pytest

from autonode.execution.resources import ResourceDemand, Slot, allocate_slots

GIB = 1 << 30
SERVER = {"CPU": 48, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "demand", "expected"),
    [
        ([{"CPU": 2, "memory": 16 * GIB}], ResourceDemand(), {Slot(1): 2}),
        ([{"CPU": 64, "memory": 256 * GIB}], ResourceDemand(), {Slot(4): 16}),
        ([{"CPU": 8, "memory": 16 * GIB}], ResourceDemand(GIB), {Slot(4): 2}),
        ([{"CPU": 0}, {"CPU": 8}, SERVER], ResourceDemand(), {Slot(1, 0.25): 16, Slot(2): 16, Slot(1): 8}),
        ([{"CPU": 8, "GPU": 1, "gpu_memory": 8 * GIB}], ResourceDemand(), {Slot(1, 0.5): 2, Slot(1): 6}),
        ([{"CPU": 1, "GPU": 2}], ResourceDemand(), {Slot(1, 1.0): 1}),
        ([SERVER], ResourceDemand(gpus_per_fit=2), {Slot(2, 2.0): 2, Slot(2): 16}),
        ([SERVER, SERVER], ResourceDemand(max_cpus=6, max_gpus=0), {Slot(1): 6}),
    ],
)
def test_slots_fit_the_cores_the_memory_and_the_gpus(nodes, demand, expected):
    assert Counter(allocate_slots(nodes, demand)) == expected
