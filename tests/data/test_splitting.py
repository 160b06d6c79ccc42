"""Inferred validation splits, trends and leakage warnings."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from searches import run_quick_search
from tables import SHARED_DATA, make_dataset, make_frame

import autonode
from autonode.data.checks import find_warnings

FRAME = make_frame(rows=600)
DAYS = pd.date_range("2024-01-01", periods=600)


def make_series(day_count, slope=0.2, season=0.0):
    days = np.arange(day_count).repeat(2)
    sales = 100 + slope * days + season * np.sin(2 * np.pi * days / 365.25)
    frame = pd.DataFrame(
        {"date": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), "store": ["a", "b"] * day_count}
    )
    return frame.assign(y=sales + np.random.default_rng(0).normal(0, 5, len(days)))


def make_visits(patient_ids):
    patients = make_frame(rows=100).drop(columns="shop").assign(who=patient_ids).loc[np.arange(100).repeat(6)]
    return patients.assign(noise=np.random.default_rng(1).normal(size=600)).reset_index(drop=True)


def assert_groups_are_disjoint(folds, groups):
    for fold in range(folds.fold_count):
        assert not set(groups[folds.get_train_indices(fold)]) & set(groups[folds.get_validation_indices(fold)])


@pytest.mark.parametrize(
    "dates",
    [DAYS, DAYS[::-1], DAYS.astype(str), np.tile(DAYS[:150], 4), DAYS.where(np.arange(600) != 7)],
    ids=["ascending", "descending", "text", "within each series", "with a gap"],
)
def test_table_sorted_by_date_gets_a_time_split(dates):
    frame = FRAME.assign(day=dates)
    folds, days = make_dataset(frame).folds, pd.to_datetime(frame["day"])
    assert "sorted by 'day'" in folds.describe()
    assert all(
        days[folds.get_train_indices(fold)].max() < days[folds.get_validation_indices(fold)].min()
        for fold in range(folds.fold_count)
    )
    assert make_dataset(frame, split="random").folds.scheme == "stratified"
    assert make_dataset(frame.sample(frac=1, random_state=0)).folds.scheme == "stratified"


@pytest.mark.parametrize("metric", ["rmse", "r2", "nll"])
def test_rising_series_beats_the_naive_forecast_and_does_not_drop_on_1_january(metric, without_services):
    frame = make_series(1100)
    train, test = frame[:1462], frame[1462:]
    result = run_quick_search(train, metric=metric)
    predictions = autonode.load(result.run).predict(frame)
    assert np.sqrt(np.mean((predictions[1462:] - test["y"]) ** 2)) < 7
    assert predictions[1462:1476].mean() > predictions[1448:1462].mean() - 1
    scores = result.leaderboard.set_index("model")["score"]
    assert (scores["ensemble"] > scores["naive"]) == (metric == "r2")
    assert result.model.evaluate(test)["score"] == pytest.approx(result.score, rel=0.3)
    np.testing.assert_allclose(autonode.resume(result.run, data=train).model.predict(frame), predictions)


def test_validation_window_trend_ignores_its_own_targets():
    frame = make_series(500)
    last_window = (dataset := make_dataset(frame)).folds.get_validation_indices(2)
    frame.loc[last_window, "y"] += np.arange(len(last_window))
    trends = (each.task.trend.predict(each.rows.table.numbers) for each in (dataset, make_dataset(frame)))
    np.testing.assert_allclose(*trends)


@pytest.mark.parametrize(("slope", "season"), [(0, 0), (0, 40), (0.05, 40)])
def test_noise_and_seasonality_are_not_a_trend(slope, season):
    trend = make_dataset(make_series(1300, slope, season)).task.trend
    assert (sum(trend.slope_changes) if trend else 0) == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize("season", [0, 30])
def test_day_of_year_feature_requires_an_annual_cycle(season):
    frame = make_series(1461, slope=0, season=season)
    frame["y"] += 100 * np.exp(np.arange(len(frame)) / 1600)
    assert ("day of the year" in make_dataset(frame).schema.columns[0].feature_names) == bool(season)


def test_seasonal_series_with_a_curved_trend_does_not_drop_on_1_january(without_services):
    frame = make_series(1500, slope=0, season=30)
    frame["y"] += 100 * np.exp(np.arange(len(frame)) / 1600)
    predictions = run_quick_search(frame[:2922]).model.predict(frame)
    assert predictions[2922:2936].mean() > predictions[2908:2922].mean() - 3
    dataset = make_dataset(frame)
    np.testing.assert_array_equal(dataset.schema.encode(pa.table(frame)).numbers, dataset.rows.table.numbers)


def test_integer_time_column_has_a_trend():
    frame = make_series(200).assign(date=np.arange(400))
    assert sum(make_dataset(frame, time_column="date").task.trend.slope_changes) == pytest.approx(0.1, abs=0.02)


def test_time_split_intervals_cover_growing_errors(without_services):
    frame = make_series(1000, slope=0)
    frame["y"] = 500 + (frame["y"] - 100) * np.exp(np.arange(2000) / 800)
    summary = run_quick_search(frame[:1800], test=frame[1800:]).summary
    assert summary["test"]["coverage"]["level"] == 0.9
    assert 0.85 < summary["test"]["coverage"]["fraction"] < 0.98


@pytest.mark.parametrize("ids", [[f"P{index}" for index in range(100)], np.arange(100) * 7], ids=["text", "integer"])
def test_entity_with_a_constant_target_is_a_group(ids, without_services):
    frame = make_visits(ids)
    dataset = make_dataset(frame)
    assert_groups_are_disjoint(dataset.folds, frame["who"])
    assert "who" not in dataset.schema.get_roles()
    result = run_quick_search(frame)
    assert autonode.resume(result.run, data=frame).summary["score_interval"] == result.summary["score_interval"]


def test_entity_without_an_id_is_grouped_by_its_measurements():
    frame = make_visits(0).assign(y=np.random.default_rng(2).normal(size=100).repeat(6))
    dataset = make_dataset(frame.drop(columns="who"))
    assert_groups_are_disjoint(dataset.folds, frame["size"])
    assert "size" in dataset.schema.get_roles()


def test_continuous_predictor_is_not_a_group():
    ages = np.random.default_rng(0).integers(18, 80, 600)
    assert make_dataset(FRAME.assign(age=ages, y=ages > 50)).folds.scheme == "stratified"


def test_alias_of_the_target_is_not_a_group():
    dataset = make_dataset(
        FRAME.assign(name=[f"n{index % 30}" for index in range(600)], y=[f"c{index % 30}" for index in range(600)])
    )
    assert dataset.folds.scheme == "stratified"


def test_oversampled_duplicates_share_a_fold():
    frame = FRAME.assign(y=FRAME["noise"] > 1.6, origin=FRAME.index)
    frame = pd.concat([frame, *[frame[frame["y"]]] * 2], ignore_index=True)
    assert_groups_are_disjoint(make_dataset(frame, drop=["origin"]).folds, frame["origin"])


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the public tables are absent")
@pytest.mark.parametrize(
    ("name", "target"), [("amazon_employee_access", "ACTION"), ("wine_quality", "quality"), ("letter", "letter")]
)
def test_natural_duplicates_are_split_at_random(name, target):
    assert make_dataset(SHARED_DATA / f"{name}.parquet", target=target).folds.scheme == "stratified"


@pytest.mark.parametrize(
    "leak",
    [
        pd.Series(DAYS[np.arange(600) * 37 % 300]).where(FRAME["y"] == "yes"),
        FRAME["noise"].where(FRAME["y"] == "no"),
        [f"ticket {index} was closed as {label}" for index, label in enumerate(FRAME["y"])],
    ],
    ids=["date", "missingness", "text"],
)
def test_leakage_is_reported_for_any_column_type(leak):
    [warning] = find_warnings(make_dataset(FRAME.assign(leak=leak)))
    assert "'leak' predicts the target" in warning


def test_fractional_index_column_is_not_an_id():
    assert find_warnings(make_dataset(FRAME.assign(price_index=FRAME["noise"].round(1)))) == []


def test_test_rows_that_overlap_training_are_not_scored(without_services):
    FRAME[300:].to_parquet("test.parquet")
    with pytest.warns(autonode.AutonodeWarning, match="100 of the 300 (--test|test=?) rows are also training rows"):
        result = run_quick_search(FRAME[:400], test="test.parquet", out="run")
    assert result.summary["test"]["score"] == result.model.evaluate(FRAME[400:])["score"]
    with pytest.warns(autonode.AutonodeWarning, match="no test score"):
        assert run_quick_search(FRAME, config="run/config.yaml").summary["test"] is None
