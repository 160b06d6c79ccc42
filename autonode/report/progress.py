"""The observer interface through which a search reports its events."""

from dataclasses import dataclass

from autonode.data.folds import FitKey
from autonode.errors import emit_warning
from autonode.report.summary_types import DataDescription, Summary


@dataclass(frozen=True)
class FamilyProgress:
    trial_count: int
    best_score: float | None  # on the screening fold


@dataclass(frozen=True)
class Progress:
    elapsed: float  # seconds
    budget: float  # seconds
    running: list[tuple[str, int, FitKey]]  # (family, trial number, key) of each running fit
    families: dict[str, FamilyProgress]


class Observer:
    """Receives a search's events. Every callback does nothing by default."""

    def on_data(self, description: DataDescription) -> None: ...

    def on_stage(self, text: str) -> None: ...

    def on_progress(self, progress: Progress) -> None: ...

    def on_result(self, summary: Summary) -> None: ...

    def close(self) -> None: ...


class WarningObserver(Observer):
    """Issues a search's warnings as Python warnings."""

    def on_data(self, description: DataDescription) -> None:
        super().on_data(description)
        for message in description["warnings"]:
            emit_warning(message)

    def on_result(self, summary: Summary) -> None:
        super().on_result(summary)
        for message in summary["search_warnings"]:
            emit_warning(message)
