"""The TypedDicts list the keys that are written."""

import pytest
from commands import read_summary
from searches import run_quick_search
from tables import make_frame

from autonode.model.evaluation import EvaluationResult
from autonode.report.summary_types import Diagnostics, LeaderboardRow, Summary, TrialRow


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_summary_json_has_the_declared_keys(kind, without_services):
    run_quick_search(make_frame(kind, 200), test=make_frame(kind, 100, seed=1), out="run")
    summary = read_summary("run")
    records = [
        (summary, Summary),
        (summary["test"], EvaluationResult),
        (summary["diagnostics"], Diagnostics),
        *((row, LeaderboardRow) for row in summary["leaderboard"]),
        *((row, TrialRow) for row in summary["trials"]),
    ]
    for record, record_type in records:
        required = record_type.__required_keys__
        assert required <= record.keys() <= required | record_type.__optional_keys__
