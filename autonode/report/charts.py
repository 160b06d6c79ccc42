"""Draw the report's charts from the summary alone."""

import base64
import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullLocator

from autonode.errors import escape_control_characters
from autonode.families.registry import FAMILIES
from autonode.report.formatting import get_model_title
from autonode.report.summary_types import ConfusionMatrix, Summary, TrialRow

_COLORS = {name: f"C{index}" for index, name in enumerate(FAMILIES)}
_NODE_PARAMETER_LABELS = {
    "depth": "depth",
    "total_trees": "trees",
    "layers": "layers",
    "tree_dim": "l (values in a leaf)",
    "learning_rate": "learning rate",
}
_MAX_IMPORTANCE_COUNT = 20
_STYLE: Any = {
    "text.parse_math": False,  # names are the user's text
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser's fonts cover more scripts than Matplotlib's
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def draw_charts(summary: Summary) -> dict[str, str | None]:
    """Return each chart as an SVG data URI by its name in the template, or None if the chart does not apply."""
    plotters = {
        "progress": _plot_progress,
        "parameters": _plot_node_parameters,
        "learning": _plot_learning_curves,
        "classes": _plot_classification,
        "residuals": _plot_residuals,
        "importance": _plot_importance,
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        return {name: _to_data_uri(plot(summary)) for name, plot in plotters.items()}


def _to_data_uri(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    figure.savefig(image := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _create_panels(
    count: int, height: float, left: float = 0.09, bottom: float = 0.55, wspace: float = 0.3, sharey: bool = False
) -> tuple[Figure, Any]:
    """Create a row of axes with fixed margins, because an automatic layout draws twice. `bottom` is in inches."""
    figure = Figure(figsize=(9, height))
    margins = {"left": left, "right": 0.98, "bottom": bottom / height, "top": 1 - 0.25 / height}
    panels = figure.subplots(1, count, squeeze=False, sharey=sharey, gridspec_kw=margins | {"wspace": wspace})[0]
    for panel in panels:
        panel.locator_params(nbins=5)
    return figure, panels


def _format_label(name: str, max_length: int) -> str:
    text = escape_control_characters(name.replace("\n", " "))
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _get_screened_trials(summary: Summary) -> list[TrialRow]:
    scored = (trial for trial in summary["trials"] if np.isfinite(np.float64(trial["screening_score"])))
    return sorted(scored, key=lambda trial: trial["screened_at"])


def _configure_score_axis(panel: Any, scores: Any, summary: Summary) -> None:
    """Label the y axis, and limit it to scores near the best, so that outliers do not compress the rest."""
    scores = np.array(scores, float)
    best = (np.nanmax if summary["higher_is_better"] else np.nanmin)(scores)
    if len(scores) > 4 and np.isfinite(span := 4 * (np.nanmedian(scores) - best)) and 0 < abs(span) < np.ptp(scores):
        panel.set_ylim(*sorted([best - span / 20, best + span]))
    panel.set_ylabel(_format_label(summary["metric"], 30))


def _plot_progress(summary: Summary) -> Figure | None:
    if not (trials := _get_screened_trials(summary)):
        return None
    figure, [panel] = _create_panels(1, 3.2)
    for name, color in _COLORS.items():
        if points := [(trial["screened_at"], trial["screening_score"]) for trial in trials if trial["family"] == name]:
            seconds, scores = np.array(points).T
            panel.plot(seconds, scores, ".", color=color, alpha=0.5)
            best_scores = (np.fmax if summary["higher_is_better"] else np.fmin).accumulate(scores)
            panel.step(
                [*seconds, summary["seconds"]],
                [*best_scores, best_scores[-1]],
                where="post",
                color=color,
                label=get_model_title(name),
            )
    _configure_score_axis(panel, [trial["screening_score"] for trial in trials], summary)
    panel.set_xlabel("seconds")
    panel.legend(ncols=len(_COLORS), loc="lower right", bbox_to_anchor=(1, 0.97))
    return figure


def _plot_node_parameters(summary: Summary) -> Figure | None:
    if len(trials := [trial for trial in _get_screened_trials(summary) if trial["family"] == "node"]) < 2:
        return None
    figure, panels = _create_panels(len(_NODE_PARAMETER_LABELS), 2.4, sharey=True, wspace=0.15)
    scores = [trial["screening_score"] for trial in trials]
    for panel, (name, label) in zip(panels, _NODE_PARAMETER_LABELS.items(), strict=True):
        values = [trial["params"][name] for trial in trials]
        panel.plot(values, scores, "o", color=_COLORS["node"], alpha=0.6, markersize=4)
        panel.set_xlabel(label)
        if name in ("total_trees", "learning_rate"):
            panel.set_xscale("log")
            panel.set_xticks(sorted({min(values), max(values)}))
            panel.xaxis.set(
                minor_locator=NullLocator(), major_formatter=FormatStrFormatter("%.4g" if min(values) >= 1 else "%.2g")
            )
        else:
            panel.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        panel.margins(x=0.2)
    _configure_score_axis(panels[0], scores, summary)
    return figure


def _plot_learning_curves(summary: Summary) -> Figure | None:
    curves = next((row.get("averaging_curves") for row in summary["leaderboard"] if row["model"] == "node"), None)
    if not curves or not all(curves.values()):
        return None
    figure, [panel] = _create_panels(1, 2.8)
    panel.plot(*np.array(curves["last"], float).T, color="0.6", label="last checkpoint")
    panel.plot(*np.array(curves["averaged"], float).T, color=_COLORS["node"], label="mean of the last checkpoints")
    _configure_score_axis(panel, [score for curve in curves.values() for _, score in curve], summary)
    panel.set_xlabel("steps")
    panel.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return figure


def _plot_classification(summary: Summary) -> Figure | None:
    if "confusion" not in (diagnostics := summary.get("diagnostics", {})):
        return None
    figure, [calibration, roc, confusion] = _create_panels(3, 3.4, left=0.07, bottom=0.85, wspace=0.5)
    for panel in (calibration, roc):
        panel.plot([0, 1], [0, 1], color="0.8", linewidth=1)
    for stage, color in (("before", "0.6"), ("after", "C0")):
        calibration.plot(*diagnostics["reliability"][stage], ".-", color=color, label=stage)
    calibration.set(title="Calibration", xlabel="predicted probability", ylabel="observed frequency")
    calibration.legend()
    lines = [roc.plot(*rates, linewidth=1.2)[0] for rates in diagnostics["roc"].values()]
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    roc.legend(
        lines,
        [_format_label(name, 10) for name in diagnostics["roc"]],
        ncols=1 + (len(lines) > 6),
        fontsize=7,
        loc="lower right",
    )
    _draw_confusion_matrix(confusion, diagnostics["confusion"])
    return figure


def _draw_confusion_matrix(panel: Any, matrix: ConfusionMatrix) -> None:
    counts, names = np.array(matrix["counts"]), [_format_label(name, 9) for name in matrix["classes"]]
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1e-300)
    panel.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= 7:
        for (row, column), count in np.ndenumerate(counts):
            style = {
                "color": "white" if fractions[row, column] > 0.6 else "black",
                "fontsize": 9 if len(names) < 5 else 6,
            }
            panel.text(column + 0.5, row + 0.5, f"{count:,.0f}", ha="center", va="center", **style)
    centers = np.arange(len(names)) + 0.5
    panel.set_xticks(centers, names, rotation=90 * (len(names) * max(map(len, names)) > 24), fontsize=8)
    panel.set_yticks(centers, names, fontsize=8)
    panel.set(title="Actual (rows) and predicted", ylim=(len(names), 0))


def _plot_residuals(summary: Summary) -> Figure | None:
    if "residuals" not in (diagnostics := summary.get("diagnostics", {})):
        return None
    figure, [residuals, coverage] = _create_panels(2, 3.2, left=0.11)
    residuals.axhline(0, color="0.8", linewidth=1)
    residuals.plot(*np.array(diagnostics["residuals"], float), ".", alpha=0.4)
    residuals.set(title="Residuals", xlabel="prediction", ylabel="actual - predicted")
    level = diagnostics["coverage"]["level"]
    coverage.axhline(level, color="0.8", linewidth=1)
    coverage.plot(diagnostics["coverage"]["predictions"], diagnostics["coverage"]["shares"], "o-")
    min_coverage = min(0.7, *diagnostics["coverage"]["shares"]) - 0.02
    coverage.set(
        title=f"Coverage of the {level:.0%} interval", xlabel="prediction", ylabel="coverage", ylim=(min_coverage, 1.01)
    )
    return figure


def _plot_importance(summary: Summary) -> Figure | None:
    if "importance" not in (diagnostics := summary.get("diagnostics", {})):
        return None
    values = diagnostics["importance"]["worsening"]
    if not (bars := [item for item in values.items() if np.isfinite(np.float64(item[1]))][:_MAX_IMPORTANCE_COUNT]):
        return None
    figure, [panel] = _create_panels(1, 0.9 + 0.2 * len(bars), left=0.26)
    panel.barh(range(len(bars)), [value for _, value in bars])
    panel.set_yticks(range(len(bars)), [_format_label(name, 30) for name, _ in bars])
    panel.set(xlabel=f"degradation in {_format_label(summary['metric'], 30)}", ylim=(len(bars) - 0.4, -0.6))
    return figure
