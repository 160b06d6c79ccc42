import numpy as np
import pandas as pd
from tables import fit_fold, make_dataset, make_frame

from autonode.families import lightgbm
from autonode.families.early_stopping import EarlyStopping


def test_saved_trees_match_the_best_step_when_rounds_find_no_split(monkeypatch):
    rng, predictions_by_step, record_predictions = np.random.default_rng(0), {}, EarlyStopping.record_predictions
    frame = pd.DataFrame(rng.random((1000, 10)) < 0.01).add_prefix("flag")
    frame["x"], frame["z"] = rng.normal(size=(2, 1000))
    dataset = make_dataset(frame.assign(y=frame["x"] + rng.normal(size=1000) > 0))

    def capture_predictions(self, step, predictions):
        return record_predictions(self, step, predictions_by_step.setdefault(step, predictions))

    monkeypatch.setattr(EarlyStopping, "record_predictions", capture_predictions)
    outcome = fit_fold(dataset, "lightgbm", feature_fraction=0.15, max_rounds=500)
    assert outcome.files["model.txt"].count(b"\nTree=") < outcome.fit.best_step
    valid = dataset.rows.table.take(dataset.folds.get_validation_indices(0))
    predictions = lightgbm.load(outcome.files, dataset.task, 1)(valid)
    np.testing.assert_allclose(predictions, predictions_by_step[outcome.fit.best_step], atol=1e-5)


def test_load_falls_back_to_lightgbm_when_the_reader_disagrees(monkeypatch):
    dataset, read_forest = make_dataset(make_frame("multiclass")), lightgbm.read_forest
    files = fit_fold(dataset, "lightgbm").files
    assert lightgbm.NEEDS_LIBRARY_FILE not in files
    expected = lightgbm.load(files, dataset.task, 1)(dataset.rows.table)
    monkeypatch.setattr(
        lightgbm,
        "read_forest",
        lambda text, output_count: read_forest(text.replace(b"leaf_value=-", b"leaf_value="), output_count),
    )
    files = fit_fold(dataset, "lightgbm").files
    np.testing.assert_allclose(lightgbm.load(files, dataset.task, 1)(dataset.rows.table), expected, atol=1e-5)
