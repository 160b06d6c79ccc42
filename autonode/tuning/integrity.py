"""Find the trials of a run whose saved files are corrupt, before any model is built from them."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from autonode.data.dataset import Dataset
from autonode.ensemble.bag import Bag
from autonode.errors import InputError
from autonode.families.base import Files
from autonode.model.storage import MANIFEST_NAME, load_model
from autonode.stats.metrics import get_likelihood_metric
from autonode.tuning.storage import RunStorage
from autonode.tuning.trial import Trial

_PREDICTIONS_TOLERANCE = 1e-3
_MODEL_TOLERANCE = 1.25  # the recorded loss is cross-fitted over steps, so the saved model's differs from it


def remove_corrupt_trials(storage: RunStorage, dataset: Dataset) -> list[int]:
    """Delete each trial with a corrupt record or file, and return their numbers."""
    corrupt_numbers, unchecked_trials = [], []
    for path in storage.list_trial_paths():
        try:
            trial = storage.load_trial(path)
        except InputError:
            corrupt_numbers.append(int(path.stem))
            continue
        if trial.discarded:
            continue
        if not storage.matches_checksums(trial):
            corrupt_numbers.append(trial.number)
        elif not all(storage.has_checksums(trial, fit_number) for fit_number in trial.all_fits):
            unchecked_trials.append(trial)
    saved_bags = _load_saved_bags(storage.directory) if unchecked_trials else []
    for trial in unchecked_trials:
        # The byte comparison goes first, because a corrupt tree can make the predictor loop forever.
        if _matches_saved_bags(trial, storage, saved_bags) and _reproduces_losses(trial, storage, dataset):
            storage.add_checksums(trial)
        else:
            corrupt_numbers.append(trial.number)
    for number in corrupt_numbers:
        storage.delete_trial(number)
    return sorted(corrupt_numbers)


def _load_saved_bags(run_directory: Path) -> list[Bag]:
    bags = []
    for manifest in [*run_directory.glob(f"model/{MANIFEST_NAME}"), *run_directory.glob(f"families/*/{MANIFEST_NAME}")]:
        try:
            bags += [bag for _, bag in load_model(manifest.parent).members]
        except InputError:  # resume rebuilds a corrupt model from the trials
            continue
    return bags


def _matches_saved_bags(trial: Trial, storage: RunStorage, saved_bags: list[Bag]) -> bool:
    """Run formats 1 to 3 have no trial checksums, but their saved models hold checksummed copies of the same files."""
    trial_checksums = _compute_model_checksums(
        storage.load_model_files(trial, fit_number) for fit_number in trial.all_fits
    )
    bags = (bag for bag in saved_bags if bag.family == trial.family and bag.params.items() <= trial.params.items())
    saved_checksums = (_compute_model_checksums(bag.fits) for bag in bags)
    # A bag that shares a fit with the trial and has its parameters was built from it, so it must share every fit.
    return all(checksums <= trial_checksums for checksums in saved_checksums if checksums & trial_checksums)


def _compute_model_checksums(fits: Iterable[Files]) -> set[int]:
    return {zlib.crc32(content) for files in fits for name, content in files.items() if name.startswith("model.")}


def _reproduces_losses(trial: Trial, storage: RunStorage, dataset: Dataset) -> bool:
    metric = get_likelihood_metric(dataset.task)
    for fit_number, fit in trial.all_fits.items():
        rows = dataset.rows.take(dataset.folds.get_validation_indices(dataset.folds.deserialize_fit_key(fit_number)))
        try:
            saved_loss = metric.compute_loss(rows.labels, storage.load_predictions(trial, fit_number))
            bag = Bag(trial.family, trial.params, dataset.task, [storage.load_model_files(trial, fit_number)])
            model_loss = metric.compute_loss(rows.labels, bag.predict(rows.table))
        except (ImportError, MemoryError):  # an environment error, for which no trial may be deleted
            raise
        except Exception:  # each family's library has its own errors for a malformed file
            return False
        if not np.isclose(saved_loss, fit.likelihood_loss, _PREDICTIONS_TOLERANCE):
            return False
        if not model_loss <= _MODEL_TOLERANCE * fit.likelihood_loss + _PREDICTIONS_TOLERANCE:
            return False
    return True
