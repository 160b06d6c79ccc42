"""autonode's tree predictors, with each library's predictions as the oracle."""

import lightgbm
import numpy as np
import pytest
from tables import TASK_KINDS, fit_fold, make_dataset, make_frame

from autonode.families import extra_trees, xgboost
from autonode.families.trees.binned_forest import BinnedForest
from autonode.families.trees.forest import predict_in_threads
from autonode.families.trees.lightgbm_reader import read_forest


@pytest.mark.parametrize(("output_count", "num_leaves"), [(1, 31), (3, 31), (1, 300)])
def test_forest_matches_lightgbm(output_count, num_leaves):
    rng = np.random.default_rng(0)
    inputs = np.column_stack([rng.normal(size=(3000, 3)).round(1), rng.integers(50, size=3000)]).astype(np.float32)
    signal = inputs[:, :3].sum(1) + rng.normal(size=50)[inputs[:, 3].astype(int)]
    signal += 3 * (is_missing := rng.random(3000) < 0.2)
    inputs[is_missing, 0] = np.nan
    params = {"objective": "multiclass", "num_class": 3} if output_count > 1 else {}
    target = np.digitize(signal, [-1, 1]) if output_count > 1 else signal
    booster = lightgbm.train(
        params | {"verbosity": -1, "min_data_per_group": 5, "min_data_in_leaf": 3, "num_leaves": num_leaves},
        lightgbm.Dataset(inputs, target, categorical_feature=[3]),
        40,
    )
    inputs[:200, 1], inputs[200:300, 2], inputs[300:400, 0], inputs[400:500, 1] = np.nan, -0.0, 1e30, -1e30
    forest, leaf_counts = read_forest(booster.model_to_string().encode(), output_count)
    assert (forest.masks >> np.uint64(32)).any()
    expected = booster.predict(inputs, raw_score=True).reshape(3000, -1)
    for predict_raw in (forest.predict_raw, BinnedForest.from_forest(forest, leaf_counts).predict_raw):
        np.testing.assert_allclose(predict_in_threads(predict_raw, inputs, 2), expected, atol=1e-5)


def test_single_leaf_tree_predicts_a_constant():
    booster = lightgbm.train({"verbosity": -1}, lightgbm.Dataset(np.arange(5.0)[:, None], np.full(5, 2.5)), 3)
    forest, leaf_counts = read_forest(booster.model_to_string().encode(), 1)
    for predict_raw in (forest.predict_raw, BinnedForest.from_forest(forest, leaf_counts).predict_raw):
        assert predict_raw(np.zeros((2, 1), np.float32)).tolist() == [[2.5]] * 2


@pytest.mark.parametrize("kind", TASK_KINDS)
@pytest.mark.parametrize("params", [{}, {"max_cat_to_onehot": 2, "grow_policy": "lossguide", "max_depth": 12}])
def test_forest_matches_xgboost(kind, params):
    frame = make_frame(kind, 2000)
    dataset = make_dataset(frame.assign(area=frame["shop"].str[:2], y=frame.pop("y")))
    files = fit_fold(dataset, "xgboost", **params).files
    predict = xgboost.load(files, dataset.task, 2)
    predict_with_library = xgboost.load(
        {name: files[name] for name in files if name != xgboost._INTERCEPTS_FILE}, dataset.task, 2
    )
    assert xgboost._INTERCEPTS_FILE in files
    for table in (dataset.rows.table, dataset.rows.table.take(slice(50))):
        np.testing.assert_allclose(predict(table), predict_with_library(table), atol=1e-5)


def test_extra_trees_interpolate_training_rows_with_a_categorical_column():
    dataset = make_dataset(make_frame()[["noise", "colour", "y"]])
    train = dataset.rows.take(dataset.folds.get_train_indices(0))
    predict = extra_trees.load(fit_fold(dataset, "extra_trees").files, dataset.task, 1)
    assert (predict(train.table)[:, 1] == train.labels.target).all()
