"""Spell options and commands in messages as the caller writes them: Python keywords, or command-line flags."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

_is_command_line = False  # not a context variable: background threads format messages too


@contextmanager
def use_command_line_syntax() -> Iterator[None]:
    """Make `format_option` and `format_command` return command-line syntax in this block."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = previous


def format_option(name: str, value: object = None) -> str:
    """Return `--time-column day` on the command line, and `time_column='day'` in Python.

    Without `value`, return `--time-column` or `time_column=`. A value of True is a bare flag.
    """
    if not _is_command_line:
        return f"{name}=" if value is None else f"{name}={_convert_path(value)!r}"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is None or value is True else f"{flag} {_quote_argument(value)}"


def format_command(name: str, *arguments: object, **options: object) -> str:
    """Return `autonode resume run --time 1m` on the command line, and `autonode.resume('run', time='1m')` in Python."""
    formatted_options = [format_option(option, value) for option, value in options.items()]
    if _is_command_line:
        return " ".join(["autonode", name, *map(_quote_argument, arguments), *formatted_options])
    return f"autonode.{name}({', '.join([*(repr(_convert_path(each)) for each in arguments), *formatted_options])})"


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _quote_argument(value: object) -> str:
    return shlex.quote(str(value))
