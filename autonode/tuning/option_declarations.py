"""Declare each search option once: its name, type, default, parser and help.

The command line's flags, the keys of a YAML file and the docstrings of `search` and `resume` are derived from here.
`autonode --help` imports this module, so it must not import NumPy, pandas or Arrow.
"""

# ruff: noqa: RUF009  # `_declare` returns a dataclass field

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from autonode.tuning import option_parsers as parsers


@dataclass(frozen=True)
class Option:
    parse: parsers.Parser
    metavar: str | None  # None if the option has no command-line flag
    help: str
    is_repeatable: bool = False  # on the command line
    is_for_inspect: bool = False  # `autonode inspect` takes it too


def _declare(default: Any, parse: parsers.Parser, metavar: str | None, help: str, **flags: bool) -> Any:
    """Return a dataclass field that carries an `Option`. A callable `default` is a factory."""
    if isinstance(default, str | int | float) and not isinstance(default, bool):
        help = f"{help} Default: {default:g}." if isinstance(default, float) else f"{help} Default: {default}."
    metadata = {"option": Option(parse, metavar, help, **flags)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


_declare_data_option = partial(_declare, is_for_inspect=True)


@dataclass(frozen=True, kw_only=True)
class DeclaredOptions:
    """The options, annotated with their types after parsing."""

    target: str | None = _declare_data_option(
        None,
        parsers.parse_column,
        "COL",
        "The column to predict. Default: the one column named target, label, class or y, else the last.",
    )
    task: str | None = _declare_data_option(
        None,
        parsers.parse_task,
        "KIND",
        "One of binary, multiclass, classification (either of those) or regression. Default: inferred from the target.",
    )
    metric: str | Callable[..., float] | None = _declare_data_option(
        None,
        parsers.parse_metric,
        "NAME",
        "The metric to optimize. For classification: log_loss (default), brier, roc_auc, average_precision, accuracy, "
        "error_rate, balanced_accuracy, f1, kl or cost. For regression: rmse (default), mse, mae, r2, nll or crps.",
    )
    time: float = _declare_data_option(
        600.0,
        parsers.parse_duration,
        "TIME",
        "Wall-clock budget of the whole search, in seconds or with a unit: 90, 90s, 10m or 2h.",
    )
    trials: int | None = _declare(
        None, parsers.parse_positive_integer, "N", "Stop after this many configurations. Default: no limit."
    )
    out: str | None = _declare(
        None, parsers.parse_text, "RUN", "A new or empty directory for the run. Default: a new one under runs/."
    )
    higher_is_better: bool = _declare(
        False, parsers.parse_boolean, None, "Whether a metric function is to be maximized."
    )
    families: Sequence[str] = _declare(
        parsers.list_families,
        parsers.parse_families,
        "LIST",
        "The model families to search. Default: node,xgboost,catboost,lightgbm,extra_trees,linear,kernel.",
    )
    space: str = _declare(
        "default",
        parsers.parse_text,
        "NAME_OR_FILE",
        "The search space: default, paper, ablation, losses or a YAML file.",
    )
    seed: int = _declare_data_option(0, parsers.parse_integer, "N", "Seed of the split, the sampler and each fit.")
    test: Any = _declare(None, parsers.parse_source, "FILE", "Held-out rows to score once, at the end.")
    max_latency: float | None = _declare(
        None, parsers.parse_milliseconds, "MS", "Limit the ensemble to this many milliseconds for predicting one row."
    )
    warm_start: str | None = _declare(
        None, parsers.parse_text, "RUN", "An earlier run, whose best configurations are tried first."
    )

    group: str | None = _declare_data_option(
        None, parsers.parse_column, "COL", "Keep rows with the same value in this column on one side of every split."
    )
    time_column: str | None = _declare_data_option(
        None, parsers.parse_column, "COL", "Validate only on rows that are later in this column than the training rows."
    )
    split: str = _declare_data_option(
        "auto",
        partial(parsers.parse_choice, choices=("auto", "random")),
        "KIND",
        "With auto, the split respects sorted dates, repeated entities and duplicated rows. With random, it does not.",
    )
    positive_class: str | None = _declare_data_option(
        None,
        parsers.parse_text,
        "LABEL",
        "The positive class of a binary target. Default: true, 1 or yes, else the rarer class.",
    )
    outliers: str = _declare_data_option(
        "drop",
        partial(parsers.parse_choice, choices=("drop", "keep")),
        "RULE",
        "Whether to drop or keep a regression's rows with an isolated target value.",
    )
    weight: str | None = _declare_data_option(
        None, parsers.parse_column, "COL", "The column with each row's weight in every loss and metric."
    )
    soft_labels: Sequence[str] = _declare_data_option(
        (),
        parsers.parse_comma_separated_columns,
        "COL,COL",
        "The columns with each class's probability or vote count, in place of a target.",
    )
    target_error: str | None = _declare_data_option(
        None, parsers.parse_column, "COL", "The column with the known standard error of each regression label."
    )
    error_cost: Mapping[str, float] | None = _declare_data_option(
        None, parsers.parse_error_costs, "CLASS=COST", "The cost of missing a class.", is_repeatable=True
    )
    drop: Sequence[str] = _declare_data_option(
        (), parsers.parse_columns, "COL", "Columns to exclude from the features.", is_repeatable=True
    )
    categorical: Sequence[str] = _declare_data_option(
        (), parsers.parse_columns, "COL", "Columns to treat as categorical.", is_repeatable=True
    )

    address: str | None = _declare(
        None, parsers.parse_text, "RAY", "A Ray cluster, such as auto or HOST:PORT. Default: local, a private Ray."
    )
    cpus: int | None = _declare(
        None, parsers.parse_positive_integer, "N", "Maximum number of cores to use, and to request from an autoscaler."
    )
    gpus: int | None = _declare(
        None, parsers.parse_integer, "N", "Maximum number of GPUs to use, and to request from an autoscaler."
    )
    gpus_per_fit: int = _declare(
        1, parsers.parse_positive_integer, "N", "Train each NODE on this many GPUs of one node."
    )

    tracking_uri: str | None = _declare(
        None, parsers.parse_text, "URI", "The MLflow store. Default: MLFLOW_TRACKING_URI, else sqlite:///mlflow.db."
    )
    experiment: str = _declare("autonode", parsers.parse_text, "NAME", "The MLflow experiment.")
    register: str | None = _declare(
        None, parsers.parse_registered_name, "NAME", "Add the model to MLflow's registry under this name."
    )


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(DeclaredOptions)}

SEARCH_OPTIONS = OPTIONS | {
    "config": Option(
        parsers.parse_text,
        "FILE",
        "A YAML file with any of these options. Options that are passed directly take precedence.",
        is_for_inspect=True,
    )
}

INSPECT_OPTIONS = {name: option for name, option in SEARCH_OPTIONS.items() if option.is_for_inspect}

RESUME_OPTIONS = {
    "time": replace(OPTIONS["time"], metavar="MORE", help="Additional time budget, in seconds or with a unit: 10m."),
    "trials": replace(OPTIONS["trials"], help="A new limit on the trial count, including the earlier trials."),
    # Python objects are not saved with the run.
    "metric": replace(OPTIONS["metric"], metavar=None, help="The search's metric, if that was a function."),
    "test": replace(OPTIONS["test"], metavar=None, help="The search's test rows, if they were in memory."),
    **{name: OPTIONS[name] for name in ("address", "cpus", "gpus", "gpus_per_fit")},
    "tracking_uri": replace(OPTIONS["tracking_uri"], help="The MLflow store. Default: the one that the search used."),
}
