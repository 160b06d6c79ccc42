from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generated_reference import compute_generated_features
from tables import TASK_KINDS, fit_fold, fit_model, make_dataset, make_frame, make_soft_label_frame

import autonode
from autonode.families.registry import FAMILIES
from autonode.features.generator import FeatureGenerator
from autonode.features.target_encoding import InnerFolds

GENERATED = {"generated_expressions": 12, "generated_keys": 12}


def generate_features(frame, expression_count=12, key_count=12, **options):
    dataset = make_dataset(frame, target="y", **options)
    return dataset, *FeatureGenerator(dataset.rows, dataset.task, 1).build_features(expression_count, key_count)


def make_interaction_frame(row_count=4000):
    """Return rows whose target is a random effect of each pair of levels, which neither column shows alone."""
    rng = np.random.default_rng(0)
    first, second, unused = rng.integers(25, size=(3, row_count))
    columns = {"first": first, "second": second, "unused": unused}
    frame = pd.DataFrame({name: [f"level {code}" for code in codes] for name, codes in columns.items()})
    return frame.assign(y=rng.normal(size=(25, 25))[first, second] + rng.normal(0, 0.3, row_count))


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_the_kernel_matches_the_documented_format_on_new_rows(kind):
    dataset, features, _ = generate_features(make_frame(kind), 40, 20)
    table = make_dataset(make_frame(kind, 700, seed=1)).rows.table
    table.numbers[:5], table.numbers[5:9, 0], table.numbers[9, :] = 0, np.nan, 1e30
    actual = features.transform(replace(table, cardinalities=dataset.schema.cardinalities)).numbers
    assert len(features.expressions) and features.key_count
    expected = compute_generated_features(features.to_arrays(), table.numbers, table.codes)
    np.testing.assert_array_equal(actual, np.hstack([table.numbers, expected]))


def test_a_ratio_of_two_among_many_columns_is_found():
    numbers = np.exp(np.random.default_rng(0).normal(size=(3000, 30)))
    frame = pd.DataFrame(numbers).add_prefix("x").assign(y=np.abs(np.log(numbers[:, 7] / numbers[:, 19])) < 0.3)
    [(operator, *operands)] = generate_features(frame, 1, 0)[1].expressions.tolist()
    assert (operator, sorted(operands)) == (3, [7, 19])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_an_interaction_from_a_key(family):
    dataset = make_dataset(make_interaction_frame(), split="random")
    result = fit_fold(dataset, family, generated_keys=1)
    assert result.error is None, result.error
    assert result.fit.loss < 0.55  # of a standardized target, of which 0.29 is noise


def test_a_row_never_sees_the_labels_of_its_own_group():
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(300), 8)
    traits = {name: rng.normal(size=300)[person] for name in ("height", "weight", "y")}
    frame = pd.DataFrame(traits | {"person": person})
    dataset, _, leaky = generate_features(frame.drop(columns="person"), 0, 4, split="random")
    assert np.corrcoef(leaky.numbers[:, 2], dataset.rows.labels.target)[0, 1] > 0.9
    dataset, features, table = generate_features(frame, 0, 4, group="person")
    means = table.numbers[:, 2 :: features.statistics.shape[1]]
    assert features.key_count
    assert np.abs(means.T @ dataset.rows.labels.target / len(frame)).max() < 0.3  # 0.9 with a leak


def test_in_a_time_split_a_row_sees_only_earlier_labels():
    frame = make_interaction_frame(1200).assign(day=np.arange(1200))
    labels = make_dataset(frame, target="y", time_column="day").rows.labels
    levels, values = np.arange(1200) % 5, np.ones((1, 1200))
    folds = InnerFolds.from_groups_and_times(labels)
    totals, before = folds.compute_sums(levels, 5, values)
    values[:, 650:] = 100
    after = folds.compute_sums(levels, 5, values)[1]
    assert totals.tolist() == [[240] * 5]
    np.testing.assert_array_equal(before[:, :651], after[:, :651])
    assert not before[0, :100].any() and (after[0, 800:] > before[0, 800:]).all()


def test_noise_gains_nothing_on_the_validation_rows():
    frame = make_interaction_frame().assign(y=np.random.default_rng(1).normal(size=4000))
    assert fit_fold(make_dataset(frame, split="random"), "lightgbm", **GENERATED).fit.loss > 0.95


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (make_frame(rows=30), {}),
        (make_frame()[["shop", "y"]], {}),
        (make_frame()[["gappy", "y"]], {}),
        (make_frame("regression"), {"metric": "nll"}),
        (make_frame().assign(w=np.arange(600) % 3 * 1e6), {"target": "y", "weight": "w"}),
        (make_soft_label_frame(600), {"soft_labels": ("a", "b", "c")}),
    ],
)
def test_a_saved_model_scores_a_row_alone_as_in_a_batch(frame, options):
    fit_model(frame, "lightgbm", GENERATED, **options).save("model")
    model = autonode.load("model")
    table = make_dataset(frame, **options).rows.table
    alone = [model.predict_table(table.take([row]))[0] for row in range(8)]
    np.testing.assert_allclose(alone, model.predict_table(table)[:8], atol=1e-6)


def test_members_with_the_same_generated_features_save_them_once():
    frame = make_interaction_frame(800)
    models = [fit_model(frame, family, GENERATED, split="random") for family in ("lightgbm", "linear")]
    model = replace(models[0], members=[(0.5, each.members[0][1]) for each in models])
    model.save("model")
    assert len(list(Path("model").rglob("generated.safetensors"))) == 1
    np.testing.assert_array_equal(autonode.load("model").predict(frame), model.predict(frame))
