"""Seed torch for one fit without changing the caller's random state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed only the CPU and `device` within the block. `torch.manual_seed` would reseed every accelerator."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            torch.get_device_module(accelerator).set_rng_state(
                torch.Generator(accelerator).manual_seed(seed).get_state(), accelerator
            )
        yield
