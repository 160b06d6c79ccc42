"""The text stage: what it learns, what it must not see, and how its input travels with a table."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from tables import fit_fold, fit_model, make_dataset

from autonode import NodeClassifier, NodeRegressor
from autonode.data.row_dependence import hash_rows
from autonode.data.schema import Schema
from autonode.data.table import Labels, Table
from autonode.data.task import Task
from autonode.data.texts import Texts
from autonode.families.base import serialize_arrays
from autonode.families.stages import TEXT_FILE, load_text_model
from autonode.features import text_model, text_training
from autonode.features.ngrams import extract_ngrams
from autonode.features.text_training import fit_text_model
from autonode.report.importance import compute_permutation_importance
from autonode.stats.metrics import METRICS

LATIN = "abcdefghijklmnopqrstuvwxyz"
HAN, THAI = ("".join(map(chr, range(start, start + count))) for start, count in ((0x4E00, 60), (0xE01, 40)))
BINARY, REGRESSION = Task("y", "binary", [0, 1], "int64"), Task("y", "regression", [], "double")


def make_text_frame(row_count=1500, class_count=2, alphabet=LATIN, separator=" ", keyword_count=120):
    """Each `text` has eight of 70 frequent words, and one rare keyword that decides `y`. `noise` has no keyword."""
    generator = np.random.default_rng(0)
    words = np.array(["".join(generator.choice(list(alphabet), 5)) for _ in range(70 + keyword_count)])
    keywords = generator.integers(keyword_count, size=row_count)
    text, noise = words[generator.integers(70, size=(2, row_count, 9))]
    text[np.arange(row_count), generator.integers(9, size=row_count)] = words[70 + keywords]
    columns = {"noise": map(separator.join, noise), "text": map(separator.join, text)}
    return pd.DataFrame({name: list(values) for name, values in columns.items()} | {"y": keywords % class_count})


def to_texts(values):
    return Texts((pa.array(values, pa.large_string()),))


def make_labels(target, **fields):
    return replace(Labels(np.asarray(target), None, np.arange(len(target))), **fields)


FRAME = make_text_frame()
TEXTS, TARGET = to_texts(FRAME["text"].tolist()), FRAME["y"].to_numpy()


@pytest.fixture(scope="module")
def model():
    return fit_model(FRAME)


@pytest.mark.parametrize(("alphabet", "separator"), [(LATIN, " "), (HAN, ""), (THAI, "")], ids=["latin", "han", "thai"])
def test_rare_keywords_decide_the_class(alphabet, separator):
    dataset = make_dataset(make_text_frame(alphabet=alphabet, separator=separator).drop(columns="noise"))
    assert fit_fold(dataset, "lightgbm").fit.likelihood_loss < 0.25  # a constant has 0.69


def test_generated_features_follow_the_text_stage():
    dataset = make_dataset(FRAME)
    result = fit_fold(dataset, "lightgbm", generated_expressions=3, generated_keys=2)
    loaded = fit_model(FRAME, params={"generated_expressions": 3, "generated_keys": 2})
    valid = dataset.rows.table.take(dataset.folds.get_validation_indices(dataset.folds.get_fit_key(0)))
    np.testing.assert_allclose(loaded.predict_table(valid), result.predictions, atol=1e-5)


def test_the_node_estimator_learns_rare_keywords():
    estimator = NodeClassifier(total_trees=32, depth=3, params={"max_steps": 200}, refit=False)
    estimator.fit(FRAME[["text"]][:1200], TARGET[:1200])
    assert estimator.score(FRAME[["text"]][1200:], TARGET[1200:]) > 0.85


def test_the_spread_model_has_no_text_stage():
    estimator = NodeRegressor(total_trees=32, depth=3, params={"max_steps": 200})
    fitted = estimator.fit(FRAME[["text"]][:1200], TARGET[:1200] + np.linspace(0, 0.1, 1200)).model_
    assert estimator.score(FRAME[["text"]][1200:], TARGET[1200:]) > 0.7
    assert not any(TEXT_FILE in files for files in fitted.intervals.spread.fits)
    [predictions] = fitted.predict_batches(FRAME[1200:], interval=0.8)
    assert len(predictions) == 300


def test_a_table_without_texts_has_missing_text(model):
    table = model.schema.encode(pa.table({"noise": [None], "text": [None]}))
    np.testing.assert_array_equal(model.predict_table(replace(table, texts=None)), model.predict_table(table))


@pytest.mark.parametrize("class_count", [4, 105])
def test_many_classes_get_log_probabilities(class_count):
    frame = make_text_frame(class_count=class_count, keyword_count=105)
    task = Task("y", "multiclass", list(range(class_count)), "int64")
    _, outputs = fit_text_model(to_texts(frame["text"].tolist()), make_labels(frame["y"]), task)
    assert outputs.shape == (len(frame), min(class_count, 100))
    np.testing.assert_allclose(np.exp(outputs).sum(1), 1, rtol=1e-4)
    ranks = np.argsort(np.argsort(-np.bincount(frame["y"]), kind="stable")).clip(max=99)
    assert np.mean(outputs.argmax(1) == ranks[frame["y"]]) > 0.9


def test_a_regression_and_soft_labels_are_learned():
    _, outputs = fit_text_model(TEXTS, make_labels(2.0 * TARGET - 1), REGRESSION)
    assert np.mean(np.square(outputs[:, 0] - (2 * TARGET - 1))) < 0.15
    positive = 0.1 + 0.3 * TARGET  # the argmax is constant
    labels = make_labels(0 * TARGET, probabilities=np.column_stack([1 - positive, positive]))
    _, outputs = fit_text_model(TEXTS, labels, BINARY)
    assert np.abs(1 / (1 + np.exp(-outputs[:, 0])) - positive).mean() < 0.04


def test_weights_outvote_mislabeled_rows():
    is_mislabeled = np.arange(len(TARGET)) % 3 > 0
    labels = make_labels(TARGET ^ is_mislabeled, weights=np.where(is_mislabeled, 0.01, 1))
    assert np.mean((fit_text_model(TEXTS, labels, BINARY)[1][:, 0] > 0) == TARGET) > 0.8


def test_a_rare_class_converges():
    target = (make_text_frame(class_count=40)["y"] == 0).to_numpy(int)
    _, outputs = fit_text_model(TEXTS, make_labels(target), BINARY)
    assert np.mean(np.logaddexp(0, (1 - 2 * target) * outputs[:, 0])) < 0.02  # a constant has 0.12


def test_noise_does_not_leak_its_labels():
    target = np.random.default_rng(1).integers(2, size=len(TARGET))
    fitted, outputs = fit_text_model(TEXTS, make_labels(target), BINARY)
    assert abs(np.corrcoef(outputs[:, 0], target)[0, 1]) < 0.08
    assert np.corrcoef(fitted.predict(TEXTS)[:, 0], target)[0, 1] > 0.3  # in-sample outputs would


@pytest.mark.parametrize("times", [None, np.arange(1500.0)], ids=["groups", "groups and times"])
def test_a_group_does_not_see_its_own_labels(times):
    groups = make_text_frame(class_count=500, keyword_count=500)
    texts, group_ids = to_texts(groups["text"].tolist()), groups["y"].to_numpy()
    target = np.random.default_rng(1).integers(2, size=500)[group_ids]
    ungrouped, grouped = (
        np.corrcoef(fit_text_model(texts, make_labels(target, times=times, **fields), BINARY)[1][:, 0], target)[0, 1]
        for fields in ({}, {"group_ids": group_ids})
    )
    assert ungrouped > 0.4
    assert abs(grouped) < 0.15


def test_a_row_does_not_see_later_labels():
    """Each keyword's rows are simultaneous, so only a model that ignores time can use it."""
    keywords = make_text_frame(class_count=120)["y"].to_numpy()
    _, outputs = fit_text_model(TEXTS, make_labels(TARGET, times=keywords.astype(float)), BINARY)
    assert np.corrcoef(outputs[:, 0], TARGET)[0, 1] < 0.2
    _, outputs = fit_text_model(TEXTS, make_labels(TARGET, times=np.arange(1500.0)), BINARY)
    assert np.ptp(outputs[:250]) == 0
    assert np.mean((outputs[-250:, 0] > 0) == TARGET[-250:]) > 0.9


def test_rows_outside_the_sample_are_scored(monkeypatch):
    monkeypatch.setattr(text_training, "_MAX_SAMPLE_BYTE_COUNT", TEXTS.nbytes // 2)
    assert np.mean((fit_text_model(TEXTS, make_labels(TARGET), BINARY)[1][:, 0] > 0) == TARGET) > 0.85


@pytest.mark.parametrize("values", [[""] * 8, ["a b"] * 8, list("abcdefgh"), ["a"]])
def test_uninformative_text_gives_finite_outputs(values):
    fitted, outputs = fit_text_model(to_texts(values), make_labels(np.arange(len(values)) % 2), BINARY)
    loaded = load_text_model({TEXT_FILE: serialize_arrays(fitted.to_arrays())})
    assert np.isfinite([*outputs, *loaded.predict(to_texts(["a new text", ""]))]).all()


def test_hashes_are_those_of_saved_models():
    words, characters = extract_ngrams(to_texts(["é 猫!"]))
    assert words.hashes.tolist() == [222509550, 1161936846, 1936229321, 1432599707, 2313461809]
    assert characters.hashes[:3].tolist() == [2448678990, 2679984444, 2502486636]


def test_a_row_scores_the_same_alone_and_in_any_batch(model, monkeypatch):
    frame = FRAME[:40].assign(text=[None, "", "🙂 ÜNSEEN", "word " * 2000, *FRAME["text"][4:40]])
    expected = np.asarray(model.predict_proba(frame))
    np.testing.assert_array_equal(
        [np.asarray(model.predict_proba(frame[row : row + 1]))[0] for row in range(40)], expected
    )
    monkeypatch.setattr(text_model, "_BLOCK_BYTE_COUNT", 300)
    np.testing.assert_array_equal(model.predict_proba(frame), expected)
    assert len(model.predict_proba(frame[:0])) == 0


def test_a_saved_model_predicts_without_training_libraries(model, tmp_path):
    model.save(tmp_path / "model")
    script = (
        "import sys, autonode; model = autonode.load(sys.argv[1]);"
        "print(model.predict({'noise': None, 'text': sys.argv[2]})[0], {'sklearn', 'torch'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, tmp_path / "model", FRAME["text"][0]]
    assert subprocess.check_output(command, text=True).split() == [str(TARGET[0]), "set()"]


def test_fits_with_the_same_file_share_one_text_model(model):
    [files] = model.members[0][1].fits
    assert load_text_model(files) is load_text_model({TEXT_FILE: bytes(bytearray(files[TEXT_FILE]))})
    assert not any(word.encode() in files[TEXT_FILE] for word in FRAME["text"][0].split())


def test_permutation_importance_permutes_the_text_of_one_column(model):
    importance = compute_permutation_importance(model, make_dataset(FRAME).rows, METRICS["log_loss"], 10)["worsening"]
    assert importance["text"] > 0.5 > 5 * abs(importance["noise"])


def test_text_follows_its_rows_and_columns():
    table = make_dataset(FRAME).rows.table
    for rows in (slice(5, 50, 3), np.array([7, 7, -1]), TARGET == 1):
        assert table.take(rows).text_arrays[1].to_pylist() == FRAME["text"].iloc[rows].tolist()
    assert Table.concatenate_columns([table, replace(table, texts=None), table]).text_arrays == 2 * table.text_arrays


def test_rows_that_differ_only_in_a_rare_word_are_distinct():
    first, second = (
        make_dataset(FRAME.assign(text=[f"{word} a b", *FRAME["text"][1:]])) for word in ("xxxxxx", "yyyyyy")
    )
    np.testing.assert_array_equal(first.rows.table.numbers, second.rows.table.numbers)
    assert first.compute_fingerprint() != second.compute_fingerprint()
    assert np.flatnonzero(hash_rows(first.rows.table) != hash_rows(second.rows.table)).tolist() == [0]


def test_a_column_of_an_earlier_format_is_encoded_as_it_was():
    record = {"columns": [{"role": "text", "path": ["text"], "terms": ["end"]}], "set_aside": {}}
    table = Schema.from_json(record).encode(pa.table({"text": ["word " * 1000 + "end"]}))
    assert table.texts is None
    assert table.numbers.tolist() == [[5003, 1]]
