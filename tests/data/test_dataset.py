import numpy as np
import pandas as pd
import pytest
from tables import make_dataset, make_frame

from autonode.data.checks import find_warnings
from autonode.data.column_assignment import choose_target
from autonode.data.dataset import prepare_dataset
from autonode.data.options import DataOptions
from autonode.data.sources import open_source
from autonode.errors import InputError
from autonode.features.category_statistics import CategoryStatistics
from autonode.support.messages import use_command_line_syntax

FRAME = make_frame(rows=300)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [(["a", "LABEL", "b"], "LABEL"), (["a", "b"], "b"), (["x", "y", "class", "price"], "price"), (["Y", "a"], "Y")],
)
def test_target_is_chosen_by_name_or_else_the_last_column(columns, expected):
    assert choose_target(columns)[0] == expected


@pytest.mark.parametrize(
    ("target", "task", "kind"),
    [
        ([True, False], None, "binary"),
        ([0.5, 2.5], None, "binary"),
        ([1, 2, 3], None, "multiclass"),
        ([1.0, 2.0, 3.0], None, "multiclass"),
        ([1, 2, 3], "regression", "regression"),
        ([0.5, 1, 2], None, "regression"),
        (range(30), None, "regression"),
        (range(30), "multiclass", "multiclass"),
        ([f"{index}.5" for index in range(30)], None, "regression"),
    ],
)
def test_task_is_inferred_unless_given(target, task, kind):
    assert make_dataset(FRAME.assign(y=np.resize(list(target), 300)), task=task).task.kind == kind


def test_rows_without_a_finite_target_are_dropped_and_counted():
    dataset = make_dataset(FRAME.assign(y=[None, np.inf, np.nan, *np.linspace(0, 1, 297)]))
    assert (len(dataset.rows), dataset.dropped_row_count) == (297, 3)


def test_chunked_reading_and_a_saved_spec_give_the_same_dataset(monkeypatch):
    frame = FRAME.assign(y=FRAME["y"].where(FRAME["size"] < 2), same=1)
    expected = make_dataset(frame)
    monkeypatch.setattr("autonode.data.dataset._MAX_UNCHUNKED_CELL_COUNT", 10)
    for spec in (None, expected):
        actual = prepare_dataset(open_source(frame), DataOptions(), 60, 0, spec)
        assert (actual.schema, actual.compute_fingerprint()) == (expected.schema, expected.compute_fingerprint())


def test_folds_are_stratified_and_keep_rare_classes():
    dataset = make_dataset(FRAME.assign(y=np.repeat(list("abcde"), [200, 87, 10, 2, 1])))
    counts = np.array(
        [
            np.bincount(dataset.rows.labels.target[dataset.folds.get_validation_indices(fold)], minlength=5)
            for fold in range(5)
        ]
    )
    assert counts.sum(0).tolist() == [200, 87, 10, 2, 1]
    assert np.ptp(counts, axis=0).max() <= 1


def test_large_table_on_a_short_budget_has_two_folds_that_cover_every_row():
    frame = make_frame(rows=60_000)
    folds = make_dataset(frame, seconds=20).folds
    assert (folds.fold_count, len(folds.get_validation_indices(0))) == (2, 6000)
    assert len(np.union1d(folds.get_train_indices(0), folds.get_train_indices(1))) == 60_000
    assert make_dataset(frame, seconds=600).folds.fold_count == 5


def test_groups_are_disjoint_across_the_split_and_not_a_feature():
    dataset = make_dataset(FRAME, group="shop")
    for fold in range(dataset.folds.fold_count):
        assert not set(FRAME["shop"][dataset.folds.get_train_indices(fold)]) & set(
            FRAME["shop"][dataset.folds.get_validation_indices(fold)]
        )
    assert "shop" not in dataset.schema.get_roles()


def test_time_split_validates_on_later_rows_and_refits_on_all():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(40, size=300), "D")
    folds = make_dataset(FRAME.assign(day=days.astype(str)), time_column="day").folds
    assert all(
        days[folds.get_train_indices(fold)].max() < days[folds.get_validation_indices(fold)].min()
        for fold in range(folds.fold_count)
    )
    assert [len(folds.get_train_indices(fold)) for fold in folds.get_final_fits()] == [300]


def test_category_statistics_exclude_the_rows_own_target_and_group():
    generator = np.random.default_rng(0)
    customer = np.repeat(np.arange(500), 4)
    frame = pd.DataFrame(
        {"g": customer, "name": [f"c{each}" for each in customer], "y": generator.normal(size=500)[customer]}
    )
    for group, expected in (("g", 0), (None, 1)):
        dataset = make_dataset(frame, group=group, drop=[] if group else ["g"], split="random")
        means = CategoryStatistics.fit(dataset.rows, dataset.task, 0)[1][:, 1]
        assert (means @ dataset.rows.labels.target / 2000 > 0.1) == expected


@pytest.mark.parametrize(
    ("frame", "options", "cause"),
    [
        (FRAME, {"target": "sizes"}, "no column 'sizes'.*'size'"),
        (FRAME, {"drop": ["nope"]}, "no column 'nope'"),
        (FRAME, {"target": "y", "weight": "y"}, "cannot also"),
        (FRAME, {"weight": "size"}, "not negative"),
        (FRAME, {"time_column": "gappy"}, "missing in"),
        (FRAME, {"group": "shop", "time_column": "size"}, "only groups that are new"),
        (FRAME, {"target": "colour", "task": "binary"}, "needs two classes"),
        (FRAME, {"task": "regression"}, "should hold numbers"),
        (FRAME[:0], {}, "no rows"),
        (FRAME[:5], {}, "has 5 rows"),
        (FRAME[["y"]], {}, "no usable column"),
        (FRAME.assign(y="same"), {}, "only one class"),
        (FRAME.assign(y=None), {}, "No row"),
        (FRAME.assign(y=[f"k{index}" for index in range(300)]), {}, "as in an id"),
    ],
)
def test_invalid_input_is_rejected(frame, options, cause):
    with pytest.raises(InputError, match=cause):
        make_dataset(frame, **options)


def test_clean_table_has_no_warnings():
    assert find_warnings(make_dataset(FRAME)) == []


@pytest.mark.parametrize(
    ("frame", "warning"),
    [
        (FRAME.assign(outcome=FRAME["y"].str.upper()), "'outcome' predicts the target almost alone"),
        (FRAME.assign(y=FRAME["size"] ** 3), "'size' predicts the target almost alone"),
        (FRAME.assign(noise=["tbd", *FRAME["noise"][1:].astype(str)]), "such as 'tbd', count as missing"),
        (pd.concat([FRAME, FRAME[:60]]), "17% of the rows repeat"),
        (FRAME.rename(columns={"shop": "shop_id"}), "'shop_id' looks like an id that repeats"),
    ],
)
def test_leakage_and_placeholders_are_reported(frame, warning):
    [message] = find_warnings(make_dataset(frame))
    assert warning in message


def test_grouped_time_split_validates_only_later_rows_of_new_groups():
    days = np.arange(len(FRAME))
    customers = (days + np.random.default_rng(0).integers(100, size=len(FRAME))) // 8
    folds = make_dataset(FRAME.assign(day=days, who=customers), target="y", time_column="day", group="who").folds
    for fold in range(folds.fold_count):
        train, valid = folds.get_train_indices(fold), folds.get_validation_indices(fold)
        assert days[train].max() < days[valid].min()
        assert not set(customers[train]) & set(customers[valid])
    assert len(folds.get_train_indices(folds.fold_count)) == len(FRAME)


def test_each_repeat_reassigns_groups_to_folds():
    folds = make_dataset(FRAME, group="shop").folds
    repeats = [
        [set(FRAME["shop"][folds.get_validation_indices(5 * index + fold)]) for fold in range(5)] for index in range(3)
    ]
    assert [sum(map(len, shops)) for shops in repeats] == [FRAME["shop"].nunique()] * 3
    assert repeats[0] != repeats[1] != repeats[2]


def test_errors_name_options_in_the_callers_syntax():
    with pytest.raises(InputError, match="time_column='gappy' is missing"):
        make_dataset(FRAME, time_column="gappy")
    with use_command_line_syntax(), pytest.raises(InputError, match="--time-column gappy is missing"):
        make_dataset(FRAME, time_column="gappy")


def test_schema_is_independent_of_the_callers_syntax():
    options = {"group": "shop", "drop": ["noise"]}
    with use_command_line_syntax():
        expected = make_dataset(FRAME, **options).schema
    assert make_dataset(FRAME, **options).schema == expected
