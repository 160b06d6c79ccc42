"""Print a search and the commands' results: a live display in a terminal, and plain lines anywhere else."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from autonode.errors import escape_control_characters
from autonode.model.evaluation import ComparisonResult, EvaluationResult
from autonode.report.formatting import format_number, get_model_title
from autonode.report.progress import Observer, Progress
from autonode.report.summary_types import CalibrationSummary, DataDescription, FailedInspection, Inspection, Summary
from autonode.support.messages import format_command, format_option

_MAX_LISTED_COUNT = 6
_MAX_WARNING_COUNT = 12
_MAX_TARGET_VALUE_COUNT = 30
_STATUS_INTERVAL_SECONDS = 30


class ConsoleObserver(Observer):
    """Prints a search's events to standard output. The `show_` methods print the other commands' results."""

    def __init__(self) -> None:
        # No markup, because column names and labels are the user's text.
        self._console = Console(markup=False, emoji=False, highlight=False)
        self._live: Live | None = None
        self._printed_best_scores: dict[str, float | None] = {}
        self._last_status_seconds = 0.0
        self._metric_name = ""

    def print_line(self, text: str = "", style: str | None = None) -> None:
        self._console.print(escape_control_characters(text), style=style, soft_wrap=True)

    def on_data(self, description: DataDescription) -> None:
        self._metric_name = description["metric"]
        self._show_description(description)
        if dropped := [f"{name!r} ({reason})" for name, reason in description["set_aside"].items()]:
            self.print_line(f"Dropped  {_join_truncated(dropped)}")
        self._show_warnings(description["warnings"])
        self.print_line()

    def on_stage(self, text: str) -> None:
        self.close()
        self.print_line(text, "dim")

    def on_progress(self, progress: Progress) -> None:
        elapsed, remaining = _format_duration(progress.elapsed), _format_duration(progress.budget - progress.elapsed)
        time_status = f"{elapsed} elapsed, at most {remaining} left"
        if not self._console.is_terminal or self._console.is_dumb_terminal:
            self._print_progress_lines(progress, time_status)
            return
        rows = []
        for name, family in progress.families.items():
            running = [f"#{number} {key}" for each, number, key in progress.running if each == name]
            best_score = format_number(family.best_score)
            rows.append([get_model_title(name), str(family.trial_count), best_score, ", ".join(running)])
        view = Group(time_status, _build_table(["Family", "Trials", f"Best {self._metric_name}", "Running"], rows))
        if self._live is None:
            self._live = Live(view, console=self._console, transient=True, auto_refresh=False)
            self._live.start()
        self._live.update(view, refresh=True)

    def on_result(self, summary: Summary) -> None:
        self.close()
        counts = Counter(trial["status"] for trial in summary["trials"])
        statuses = ", ".join(f"{counts[name]} {name}" for name in ("complete", "pruned", "failed") if counts[name])
        duration = _format_duration(summary["seconds"])
        self.print_line(f"Done in {duration}, because {summary['stop_reason']}. Trials: {statuses}.")
        self._show_leaderboard(summary)
        if summary["calibration"]:
            self._show_calibration(summary["calibration"])
        if summary["node_against_boosters"]:
            self.print_line(summary["node_against_boosters"]["text"])
        for note in summary["notes"]:
            self.print_line(note)
        if summary["test"]:
            self.print_line(f"On the test rows: {summary['metric']} {_format_with_interval(summary['test'])}")
            self._show_coverage(summary["test"])
        self._show_warnings(summary["search_warnings"])
        self._show_next_steps(summary)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def show_inspection(self, inspection: Inspection | FailedInspection) -> None:
        if "target" in inspection:
            self._show_description(inspection)
            format_value = format_number if inspection["task"] == "regression" else "{:,}".format
            values = [f"{name}: {format_value(value)}" for name, value in inspection["target_distribution"].items()]
            self.print_line(f"Values   {_join_truncated(values, _MAX_TARGET_VALUE_COUNT)}")
            for window in inspection["windows"]:
                self.print_line("Window   {start} to {end}: {row_count:,} rows".format(**window))
            warnings = inspection["warnings"]
        else:
            self.print_line(f"Data     {inspection['data']}: {inspection['rows']:,} rows")
            warnings = [f"A search would reject this table: {inspection['problem']}"]
        roles = inspection["columns"] | {name: f"dropped: {reason}" for name, reason in inspection["set_aside"].items()}
        statistics = inspection["column_statistics"]
        rows = [[name, role, *_format_statistics(statistics[name])] for name, role in roles.items()]
        self._print_table(["Column", "Role", "Null", "Distinct", "Min", "Max"], rows, left_aligned_count=2)
        self._show_warnings(warnings)

    def show_evaluation(self, result: EvaluationResult) -> None:
        self.print_line(f"{result['metric']} {_format_with_interval(result)} on {_format_row_count(result)}")
        rows = [[name, format_number(score)] for name, score in result["metrics"].items()]
        self._print_table(["Metric", "Score"], rows)
        self._show_coverage(result)
        self._show_warnings(result["warnings"])

    def show_comparison(self, result: ComparisonResult) -> None:
        current, candidate = format_number(result["current"]), format_number(result["candidate"])
        difference, interval = format_number(result["difference"]), _format_interval(result["interval"])
        verdict = result["verdict"]
        conclusion = f"B is {verdict}" if verdict in ("better", "worse") else "not significant"
        self.print_line(f"{result['metric']} on {result['rows']:,} rows: A {current}, B {candidate}")
        self.print_line(f"B - A is {difference} (95% interval {interval}): {conclusion}.")
        self.print_line("Promote B." if result["promote"] else "Keep A.")

    def _show_description(self, description: DataDescription) -> None:
        roles = ", ".join(f"{count} {role}" for role, count in Counter(description["columns"].values()).items())
        classes = "" if description["task"] == "regression" else f", {len(description['target_distribution'])} classes"
        direction = "higher" if description["higher_is_better"] else "lower"
        self.print_line(f"Data     {description['data']}: {_format_row_count(description)}; columns: {roles}")
        self._show_setting("Target", f"{description['target']!r}, {description['target_reason']}", "target")
        self._show_setting("Task", f"{description['task']}{classes}", "task")
        if description["positive_class"] is not None:
            self._show_setting("Positive", repr(description["positive_class"]), "positive_class")
        self._show_setting("Metric", f"{description['metric']}, {direction} is better", "metric")
        self._show_setting("Split", description["split"], "group", "time_column", "split")

    def _show_setting(self, label: str, value: str, *option_names: str) -> None:
        *others, last = map(format_option, option_names)
        options = f"{', '.join(others)} or {last}" if others else last
        self.print_line(f"{label:<8} {value} (change it with {options})")

    def _show_leaderboard(self, summary: Summary) -> None:
        rows = [
            [
                get_model_title(row["model"]),
                format_number(row["score"]),
                _format_interval(row["score_interval"]),
                *map(format_number, row["other_scores"].values()),
                "" if row["ensemble_weight"] is None else f"{row['ensemble_weight']:.0%}",
                f"{row['fit_seconds']:.1f} s",
                f"{row['latency_ms']:.1f} ms",
            ]
            for row in summary["leaderboard"]
        ]
        score_headings = [summary["metric"], "95% interval", *summary["leaderboard"][0]["other_scores"]]
        self._print_table(["Model", *score_headings, "Weight", "Fit time", "Latency"], rows)

    def _show_calibration(self, calibration: CalibrationSummary) -> None:
        changes = ", ".join(
            f"{name} {format_number(before)} to {format_number(calibration['after'][name])}"
            for name, before in calibration["before"].items()
        )
        threshold = "" if calibration["threshold"] in (None, 0.5) else f", threshold {calibration['threshold']:.3g}"
        self.print_line(f"Calibration (temperature {calibration['temperature']:.3g}{threshold}): {changes}")

    def _show_coverage(self, result: EvaluationResult) -> None:
        if coverage := result["coverage"]:
            level, fraction = coverage["level"], coverage["fraction"]
            self.print_line(f"The {level:.0%} prediction intervals cover {fraction:.1%} of the rows.")

    def _print_progress_lines(self, progress: Progress, time_status: str) -> None:
        for name, family in progress.families.items():
            if family.best_score != self._printed_best_scores.get(name):
                self._printed_best_scores[name], self._last_status_seconds = family.best_score, progress.elapsed
                score = f"{self._metric_name} {format_number(family.best_score)}"
                self.print_line(f"[{time_status}] best {get_model_title(name)}: {score} on the first fold")
        if progress.elapsed - self._last_status_seconds > _STATUS_INTERVAL_SECONDS:
            self._last_status_seconds = progress.elapsed
            trial_count = sum(family.trial_count for family in progress.families.values())
            self.print_line(f"[{time_status}] {trial_count} trials so far, {len(progress.running)} running")

    def _show_next_steps(self, summary: Summary) -> None:
        run = shlex.quote(summary["run"])
        resume_options = {} if summary["interrupted"] else {"time": "10m"}
        self.print_line(f"\nThe model is in {run}, with report.html. Next:")
        self.print_line(f"  autonode predict {run} NEW_DATA --out predictions.parquet")
        self.print_line(f"  autonode evaluate {run} TEST_DATA")
        self.print_line(f"  {format_command('resume', summary['run'], **resume_options)}")
        if summary["model_uri"]:
            uri = summary["tracking_uri"]
            is_default = uri == f"sqlite:///{Path.cwd()}/mlflow.db"
            self.print_line("  autonode ui" + ("" if is_default else f" --tracking-uri {shlex.quote(uri)}"))
            self.print_line(f"In MLflow the model is {summary['registered_model_uri'] or summary['model_uri']}")

    def _show_warnings(self, warnings: list[str]) -> None:
        for warning in warnings[:_MAX_WARNING_COUNT]:
            self.print_line(f"Warning  {warning}", "yellow")
        if omitted := warnings[_MAX_WARNING_COUNT:]:
            self.print_line(f"Warning  {len(omitted)} more are in `autonode inspect --json`.", "yellow")

    def _print_table(self, headings: list[str], rows: list[list[str]], left_aligned_count: int = 1) -> None:
        self._console.print(_build_table(headings, rows, left_aligned_count))


def _build_table(headings: list[str], rows: list[list[str]], left_aligned_count: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, heading in enumerate(map(escape_control_characters, headings)):
        table.add_column(heading, justify="left" if index < left_aligned_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    return table


def _join_truncated(items: list[str], limit: int = _MAX_LISTED_COUNT) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if items[limit:] else "")


def _format_interval(bounds: list[float]) -> str:
    return " to ".join(map(format_number, bounds))


def _format_with_interval(result: EvaluationResult) -> str:
    return f"{format_number(result['score'])} (95% interval {_format_interval(result['score_interval'])})"


def _format_row_count(result: DataDescription | EvaluationResult) -> str:
    dropped = f" ({result['dropped_rows']:,} more have no target or weight)" if result["dropped_rows"] else ""
    return f"{result['rows']:,} rows{dropped}"


def _format_duration(seconds: float) -> str:
    return "{}:{:02d}".format(*divmod(max(round(seconds), 0), 60))


def _format_statistics(statistics: dict[str, Any]) -> list[str]:
    bounds = (statistics[key] for key in ("min", "max"))
    return [
        f"{statistics['null_fraction']:.1%}",
        "" if statistics["distinct_count"] is None else f"{statistics['distinct_count']:,}",
        *(f"{bound:.7g}" if isinstance(bound, float) else bound or "" for bound in bounds),
    ]
