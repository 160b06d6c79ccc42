"""Save and load a model as a relocatable directory with no pickle. docs/format.md describes the format."""

import json
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from autonode import __version__
from autonode.data.profile import PROFILE_SERIALIZER
from autonode.data.schema import Schema
from autonode.data.table import Table
from autonode.data.task import Task
from autonode.ensemble.bag import Bag
from autonode.ensemble.calibration import CALIBRATION_SERIALIZER
from autonode.ensemble.intervals import SPREAD_TASK, ConformalIntervals
from autonode.errors import InputError
from autonode.families.base import Files
from autonode.families.stages import STAGE_FILES
from autonode.model.base import BaseModel
from autonode.support.files import read_versioned_json, stage_atomically

FORMAT_VERSION = 5  # earlier versions lack only fields that have defaults
MANIFEST_NAME = "model.json"


def save_model(model: BaseModel, directory: Path, sample: Table | None = None) -> None:
    """Write `model` atomically to `directory`, replacing any model there.

    Args:
        model: The model to save.
        directory: The destination. Its parents are created.
        sample: Encoded rows. If given, an existing model is replaced only after the new files load and predict them.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    with stage_atomically(directory) as staging_directory:
        staging_directory.mkdir()
        stage_paths: dict[bytes, str] = {}
        members = [
            {"weight": weight, **_write_bag(bag, staging_directory, f"{index}-{bag.family}", stage_paths)}
            for index, (weight, bag) in enumerate(model.members)
        ]
        intervals = model.intervals and {
            **_write_bag(model.intervals.spread, staging_directory, "spread", stage_paths),
            "scores": model.intervals.scores,
        }
        manifest = {
            "format": FORMAT_VERSION,
            "autonode": __version__,
            "task": model.task.to_json(),
            "metric": model.metric,
            "members": members,
            "constant": model.constant,
            "calibration": CALIBRATION_SERIALIZER.serialize(model.calibration),
            "weight_column": model.weight_column,
            "group_column": model.group_column,
            "schema": model.schema.to_json(),
            "profile": [PROFILE_SERIALIZER.serialize(column) for column in model.profile] if model.profile else None,
            "intervals": intervals,
        }
        (staging_directory / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1))
        if sample is not None and directory.exists():
            load_model(staging_directory).predict_table(sample)


def load_model(directory: Path) -> BaseModel:
    """Read every file eagerly, so that `directory` can be moved or deleted afterwards.

    Raises:
        InputError: If a file is missing or fails its checksum, or the format is newer than `FORMAT_VERSION`.
    """
    manifest = read_versioned_json(directory / MANIFEST_NAME, FORMAT_VERSION)
    read_file = cache(Path.read_bytes)  # a shared file is held once
    try:
        task = Task.from_json(manifest["task"])
        intervals = None
        if record := manifest["intervals"]:
            intervals = ConformalIntervals(_read_bag(record, directory, SPREAD_TASK, read_file), record["scores"])
        profile = manifest.get("profile") and [PROFILE_SERIALIZER.deserialize(column) for column in manifest["profile"]]
        return BaseModel(
            schema=Schema.from_json(manifest["schema"]),
            task=task,
            metric=manifest["metric"],
            members=[
                (member["weight"], _read_bag(member, directory, task, read_file)) for member in manifest["members"]
            ],
            calibration=CALIBRATION_SERIALIZER.deserialize(manifest["calibration"]),
            constant=manifest["constant"],
            intervals=intervals,
            weight_column=manifest["weight_column"],
            group_column=manifest["group_column"],
            profile=profile,
        )
    except (OSError, KeyError, TypeError) as error:
        raise InputError(
            f"The model in {directory} is incomplete: {error!r}. Copy the whole directory again."
        ) from error


def _write_bag(bag: Bag, root: Path, name: str, stage_paths: dict[bytes, str]) -> dict[str, Any]:
    fits = [_write_fit(files, root, f"{name}/{index}", stage_paths) for index, files in enumerate(bag.fits)]
    return {"family": bag.family, "params": bag.params, "fits": fits, "fit_weights": bag.weights}


def _read_bag(record: dict[str, Any], root: Path, task: Task, read_file: Callable[[Path], bytes]) -> Bag:
    fits = [_read_fit(fit, root, read_file) for fit in record["fits"]]
    return Bag(record["family"], record["params"], task, fits, record.get("fit_weights"))


def _write_fit(files: Files, root: Path, subdirectory: str, stage_paths: dict[bytes, str]) -> dict[str, Any]:
    """Members often have the same feature stages, so only the first copy is written, and recorded in `stage_paths`."""
    (root / subdirectory).mkdir(parents=True)
    shared_paths = {}
    for name, content in files.items():
        path = f"{subdirectory}/{name}"
        if name in STAGE_FILES and stage_paths.setdefault(content, path) != path:
            shared_paths[name] = stage_paths[content]
        else:
            (root / path).write_bytes(content)
    checksums = {name: zlib.crc32(content) for name, content in files.items()}
    return {"folder": subdirectory, "crc32": checksums, "shared": shared_paths}


def _read_fit(fit: dict[str, Any], root: Path, read_file: Callable[[Path], bytes]) -> Files:
    files = {}
    for name, checksum in fit["crc32"].items():
        files[name] = read_file(path := root / fit.get("shared", {}).get(name, f"{fit['folder']}/{name}"))
        if zlib.crc32(files[name]) != checksum:
            raise InputError(f"{path} is damaged: its checksum does not match. Copy the model again.")
    return files
