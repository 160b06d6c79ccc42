"""Atomic writes, overwrite checks, and versioned JSON records."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autonode.errors import InputError


@contextmanager
def stage_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` only if the block succeeds."""
    staging_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield staging_path
        if staging_path.is_dir() and path.is_dir():
            previous_path = path.rename(staging_path.with_suffix(".replaced"))
            staging_path.rename(path)
            shutil.rmtree(previous_path)
        else:
            staging_path.replace(path)
    finally:
        if staging_path.is_dir():
            shutil.rmtree(staging_path)
        else:
            staging_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with stage_atomically(path) as staging_path, staging_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def check_no_overwrite(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Raise `InputError` if `output_path` is an input file, contains one, or lies in an input directory."""
    resolved_output = output_path.resolve()
    for path in input_paths:
        if path.is_dir():
            if resolved_output.is_relative_to(path.resolve()):
                raise InputError(f"{output_path} is in the input directory {path}. Write it somewhere else.")
        elif path.exists() and output_path.exists() and path.samefile(output_path):
            raise InputError(f"{output_path} is the input file {path}, which would be lost. Choose another name.")
        elif path.resolve().is_relative_to(resolved_output):
            raise InputError(f"The input file {path} is in {output_path}, which would be replaced. Move the file.")


def to_json(data: Any) -> str:
    """Return strict JSON, in which NaN and infinity become null."""
    return json.dumps(_replace_non_finite(data), indent=2) + "\n"


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON object whose "format" key holds its format version.

    Raises:
        InputError: If `path` is unreadable or invalid, or its version exceeds `max_version`.
    """
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error!r}") from error
    if version > max_version:
        raise InputError(f"{path} has format {version}, and this autonode reads up to {max_version}. Upgrade autonode.")
    return record


def _replace_non_finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _replace_non_finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_replace_non_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
