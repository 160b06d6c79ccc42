"""Parse an option's value, whether it comes from the command line, YAML or Python.

Each parser takes the option's name and its raw value, and raises `InputError` if the value is invalid.
The command line's parser imports this module, so other autonode packages are imported only inside functions.
"""

import math
import os
import re
from collections.abc import Callable, Mapping, Sized
from typing import Any

from autonode.errors import InputError
from autonode.support.messages import format_option

type Parser = Callable[[str, Any], Any]

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}
_MAX_INTEGER = 2**31 - 1


def parse_text(name: str, value: Any) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def parse_boolean(name: str, value: Any) -> bool:
    return bool(value)


def parse_column(name: str, value: Any) -> str:
    if isinstance(value, Sized) and not isinstance(value, str | tuple):  # a pandas MultiIndex has tuples as names
        raise InputError(f"{format_option(name)} should be the name of a column, not a {type(value).__name__}.")
    return str(value)


def parse_columns(name: str, value: Any) -> tuple[str, ...]:
    return tuple(map(str, [value] if isinstance(value, str | int) else value))


def parse_comma_separated_columns(name: str, value: Any) -> tuple[str, ...]:
    return tuple(part.strip() for part in value.split(",")) if isinstance(value, str) else parse_columns(name, value)


def parse_source(name: str, value: Any) -> Any:
    """Return a path as text, and an in-memory table unchanged."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_metric(name: str, value: Any) -> str | Callable[..., float]:
    return value if callable(value) else str(value)


def parse_duration(name: str, value: Any) -> float:
    """Return the duration in seconds."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([smh]?)", str(value).strip().lower())
    if not match or not 0 < (seconds := float(match[1]) * _SECONDS_PER_UNIT[match[2]]) < math.inf:
        raise _make_error(name, "a duration such as 90, 90s, 10m or 2h", value)
    return seconds


def parse_milliseconds(name: str, value: Any) -> float:
    return _parse_positive_float(name, str(value).strip().removesuffix("ms"), "milliseconds, such as 5")


def parse_integer(name: str, value: Any, minimum: int = 0) -> int:
    if not (str(value).isdecimal() and minimum <= int(value) <= _MAX_INTEGER):
        raise _make_error(name, f"an integer from {minimum} to {_MAX_INTEGER}", value)
    return int(value)


def parse_positive_integer(name: str, value: Any) -> int:
    return parse_integer(name, value, minimum=1)


def parse_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise _make_error(name, f"{', '.join(choices[:-1])} or {choices[-1]}", value)
    return str(value)


def parse_task(name: str, value: Any) -> str:
    from autonode.data.task import TASK_KINDS

    return parse_choice(name, value, (*TASK_KINDS, "classification"))


def parse_registered_name(name: str, value: Any) -> str:
    if re.search("[/:]", str(value)):
        raise _make_error(name, "a name with no slash or colon", value)
    return str(value)


def parse_error_costs(name: str, value: Any) -> dict[str, float]:
    """Return each class's cost, from a mapping or from one or more `CLASS=COST` strings."""
    items = value if isinstance(value, list | tuple) else [value]
    pairs = value.items() if isinstance(value, Mapping) else [str(item).rpartition("=")[::2] for item in items]
    expected = "CLASS=COST, with a cost above zero"
    return {
        str(label): _parse_positive_float(name, cost if label != "" else f"={cost}", expected) for label, cost in pairs
    }


def parse_families(name: str, value: Any) -> tuple[str, ...]:
    """Return the requested families in the registry's order."""
    items = value if isinstance(value, list | tuple | set) else str(value).split(",")
    requested, available = {str(item).strip().lower() for item in items}, list_families()
    if not requested or not requested.issubset(available):
        raise InputError(f"{format_option(name)} should list some of {', '.join(available)}, not {value!r}.")
    return tuple(family for family in available if family in requested)


def list_families() -> tuple[str, ...]:
    from autonode.families.registry import FAMILIES

    return tuple(FAMILIES)


def _parse_positive_float(name: str, value: Any, expected: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?", str(value).strip()) or not float(value):
        raise _make_error(name, expected, value)
    return float(value)


def _make_error(name: str, expected: str, value: Any) -> InputError:
    return InputError(f"{format_option(name)} should be {expected}, not {value!r}.")
