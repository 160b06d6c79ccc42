"""Print the package's log records, for `--verbose`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from autonode.errors import escape_control_characters


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the live progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(escape_control_characters(self.format(record)), file=sys.stderr)
        except Exception:  # as in the standard handlers, a logging failure must not stop the caller
            self.handleError(record)


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print the INFO records of the `autonode` loggers on standard error in this block."""
    logger, handler = logging.getLogger("autonode"), _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
