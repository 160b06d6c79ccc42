"""The contents of run.json. The keys are part of the saved format, which docs/format.md describes."""

from typing import Any, TypedDict


class RunState(TypedDict, total=False):
    """All keys are optional in the type, so that it also describes a partial update."""

    # Written by `RunStorage.create_run`.
    format: int
    autonode: str  # the version that created the run
    options: dict[str, Any]
    task: dict[str, Any]
    folds: dict[str, Any]
    schema: dict[str, Any]
    # Passed to it by the caller.
    data: str | None  # a path or URI without credentials; None for a table in memory
    test: str | None
    tracking_uri: str
    metric: str
    fingerprint: str  # of the encoded data, to detect changes before a resume
    budget: float  # seconds, over all resumptions
    elapsed: float
    finished: bool
    # Added when the trials end, and when the run is logged.
    stop_reason: str
    mlflow: dict[str, Any]
