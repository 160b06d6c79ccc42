"""Read and write the run directory, which docs/format.md describes."""

import io
import json
import shutil
import zlib
from pathlib import Path
from typing import Any, Self, Unpack, cast

import numpy as np
import yaml
from filelock import FileLock, Timeout

from autonode import __version__
from autonode.data.dataset import Dataset, DatasetSpec
from autonode.data.folds import Folds
from autonode.data.schema import Schema
from autonode.data.task import Task
from autonode.errors import InputError
from autonode.families.base import Files
from autonode.families.registry import STAGE_PARAMETERS
from autonode.support.files import read_versioned_json, write_atomically
from autonode.support.messages import format_command, format_option
from autonode.support.serialization import Serializer
from autonode.tuning.run_state import RunState
from autonode.tuning.space import SearchSpace
from autonode.tuning.trial import FitResult, JobResult, Trial

FORMAT_VERSION = 5
# Parameters that the trials of earlier formats lack, with the values that were in effect.
_ADDED_PARAMETERS = {
    "node": {
        "loss": "cross_entropy",
        "link": "softmax",
        "label_smoothing": 0.0,
        "components": 3,
        "averaged_checkpoints": 5,
        "linearity": 0.0,
        "frequency_scale": 0.2,
        "beta2": 0.998,
    }
}
_FOLDS_SERIALIZER = Serializer(
    Folds,
    "scheme",
    "group_column",
    "time_column",
    "reason",
    "groups",
    "times",
    count="fold_count",
    reshuffles="repeat_fold_ids",
    periods="window_ids",
    folds="fold_ids",
)
_FOLD_ARRAY_KEYS = ("folds", "reshuffles", "periods", "groups", "times")  # each is saved as KEY.npy, unless it is None
_TRIAL_SERIALIZER = Serializer(
    Trial,
    "number",
    "family",
    "params",
    "fits",
    "promoted",
    "discarded",
    "error",
    "screened_at",
    "finished_at",
    "refits",
    "checksums",
    sample="sample_fraction",
    rounds="repeat_count",
)
_FIT_SERIALIZER = Serializer(
    FitResult,
    "loss",
    "likelihood_loss",
    "seconds",
    "best_step",
    "curve",
    "extra_losses",
    "unaveraged_curve",
    stopped="stop_reason",
    late_gain="late_improvement",
    size="size_bytes",
    steps_a_second="steps_per_second",
)
_PREDICTIONS_FILE_NAME = "predictions.npy"


class RunStorage:
    """The files of one run. Every finished fit is saved before the search continues.

    As a context manager, it holds a lock that excludes other processes. A `fit_number` is a `FitKey.number`.

    Attributes:
        directory: The run directory.
        state: The contents of run.json, after `create_run` or `open_run`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.state: RunState = {}
        self._lock = FileLock(directory / ".lock", timeout=0)

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"The run {self.directory} is in use by another process.") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def create_run(
        self, dataset: Dataset, config: dict[str, Any], space: SearchSpace, **state: Unpack[RunState]
    ) -> None:
        """Write the files that are fixed for the run, and the initial `state`.

        Raises:
            InputError: If the directory already holds a run.
        """
        if (self.directory / "run.json").exists():  # another search has used the directory since it was checked
            raise InputError(f"{self.directory} already holds a run. Choose another {format_option('out')}.")
        spaces = {name: family.to_yaml_data() for name, family in space.items()}
        for name, content in [("config.yaml", config), ("space.yaml", spaces)]:
            text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None)
            write_atomically(self.directory / name, text.encode())
        folds_record = _FOLDS_SERIALIZER.serialize(dataset.folds)
        for name in _FOLD_ARRAY_KEYS:
            if (array := folds_record.pop(name)) is not None:
                write_atomically(self.directory / f"{name}.npy", _to_npy(array))
        self.state = RunState(
            format=FORMAT_VERSION,
            autonode=__version__,
            options=config,
            task=dataset.task.to_json(),
            folds=folds_record,
            schema=dataset.schema.to_json(),
        )
        self.update_state(**state)

    def open_run(self) -> DatasetSpec:
        """Load `state`, and return the saved task, schema and folds.

        Raises:
            InputError: If a file is corrupt or has a newer format.
        """
        self.state = cast(RunState, read_versioned_json(self.directory / "run.json", FORMAT_VERSION))
        self.state["format"] = FORMAT_VERSION  # later writes use the current format
        paths = {name: self.directory / f"{name}.npy" for name in _FOLD_ARRAY_KEYS}
        try:
            arrays = {name: np.load(path) for name, path in paths.items() if path.exists()}
            folds = _FOLDS_SERIALIZER.deserialize(self.state["folds"] | arrays)
            return DatasetSpec(Task.from_json(self.state["task"]), Schema.from_json(self.state["schema"]), folds)
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"run.json or a .npy file in {self.directory} is corrupt: {error!r}") from error

    def remove_partial_files(self) -> None:
        """Delete the temporary files that a killed search left."""
        for path in [*self.directory.rglob(".*.partial"), *self.directory.rglob(".*.replaced")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def update_state(self, **changes: Unpack[RunState]) -> None:
        self.state.update(changes)
        write_atomically(self.directory / "run.json", json.dumps(self.state, indent=1).encode())

    def save_fit(self, trial: Trial, fit_number: int, result: JobResult) -> None:
        """Save a fit's model files and predictions. They are committed only by the next `save_trial`."""
        directory = self._get_trial_directory(trial) / str(fit_number)
        shutil.rmtree(directory, ignore_errors=True)  # a killed search may have left another trial's files
        directory.mkdir(parents=True)
        assert result.predictions is not None
        for name, content in (result.files | {_PREDICTIONS_FILE_NAME: _to_npy(result.predictions)}).items():
            write_atomically(directory / name, content)
            trial.checksums[f"{fit_number}/{name}"] = zlib.crc32(content)
        trial.checksums.pop(self._get_checkpoint_path(trial, fit_number).name, None)
        self._get_checkpoint_path(trial, fit_number).unlink(missing_ok=True)

    def save_checkpoint(self, trial: Trial, fit_number: int, checkpoint: bytes) -> None:
        trial.checksums[self._get_checkpoint_path(trial, fit_number).name] = zlib.crc32(checkpoint)
        self.save_trial(trial)  # first, or a resumed search could reuse the trial number and load this checkpoint
        if not trial.discarded:
            self._get_trial_directory(trial).mkdir(exist_ok=True)
            write_atomically(self._get_checkpoint_path(trial, fit_number), checkpoint)

    def load_checkpoint(self, trial: Trial, fit_number: int) -> bytes | None:
        """Return None if the checkpoint is missing or corrupt, in which case the fit restarts."""
        if not (path := self._get_checkpoint_path(trial, fit_number)).exists():
            return None
        checksum = zlib.crc32(content := path.read_bytes())
        return content if trial.checksums.get(path.name, checksum) == checksum else None

    def save_trial(self, trial: Trial) -> None:
        """Save the trial's record and, if the trial is discarded, delete its other files."""
        path = self._get_trial_directory(trial).with_suffix(".json")
        path.parent.mkdir(exist_ok=True)
        content = _TRIAL_SERIALIZER.serialize(trial)
        for key in ("fits", "refits"):
            content[key] = {fit_number: _FIT_SERIALIZER.serialize(fit) for fit_number, fit in content[key].items()}
        write_atomically(path, json.dumps(content | {"crc32": _compute_record_checksum(content)}).encode())
        if trial.discarded:
            shutil.rmtree(self._get_trial_directory(trial), ignore_errors=True)

    def load_trials(self) -> list[Trial]:
        return [self.load_trial(path) for path in self.list_trial_paths()]

    def list_trial_paths(self) -> list[Path]:
        return sorted(path for path in self.directory.glob("trials/*.json") if path.stem.isdecimal())

    def load_trial(self, path: Path) -> Trial:
        try:
            record = json.loads(path.read_bytes())
            if record.pop("crc32", None) not in (None, _compute_record_checksum(record)):
                raise ValueError("checksum mismatch")
            trial = _TRIAL_SERIALIZER.deserialize(record)
            trial.fits, trial.refits = _deserialize_fits(trial.fits), _deserialize_fits(trial.refits)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            command = format_command("resume", self.directory)
            raise InputError(f"{path} is corrupt ({error}). `{command}` removes it.") from error
        trial.params |= _ADDED_PARAMETERS.get(trial.family, {}) | dict.fromkeys(STAGE_PARAMETERS, 0) | trial.params
        return trial

    def has_checksums(self, trial: Trial, fit_number: int) -> bool:
        """Return False for a fit that was saved in formats 1 to 3."""
        return f"{fit_number}/{_PREDICTIONS_FILE_NAME}" in trial.checksums

    def matches_checksums(self, trial: Trial) -> bool:
        expected = {
            self._get_trial_directory(trial) / name: checksum
            for name, checksum in trial.checksums.items()
            if "/" in name
        }
        return all(path.is_file() and zlib.crc32(path.read_bytes()) == checksum for path, checksum in expected.items())

    def add_checksums(self, trial: Trial) -> None:
        """Record the checksums of the trial's files in their current state."""
        for fit_number in trial.all_fits:
            for path in (self._get_trial_directory(trial) / str(fit_number)).glob("[!.]*"):
                trial.checksums[f"{fit_number}/{path.name}"] = zlib.crc32(path.read_bytes())
        self.save_trial(trial)

    def delete_trial(self, number: int) -> None:
        directory = self._get_trial_directory(Trial(number, "", {}))
        directory.with_suffix(".json").unlink()
        shutil.rmtree(directory, ignore_errors=True)

    def load_predictions(self, trial: Trial, fit_number: int) -> np.ndarray:
        return np.load(self._get_trial_directory(trial) / str(fit_number) / _PREDICTIONS_FILE_NAME)

    def load_model_files(self, trial: Trial, fit_number: int) -> Files:
        paths = (self._get_trial_directory(trial) / str(fit_number)).glob("[!.]*")
        return {path.name: path.read_bytes() for path in sorted(paths) if path.name != _PREDICTIONS_FILE_NAME}

    def _get_checkpoint_path(self, trial: Trial, fit_number: int) -> Path:
        return self._get_trial_directory(trial) / f"{fit_number}.checkpoint"

    def _get_trial_directory(self, trial: Trial) -> Path:
        return self.directory / "trials" / f"{trial.number:06d}"


def _compute_record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _deserialize_fits(records: dict[Any, Any]) -> dict[int, FitResult]:
    return {int(fit_number): _FIT_SERIALIZER.deserialize(fit) for fit_number, fit in records.items()}


def _to_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
