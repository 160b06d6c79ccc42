"""The time budget of a run."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Clock:
    """Measure a run on the monotonic clock, so that neither system sleep nor a change of date consumes its budget."""

    budget: float  # seconds for the whole run, over all resumptions
    previous_elapsed: float = 0.0  # seconds used before this resumption
    start_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return self.previous_elapsed + time.monotonic() - self.start_time

    @property
    def end_time(self) -> float:
        return self.start_time + self.budget - self.previous_elapsed
