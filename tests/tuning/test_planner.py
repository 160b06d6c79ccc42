"""The planner's decisions, with the jobs run in this process."""

import logging
import math
import pickle
import re
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from commands import write_quick_space
from searches import InProcessSearch
from tables import make_frame

import autonode
from autonode.data.folds import SCREENING_KEY
from autonode.errors import InputError, SearchError
from autonode.execution.resources import Slot
from autonode.tuning.policies import exploration, pending, promotion, refit, retention, stopping
from autonode.tuning.policies.config import PolicyConfig, SubsamplingConfig
from autonode.tuning.policies.device_queues import DeviceQueue
from autonode.tuning.policies.planner import Planner
from autonode.tuning.policies.time_budget import TimeAllocator, compute_fair_share
from autonode.tuning.space import load_space
from autonode.tuning.trial import JobResult


def test_initial_configs_run_first_and_unchanged():
    search = InProcessSearch(make_frame(), space="default", trials=9).run()
    tried, space = [trial.params for trial in search.storage.load_trials()], search.space["lightgbm"]
    assert tried[0] == space.defaults | space.portfolio_configs[0]
    assert all(params in tried[:7] for params in space.get_initial_configs(600))
    assert all(value in space.parameters[name] for name, value in tried[8].items())


def test_configs_with_generated_features_come_sooner_where_the_ensemble_uses_them():
    def get_second_trial(first_key_count):
        portfolio = [{"generated_keys": first_key_count}, {"num_leaves": 4}, {"num_leaves": 4, "generated_keys": 4}]
        space = {"max_rounds": 5, "num_leaves": [8, 4], "generated_keys": [0, 4], "portfolio": portfolio}
        Path("space.yaml").write_text(yaml.safe_dump({"lightgbm": space}))
        search = InProcessSearch(make_frame(), "space.yaml", f"run{first_key_count}", trials=2).run()
        return search.storage.load_trials()[1]

    assert [get_second_trial(count).params["generated_keys"] for count in (0, 4)] == [0, 4]


def test_baselines_that_never_converge_leave_time_for_sampled_trials():
    search = InProcessSearch(make_frame(), families="lightgbm,xgboost,catboost,node", time=300)

    def use_the_time_limit(job, result):
        search.advance_clock(job.time_limit)
        fit = replace(result.fit, seconds=job.time_limit, stop_reason="time", late_improvement=0.005)
        return replace(result, fit=fit)

    search.run(transform_outcome=use_the_time_limit)
    assert sum(job.time_limit for job in search.jobs if job.trial_number < 4 and not job.key.is_refit) < 0.65 * 300
    assert len(search.get_statuses()) >= 8


def test_stagnant_search_stops_and_deletes_pruned_trials():
    search = InProcessSearch(make_frame(rows=300)).run()
    statuses = [status for _, status in search.get_statuses()]
    assert search.planner.stop_reason == "it had stopped improving"
    assert statuses.count("pruned") > 3 * statuses.count("complete") > 0
    trial_directories = [path for path in Path("run/trials").iterdir() if path.is_dir()]
    assert len(trial_directories) <= statuses.count("complete") + 4
    members = search.select_models().ensemble.model.members
    assert max(len(bag.fits) for _, bag in members) == 15 + 3  # spare time goes to 3 repeats and 3 refits


def test_exhausted_space_stops_the_search():
    Path("space.yaml").write_text("lightgbm: {num_leaves: [4, 8], max_rounds: 10}")
    search = InProcessSearch(make_frame(), space="space.yaml").run()
    assert (len(search.get_statuses()), search.planner.stop_reason) == (2, "there was nothing left to try")


def test_family_that_always_fails_is_closed_and_the_others_continue():
    search = InProcessSearch(make_frame(), families="lightgbm,xgboost", trials=8)
    search.run(transform_outcome=lambda job, result: JobResult(error="broken") if job.family == "xgboost" else result)
    assert search.get_statuses().count(("xgboost", "failed")) == 3
    assert [entry.name for entry in search.select_models().family_bests] == ["lightgbm"]


def test_slow_baseline_is_retried_with_a_higher_learning_rate():
    def mark_slow(job, result):
        return (
            replace(result, fit=replace(result.fit, stop_reason="slow", steps_per_second=0.001))
            if job.limits.min_steps
            else result
        )

    first, second = InProcessSearch(make_frame()).run(2, mark_slow).jobs
    assert second.params == first.params | {"learning_rate": 0.3}


def test_new_planner_resumes_from_storage():
    first = InProcessSearch(make_frame(), trials=5).run(7)
    second = InProcessSearch(make_frame(), trials=5).run()
    fits = [(job.trial_number, job.key) for job in first.jobs + second.jobs]
    assert len(fits) == len(set(fits))
    assert len(second.get_statuses()) == 5


def test_only_the_first_job_may_overrun_the_budget():
    search = InProcessSearch(make_frame(), time=100).run(4)
    assert all(job.deadline < time.monotonic() + 99 and job.time_limit < 100 for job in search.jobs[1:])
    expired = InProcessSearch(make_frame(), directory="other", time=0.001)
    with pytest.raises(SearchError, match="No trial finished in the time"):
        expired.select_models()
    assert expired.run().select_models().ensemble.loss < 0.4
    assert len(expired.jobs) == 1


def test_intervals_cover_new_targets_and_widen_with_the_noise():
    def make_noisy_frame(seed):
        size, error = np.random.default_rng(seed).normal(size=(2, 4000))
        return pd.DataFrame({"size": size, "y": 100 + 10 * size + error * np.where(size > 0, 5, 1)})

    InProcessSearch(make_noisy_frame(0), trials=1).run().select_models().ensemble.model.save("model")
    model, new = autonode.load("model"), make_noisy_frame(1)
    for level in (0.5, 0.9):
        bounds = model.predict_interval(new, level)
        is_covered, width = new["y"].between(bounds["lower"], bounds["upper"]), bounds["upper"] - bounds["lower"]
        assert is_covered.groupby(new["size"] > 0).mean().tolist() == pytest.approx([level] * 2, abs=0.05)
        assert width[new["size"] > 0].mean() > 3 * width[new["size"] < 0].mean()
    with pytest.raises(InputError, match=r"level 0\.9999 exceeds 0\.999"):
        model.predict_interval(new, 0.9999)


def test_best_screened_trial_is_selected_if_none_is_complete():
    selection = InProcessSearch(make_frame()).run(2).select_models()
    assert selection.is_partial
    assert np.mean(selection.ensemble.model.predict(make_frame(seed=1)) == make_frame(seed=1)["y"]) > 0.85


@pytest.mark.parametrize(
    ("max_rounds", "options", "is_selected"),
    [(2, {}, True), (2, {"max_latency": 100}, False), (90, {}, False)],
)
def test_screened_trial_is_selected_over_a_complete_one_only_if_far_better(max_rounds, options, is_selected):
    Path("space.yaml").write_text(f"lightgbm: {{learning_rate: 0.05, max_rounds: [{max_rounds}, 100]}}")
    search = InProcessSearch(make_frame("regression"), space="space.yaml", trials=2, **options)
    while len(search.get_statuses()) < 2:
        search.run(len(search.jobs) + 1)
    first, second = search.storage.load_trials()
    assert [status for _, status in search.get_statuses()] == ["complete", "pruned"]
    assert second.screening.loss < first.screening.loss
    selection = search.select_models()
    assert (selection.is_partial, selection.ensemble.members[0][1].number) == (is_selected, is_selected)


def test_fold_gets_its_min_useful_time_or_is_not_started():
    def add_setup_time(job, result):
        search.advance_clock(10)
        return replace(result, fit=replace(result.fit, seconds=10, steps_per_second=60))

    search = InProcessSearch(make_frame(), families="lightgbm,xgboost", time=80)
    search.run(transform_outcome=add_setup_time)
    later = [job for job in search.jobs if job.key != SCREENING_KEY]
    assert len(later) == 5
    assert min(job.time_limit for job in later) > 9
    assert sorted(status for _, status in search.get_statuses()) == ["complete", "pruned"]


def test_time_split_selects_one_model_trained_on_the_latest_rows():
    frame = make_frame("regression", 1000).assign(day=np.arange(1000) // 2)
    frame.loc[900:, "y"] += 1000
    model = InProcessSearch(frame, time_column="day", trials=1).run().select_models().family_bests[0].model
    assert [len(bag.fits) for _, bag in model.members] == [1]
    assert model.predict(frame[950:]).mean() > model.predict(frame[:900]).mean() + 50


@pytest.mark.parametrize("metric", ["roc_auc", "log_loss"])
def test_score_interval_on_noise_covers_the_chance_level(metric):
    covered_count = 0
    for seed in range(12):
        frame = make_frame(rows=400, seed=seed)
        frame["y"] = np.random.default_rng(seed + 100).permutation(frame["y"])
        selection = InProcessSearch(frame, directory=f"run{seed}", metric=metric, trials=6).run().select_models()
        chance = -0.5 if metric == "roc_auc" else selection.constant.loss
        covered_count += abs(selection.ensemble.loss - chance) <= min(selection.ensemble.margins)
    assert covered_count >= 9


@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy"])
def test_rare_class_gets_a_threshold_tuned_for_the_metric(metric):
    def make_imbalanced_frame(seed):
        frame = make_frame("regression", 3000, seed)[["size", "noise", "y"]]
        return frame.assign(y=frame["y"] > 1110)

    model = InProcessSearch(make_imbalanced_frame(0), metric=metric, trials=1).run().select_models().ensemble.model
    unweighted = replace(model, calibration=replace(model.calibration, class_weights=None))
    assert (
        model.evaluate(make_imbalanced_frame(1))["score"]
        > unweighted.evaluate(make_imbalanced_frame(1))["score"] + 0.03
    )


@pytest.mark.parametrize(
    ("capacity", "demands", "slot_count", "expected"),
    [
        (40, [math.inf] * 4, 2, 10),
        (40, [1, 3, math.inf, math.inf], 2, 18),
        (40, [math.inf] * 3, 2, 10),
        (40, [1, 1], 1, 39),
    ],
)
def test_fair_share_redistributes_unused_time(capacity, demands, slot_count, expected):
    assert compute_fair_share(capacity, demands, slot_count) == pytest.approx(expected)


def test_large_table_starts_on_a_sample_that_grows():
    search = InProcessSearch(make_frame(rows=2000), trials=3)
    config = PolicyConfig(subsampling=SubsamplingConfig(cells_per_thread_second=0, min_row_count=200))
    search.planner = Planner(search.context, search.space, config)
    search.planner.set_slots([Slot(1)])
    search.run()
    assert [trial.sample_fraction for trial in search.storage.load_trials()] == pytest.approx([0.1, 0.4, 1])
    assert max(search.select_models().ensemble.members, key=lambda member: member[0])[1].sample_fraction == 1


def test_max_latency_excludes_slow_members_from_the_ensemble(monkeypatch):
    latencies = {"lightgbm": 1e-3, "xgboost": 50e-3}
    monkeypatch.setattr(
        autonode.Model, "measure_latency", lambda model, _: sum(latencies[bag.family] for _, bag in model.members)
    )
    for limit, families in [(100, {"lightgbm", "xgboost"}), (5, {"lightgbm"}), (0.1, {"lightgbm"})]:
        search = InProcessSearch(
            make_frame("regression"), families="lightgbm,xgboost", trials=2, max_latency=limit
        ).run()
        assert {bag.family for _, bag in search.select_models().ensemble.model.members} == families


def test_warm_start_begins_with_the_best_config_of_the_earlier_run(without_ray):
    options = {"families": "lightgbm", "space": write_quick_space()}
    earlier = autonode.search(make_frame(), trials=8, out="earlier", **options).trials
    best = earlier[earlier["status"] == "complete"].nsmallest(1, "screening_score")["params"].item()
    later = autonode.search(make_frame("regression", seed=1), trials=1, warm_start="earlier", **options)
    assert later.trials["params"].tolist() == [best]
    assert load_space(later.run / "space.yaml")["lightgbm"].get_initial_configs(600)[0] == best


def test_promotion_is_deferred_until_another_trial_is_screened():
    starts = "[{max_rounds: 5}, {max_rounds: 60}]"
    Path("space.yaml").write_text(f"lightgbm: {{max_rounds: [2, 5, 60], starts: {starts}}}")
    search = InProcessSearch(make_frame(), space="space.yaml").run_with_fit_seconds(10)
    assert [status for _, status in search.get_statuses()] == ["complete", "pruned", "complete"]


def test_policy_queries_do_not_change_the_state():
    search = InProcessSearch(make_frame(), trials=8)
    state, queue = search.planner._state, DeviceQueue(["lightgbm"], slot_count=1, thread_count=1)

    def serialize_state():
        values = {name: value for name, value in vars(state).items() if isinstance(value, int | float | set | dict)}
        del values["samplers"]
        return pickle.dumps(
            [values, state.registry.trials, state.registry.required_refit_trials, state.ensemble.weights]
        )

    for job_count in range(1, 15):
        search.run(job_count)
        expected = serialize_state()
        allocator = TimeAllocator(state, queue, refit.compute_reserved_seconds(state, queue))
        for select in (
            exploration.select_family,
            pending.select_pending_fit,
            promotion.select_promotion,
            promotion.select_trial_to_repeat,
        ):
            select(state, allocator)
        refit.select_additional_refit(state, queue)
        stopping.find_stop_reason(state, queue)
        retention.select_demotions(state)
        retention.select_surplus_promotable_trials(state)
        assert serialize_state() == expected


def test_decisions_are_logged_with_their_reasons(caplog):
    caplog.set_level(logging.INFO, "autonode.tuning")
    Path("space.yaml").write_text("lightgbm: {max_rounds: [2, 60]}")
    search = InProcessSearch(make_frame(), space="space.yaml", trials=2).run()
    assert search.planner.ask() is None
    for pattern in [
        r"Trial 0 \(lightgbm\) started .* baseline",
        r"Trial 1 \(lightgbm\) started .* highest priority",
        r"Trial 1 \(lightgbm\) screened: loss 0\.\d+",
        r"Trial 1 \(lightgbm\) promoted: best of its family, gain \d+",
        r"Trial 1 \(lightgbm\) starts refit 1: ensemble weight",
        r"No more CPU jobs, because .*: 2 trials",
    ]:
        assert len(re.findall(pattern, caplog.text)) == 1, pattern


@pytest.mark.parametrize(
    ("options", "numbers", "last_name"),
    [({}, list(range(15)), "fold 5 of repeat 3"), ({"time_column": "noise"}, [0, 1, 2, 3], "final fit")],
)
def test_fit_keys_serialize_to_the_saved_numbers(options, numbers, last_name):
    folds = InProcessSearch(make_frame(), **options).dataset.folds
    keys = folds.get_fit_keys(folds.max_repeat_count)
    assert [key.number for key in keys] == numbers
    assert [folds.deserialize_fit_key(number) for number in numbers] == list(keys)
    assert str(keys[-1]) == last_name
    assert [str(folds.deserialize_fit_key(number)) for number in (100, 102)] == ["refit 1", "refit 3"]
