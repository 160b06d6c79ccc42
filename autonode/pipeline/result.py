"""The result of `search` and `resume`."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

import pandas as pd

from autonode.errors import escape_control_characters
from autonode.model.predictor import Model
from autonode.report.formatting import format_number
from autonode.report.summary_types import Summary

_SCORE_COLUMNS = ("score", "score_low", "score_high")
_DETAIL_COLUMNS = ("ensemble_weight", "fit_seconds", "latency_ms", "megabytes", "params")


@dataclass(frozen=True, repr=False)
class SearchResult:
    """A finished search.

    Attributes:
        run: The run directory, which `load` and `resume` accept.
        model: The ensemble.
        summary: The contents of the run's `summary.json`.
    """

    run: Path
    model: Model
    summary: Summary

    @property
    def score(self) -> float:
        """The ensemble's validation score, in the search's metric."""
        return self.summary["score"]

    @property
    def leaderboard(self) -> pd.DataFrame:
        """A row for the ensemble, for each family's best trial, and for a constant predictor."""
        rows = pd.DataFrame(self.summary["leaderboard"])
        rows[["score_low", "score_high"]] = rows["score_interval"].tolist()
        other_scores = pd.DataFrame(rows["other_scores"].tolist())
        return rows.join(other_scores)[["model", *_SCORE_COLUMNS, *other_scores, *_DETAIL_COLUMNS]]

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, with its family, hyperparameters, status and score."""
        return pd.DataFrame(self.summary["trials"])

    def __repr__(self) -> str:
        return escape_control_characters(f"<autonode.SearchResult of {self._describe()}>")

    def _repr_html_(self) -> str:
        table = self.leaderboard.drop(columns="params").to_html(index=False, na_rep="", float_format=format_number)
        warnings = [*self.summary["warnings"], *self.summary["search_warnings"]]
        items = "".join(f"<li>Warning: {_escape_html(warning)}</li>" for warning in warnings)
        heading = f"<p><strong>autonode.SearchResult</strong> of {_escape_html(self._describe())}</p>"
        return f"<div>{heading}{table}{f'<ul>{items}</ul>' if items else ''}</div>"

    def _describe(self) -> str:
        summary = self.summary
        low, high = map(format_number, summary["score_interval"])
        trial_count = len(summary["trials"])
        return (
            f"{summary['target']!r} ({summary['task']}): {summary['metric']} {format_number(self.score)} "
            f"(95% interval {low} to {high}), {trial_count} trial{'s' * (trial_count != 1)}, in {self.run}"
        )


def _escape_html(text: str) -> str:
    return escape(escape_control_characters(text))
