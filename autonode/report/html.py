"""Render `report.html`, a self-contained page. All text from the data is escaped."""

import json
from pathlib import Path

import jinja2

from autonode.errors import InputError
from autonode.report.charts import draw_charts
from autonode.report.formatting import format_number, get_model_title
from autonode.report.summary_types import Summary
from autonode.support.files import write_atomically
from autonode.support.messages import format_command

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("autonode.report", "."), autoescape=True)
_TEMPLATES.filters.update(number=format_number, model_title=get_model_title)


def write_report(summary: Summary, run_directory: Path) -> Path:
    """Write `report.html` into `run_directory`, and return its path."""
    page = _TEMPLATES.get_template("template.html").render(summary, charts=draw_charts(summary))
    write_atomically(path := run_directory / "report.html", page.encode())
    return path


def rewrite_report(run_directory: Path) -> Path:
    """Write `report.html` from the run's `summary.json`, and return its path."""
    run_directory = run_directory.expanduser()
    if not (summary_path := run_directory / "summary.json").is_file():
        raise InputError(f"{run_directory} is not the directory of a finished search: it has no summary.json.")
    try:
        summary = json.loads(summary_path.read_bytes())
    except ValueError as error:
        command = format_command("resume", run_directory)
        raise InputError(f"{summary_path} is corrupt. `{command}` writes it again.") from error
    return write_report(summary, run_directory)
