"""The exception and warning classes of autonode."""

import os
import warnings

_PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep  # noqa: PTH120


class AutonodeError(Exception):
    """Base class of expected failures. The command line prints the message without a traceback."""


class InputError(AutonodeError, ValueError):
    """The user's data, options or files are invalid. The command exits with status 2."""


class SearchError(AutonodeError):
    """The input was valid, but the search failed to produce a result. The command exits with status 1."""


class AutonodeWarning(UserWarning):
    """The call succeeded, but its result may be wrong or incomplete."""


def emit_warning(message: str) -> None:
    """Issue an `AutonodeWarning` that points at the caller's line."""
    warnings.warn(escape_control_characters(message), AutonodeWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a name in the data cannot inject terminal control sequences."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
