"""The `autonode` command: arguments and exit statuses. Heavy imports are deferred until a command needs them."""

import argparse
import atexit
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from autonode import __version__
from autonode.errors import AutonodeError, AutonodeWarning, InputError, escape_control_characters
from autonode.support.messages import use_command_line_syntax
from autonode.tuning.option_declarations import INSPECT_OPTIONS, OPTIONS, RESUME_OPTIONS, SEARCH_OPTIONS, Option

type _Arguments = dict[str, Any]
type _Handler = Callable[[_Arguments, float], int | None]  # also takes the start time, and returns the exit status

_DATA_HELP = "A Parquet, CSV, Excel, Feather or JSON Lines file, a directory of parts, a Delta table, a glob or a URI."
_MODEL_HELP = "A run directory, a model directory or an MLflow model URI."
_RUN_HELP = "A run directory."
_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_EXIT_NOT_PROMOTED = 3
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. `argv` defaults to the process's arguments."""
    start_time = time.monotonic()
    parser = _build_parser()
    arguments = vars(parser.parse_args(argv))
    if (handler := arguments.pop("command")) is None:
        parser.print_help()
        return _EXIT_INVALID_INPUT
    if argv is None:  # not called from another program, so process-wide settings may change
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        gc.set_threshold(50_000)  # importing creates many objects and little garbage
        atexit.register(gc.freeze)  # collecting the libraries' objects would add a second to the exit
    try:
        with use_command_line_syntax(), ExitStack() as stack:
            if arguments.pop("verbose", False):
                from autonode.support.log_output import print_log_records

                stack.enter_context(print_log_records())
            return handler(arguments, start_time) or 0
    except (AutonodeError, OSError) as error:
        print(escape_control_characters(f"autonode: {error}"), file=sys.stderr)
        return _EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_FAILURE
    except KeyboardInterrupt as interruption:
        print(escape_control_characters(f"autonode: Interrupted. {interruption}".strip()), file=sys.stderr)
        return _EXIT_INTERRUPTED


def _handle_search(arguments: _Arguments, start_time: float) -> None:
    from autonode.pipeline.search import run_search
    from autonode.report.console import ConsoleObserver

    run_search(arguments.pop("data"), arguments, ConsoleObserver(), start_time)


def _handle_resume(arguments: _Arguments, start_time: float) -> None:
    from autonode.pipeline.resume import run_resume
    from autonode.report.console import ConsoleObserver

    run_resume(Path(arguments.pop("run")), arguments.pop("data"), arguments, ConsoleObserver(), start_time)


def _handle_predict(arguments: _Arguments, _: float) -> None:
    from autonode.api import load
    from autonode.data.sources import open_source
    from autonode.model.prediction_writer import write_batches
    from autonode.support.files import check_no_overwrite

    output_path, source = Path(arguments["out"]).expanduser(), open_source(arguments["data"])
    check_no_overwrite(output_path, source.local_paths)
    model = load(arguments["model"], arguments["tracking_uri"])
    names = ("keep", "interval", "quantiles", "density", "strict")
    keywords = {name: arguments[name] for name in names if arguments[name] is not None}
    with warnings.catch_warnings(record=True, action="always", category=AutonodeWarning) as caught:
        row_count = write_batches(model.predict_batches(source, **keywords), output_path)
    for warning in caught:
        print(escape_control_characters(f"Warning  {warning.message}"), file=sys.stderr)
    print(escape_control_characters(f"Wrote {row_count:,} predictions to {output_path}"))


def _handle_evaluate(arguments: _Arguments, _: float) -> None:
    from autonode.api import load
    from autonode.model.evaluation import evaluate_model

    result = evaluate_model(load(arguments["model"], arguments["tracking_uri"]), arguments["data"])
    _print_result(result, arguments["json"], "show_evaluation")


def _handle_compare(arguments: _Arguments, _: float) -> int:
    from autonode.api import compare

    as_json = arguments.pop("json")
    result = compare(arguments.pop("a"), arguments.pop("b"), **arguments)
    _print_result(result, as_json, "show_comparison")
    return 0 if result["promote"] else _EXIT_NOT_PROMOTED


def _handle_export(arguments: _Arguments, _: float) -> None:
    from autonode.api import load
    from autonode.support.files import check_no_overwrite
    from autonode.tracking.loading import list_model_files

    model = load(arguments["model"], arguments["tracking_uri"])
    output_path = Path(arguments["onnx"] or arguments["native"]).expanduser()
    check_no_overwrite(output_path, list_model_files(arguments["model"], arguments["tracking_uri"]))
    if arguments["onnx"]:
        from autonode.export.node_onnx import export_onnx

        omissions = export_onnx(model, output_path)
    else:
        from autonode.export.native_boosters import export_boosters

        omissions = export_boosters(model, output_path)
    print(escape_control_characters("\n  - ".join([f"Wrote {output_path}. It leaves out:", *omissions])))


def _handle_inspect(arguments: _Arguments, _: float) -> None:
    from autonode.pipeline.inspection import inspect_table

    as_json = arguments.pop("json")
    _print_result(inspect_table(arguments.pop("data"), arguments), as_json, "show_inspection")


def _handle_report(arguments: _Arguments, _: float) -> None:
    from autonode.report.html import rewrite_report

    print(escape_control_characters(f"Wrote {rewrite_report(Path(arguments['run']))}"))


def _handle_ui(arguments: _Arguments, _: float) -> None:
    from autonode.support.uris import redact_credentials
    from autonode.tracking.store import build_ui_command, get_runs_page_fragment, require_store, resolve_uri

    uri = resolve_uri(arguments["tracking_uri"])
    if uri.startswith(("http://", "https://")):
        print(f"The runs are on an MLflow server. Open {redact_credentials(uri)}")
        return
    require_store(uri)
    command, environment = build_ui_command(uri, arguments["port"])
    url = f"http://127.0.0.1:{arguments['port']}/{get_runs_page_fragment(uri)}"
    print(f"MLflow will be at {url} in a few seconds. Ctrl-C stops it.", flush=True)
    os.execve(command[0], command, environment)


def _print_result(result: Mapping[str, Any], as_json: bool, console_method: str) -> None:
    if as_json:
        from autonode.support.files import to_json

        print(to_json(result), end="")
    else:
        from autonode.report.console import ConsoleObserver

        getattr(ConsoleObserver(), console_method)(result)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autonode", description="AutoML for tables: NODE against XGBoost, CatBoost and LightGBM."
    )
    parser.add_argument("--version", action="version", version=f"autonode {__version__}")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(metavar="COMMAND")

    def add_command(name: str, handler: _Handler, description: str, **positionals: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        command.set_defaults(command=handler)
        for positional, help_text in positionals.items():
            command.add_argument(positional, metavar=positional.upper(), help=help_text)
        return command

    search = add_command("search", _handle_search, "Find the best model for a table.", data=_DATA_HELP)
    _add_options(search, SEARCH_OPTIONS)

    description = "Continue an interrupted search, or extend a finished one."
    resume = add_command("resume", _handle_resume, description, run=_RUN_HELP)
    resume.add_argument("--data", help="The new location of the data, if it has moved.")
    _add_options(resume, RESUME_OPTIONS)

    description = "Write a model's predictions, in the order of the rows."
    predict = add_command("predict", _handle_predict, description, model=_MODEL_HELP, data=_DATA_HELP)
    _add_predict_options(predict)

    description = "Score a model on rows that have the target."
    evaluate = add_command("evaluate", _handle_evaluate, description, model=_MODEL_HELP, data=_DATA_HELP)

    description = f"Compare two models on the same rows. Exit with 0 if B should replace A, else {_EXIT_NOT_PROMOTED}."
    models = {"a": f"The current model. {_MODEL_HELP}", "b": "The candidate model."}
    compare = add_command("compare", _handle_compare, description, **models, data=_DATA_HELP)
    compare.add_argument("--metric", metavar="NAME", help="Default: the metric of A.")
    compare.add_argument(
        "--tolerance", metavar="X", type=float, default=0.0, help="Also promote a B that is worse by less than this."
    )

    export = add_command("export", _handle_export, "Write a model for other runtimes.", model=_MODEL_HELP)
    formats = export.add_mutually_exclusive_group(required=True)
    formats.add_argument("--onnx", metavar="FILE", help="A NODE model, such as RUN/families/node, as one ONNX graph.")
    formats.add_argument("--native", metavar="DIRECTORY", help="The model's boosters, in their own formats.")

    description = "Show how a search would read a table, and warn of likely leaks."
    inspect = add_command("inspect", _handle_inspect, description, data=_DATA_HELP)
    _add_options(inspect, INSPECT_OPTIONS)

    add_command("report", _handle_report, "Regenerate a run's report.html.", run=_RUN_HELP)

    ui = add_command("ui", _handle_ui, "Browse the searches in MLflow, on this machine only.")
    ui.add_argument("--port", type=int, default=5000, help="Default: 5000.")

    for command in (search, resume):
        command.add_argument("--verbose", action="store_true", help="Log why each trial is promoted or dropped.")
    for command in (evaluate, compare, inspect):
        command.add_argument("--json", action="store_true", help="Print JSON.")
    for command in (predict, evaluate, compare, export, ui):
        _add_options(command, {"tracking_uri": OPTIONS["tracking_uri"]})
    return parser


def _add_options(command: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """Add a flag for each declared option. Its value stays text until `parse_options` validates it."""
    for name, option in options.items():
        if option.metavar is not None:
            command.add_argument(
                f"--{name.replace('_', '-')}",
                metavar=option.metavar,
                action="append" if option.is_repeatable else "store",
                help=f"{option.help} May be repeated." if option.is_repeatable else option.help,
            )


def _add_predict_options(command: argparse.ArgumentParser) -> None:
    add_flag = command.add_argument
    add_flag("--out", metavar="FILE", required=True, help="A .parquet, .csv or .tsv file.")
    add_flag("--interval", metavar="LEVEL", type=float, help="Add a prediction interval at this level, such as 0.9.")
    add_flag("--quantiles", metavar="LIST", type=_parse_floats, help="Add these quantiles, such as 0.1,0.5,0.9.")
    add_flag("--density", metavar="LIST", type=_parse_floats, help="Add the density at these target values.")
    add_flag("--strict", action="store_true", help="Fail if a column is unlike its training values.")
    add_flag("--keep", metavar="COL", action="append", help="Copy a column to the output. May be repeated.")


def _parse_floats(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected comma-separated numbers, not {text!r}") from None
