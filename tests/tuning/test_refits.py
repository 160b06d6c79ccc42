"""Refits of the ensemble's members on all rows."""

import math
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from searches import InProcessSearch
from tables import make_frame

import autonode
from autonode.data.folds import REFIT_KEYS
from autonode.tuning.trial import JobResult


@pytest.mark.parametrize("family", ["lightgbm", "xgboost", "catboost", "node", "extra_trees"])
def test_refits_join_the_bag_and_do_not_change_the_score(family):
    search = InProcessSearch(make_frame("regression"), families=family, trials=1).run(5)
    before, [trial] = search.select_models().ensemble, search.storage.load_trials()
    after = search.run().select_models().ensemble
    steps = math.ceil(1.25 * statistics.mean(fit.best_step for fit in trial.fits.values()))
    assert [(job.key, job.fixed_steps) for job in search.jobs[5:]] == [(key, steps) for key in REFIT_KEYS]
    assert after.loss == before.loss
    after.model.save("model")
    [(_, bag)] = (loaded := autonode.load("model")).members
    assert bag.normalized_weights == pytest.approx([0.08] * 5 + [0.2] * 3)
    np.testing.assert_array_equal(loaded.predict(search.frame), after.model.predict(search.frame))


def test_refit_is_trained_on_all_rows():
    frame = make_frame("regression")[["size", "noise", "y"]]
    search = InProcessSearch(frame, families="extra_trees", trials=1).run()
    [(_, bag)] = search.select_models().family_bests[0].model.members
    rows = search.dataset.rows
    errors = [
        np.abs(replace(bag, fits=[fit], weights=None).predict(rows.table)[:, 0] - rows.labels.target).max()
        for fit in bag.fits
    ]
    assert max(errors[5:]) < 1e-5 < min(errors[:5])


@pytest.mark.parametrize(
    "corrupt_result",
    [
        lambda result: JobResult(error="broken"),
        lambda result: replace(result, fit=replace(result.fit, likelihood_loss=9.0)),
        lambda result: replace(result, fit=replace(result.fit, best_step=1, stop_reason="time")),
    ],
    ids=["failed", "diverged", "truncated"],
)
def test_bad_refit_is_rejected_and_the_trial_stays_complete(corrupt_result):
    search = InProcessSearch(make_frame(), trials=1)
    search.run(transform_outcome=lambda job, result: corrupt_result(result) if job.key.is_refit else result)
    assert (len(search.jobs), search.get_statuses()) == (6, [("lightgbm", "complete")])
    assert search.select_models().ensemble.model.members[0][1].normalized_weights == pytest.approx([0.2] * 5)


def test_max_latency_disables_refits():
    assert len(InProcessSearch(make_frame(), trials=1, max_latency=100).run().jobs) == 5


def test_new_trials_do_not_use_time_reserved_for_refits():
    search = InProcessSearch(make_frame(), time=300).run_with_fit_seconds(10)
    assert search.planner.stop_reason == "the time ran out"
    _, top_trial = max(search.select_models().ensemble.members, key=lambda member: member[0])
    assert len(search.get_statuses()) > 1
    assert len(top_trial.refits) >= 2


def test_far_better_trial_may_use_time_reserved_for_refits():
    Path("space.yaml").write_text("lightgbm: {max_rounds: [8, 60]}")
    search = (
        InProcessSearch(make_frame(), space="space.yaml", time=141)
        .run_with_fit_seconds(10, max_job_count=6)
        .run_with_fit_seconds(13)
    )
    assert search.get_statuses() == [("lightgbm", "complete")] * 2
