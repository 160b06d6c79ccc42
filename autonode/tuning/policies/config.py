"""Every heuristic constant of the search policy, with its reason."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TimeBudgetConfig:
    min_job_seconds: float = 0.2  # a shorter job is not worth dispatching
    usable_fraction: float = 0.95  # of a slot's time; the rest is spent on transferring jobs and models
    fold_cost_factor: float = 1.15  # another fold may take this much longer than the screening fit
    # A fit that timed out is worth its ensemble weight times its late improvement. Above the first value it gets more
    # time if there is any, and above the second also the time that is kept for new trials.
    min_extension_gain: float = 0.002
    min_urgent_extension_gain: float = 0.015
    exploration_fraction: float = 0.45  # of the slots' time, which the baseline trials must leave to the others
    # A fit with a cost estimate is limited to factor * estimate + slack, so that an underestimate does not truncate it.
    time_limit_factor: float = 2.0
    time_limit_slack_seconds: float = 1.0
    unscreened_cost_factor: float = 5.0  # times the slowest promoted trial: where those were fast, a new one is too
    min_reserved_limit_seconds: float = 2.0  # that reserve shortens no fit below this, which would only spoil it
    # No trial may take the whole budget, so a job is limited to a multiple of an even split, and to a fraction of it.
    max_even_split_factor: float = 3.0
    max_even_split_family_count: int = 5  # the auxiliary families together count as one
    max_job_budget_fraction: float = 0.5
    max_screening_job_fraction: float = 0.5  # of that limit, for a trial that may never be promoted
    # Also to a fraction of all slots' time, so that a longer budget buys more trials, unless promoted ones were slower.
    max_screening_capacity_fraction: float = 0.02
    max_screening_cost_factor: float = 1.3
    near_best_tolerance: float = 0.1  # of the best loss, and of the decrease to it; defines a fit's min useful time
    # However short the budget, a search must return a model, so jobs may overrun it until one has succeeded.
    overtime_seconds: float = 60.0
    min_overtime_job_seconds: float = 1.0
    gpu_thread_equivalent: int = 16  # the throughput of a GPU, in CPU threads


@dataclass(frozen=True)
class BaselineConfig:
    auxiliary_time_divisor: float = 2.0  # an auxiliary family is expected to be cheap
    small_data_families: tuple[str, ...] = ("extra_trees", "kernel")  # their size limits keep them from scaling
    min_boosting_progress: float = 8.0  # learning rate × rounds, below which a booster is usually underfitted
    min_node_steps: int = 200  # likewise for NODE
    retry_progress_factor: float = 1.5  # a retry aims for this multiple of `min_boosting_progress`
    min_retry_rate_factor: float = 1.3  # a smaller increase in the learning rate does not justify a restart


@dataclass(frozen=True)
class PriorityConfig:
    base_weight: float = 0.1  # keeps families outside the ensemble eligible
    initial_config_weight: float = 1.5  # the space's initial configurations are likelier to help than sampled ones
    initial_order_decay: float = 0.7  # for each untried one before it, because they are listed by their usual gain
    min_agreement: float = 0.25  # the ensemble's weight on generated features, or on none, is only a noisy guide
    auxiliary_divisor: float = 3.0  # an auxiliary family gains little from tuning
    smoothing_seconds: float = 0.1  # keeps the priority finite before a family's first result
    default_screening_seconds: float = 1.0  # the assumed cost of a running screening before that result


@dataclass(frozen=True)
class PruningConfig:
    loss_threshold_factor: float = 1.02  # times the likelihood loss of the family's best trial
    warmup_fraction: float = 0.5  # of that trial's screening time; earlier learning curves are unreliable


@dataclass(frozen=True)
class SubsamplingConfig:
    cells_per_thread_second: float = 2e6  # the throughput of about 100 rounds of boosting
    outputs_per_cost_unit: float = 3.0  # beyond this many outputs, the cost of a row grows in proportion
    min_row_count: int = 50_000
    max_fraction: float = 0.5  # a larger sample saves too little time, so all rows are used
    min_growth_factor: float = 1.8  # a smaller increase in the sample does not justify another trial
    max_growth_factor: float = 4.0  # the cost estimate is a linear extrapolation


@dataclass(frozen=True)
class PromotionConfig:
    # The gain of a trial is its reduction of the ensemble's loss. See `ScreeningEnsemble.compute_gain`.
    trial_weights: tuple[float, ...] = (0.15, 0.4, 1.0)  # a coarse line search, much cheaper than weight selection
    gain_unit: float = 3e-4  # the smallest useful relative reduction
    # Chance gains shrink with the screening fold's size, so a sampled trial's unit is at least this over its row count.
    chance_gain_row_count: float = 4.0
    max_initial_cost_fraction: float = 0.04  # of the spare time; an initial configuration this cheap needs no gain
    max_initial_loss_ratio: float = 1.1  # unless its likelihood loss is this far above the best
    gain_loss_fraction: float = 0.25  # keeps noise from counting as gain where no model beats the constant predictor
    min_gain: float = 1.0  # for promotion, unless the trial is its family's best
    max_family_best_cost_fraction: float = 0.1  # of the spare time, to update a family's row of the leaderboard
    gain_floor: float = 0.1  # ranks the family bests that have no gain by their cost
    min_gain_over_refits: float = 10.0  # such a trial may take the time reserved for additional refits
    # Screenings earn the promotion budget, so a costly trial is compared with others before it takes their time.
    budget_per_screening_second: float = 2.0
    min_spare_factor_to_defer: float = 2.0  # times the cost; with less spare time, a deferred promotion could be lost
    repeat_cost_factor: float = 2.0  # a safety margin on the cost of another cross-validation repeat


@dataclass(frozen=True)
class RefitConfig:
    min_required_weight: float = 0.1  # the ensemble weight from which the first refit follows the folds at once
    min_row_ratio: float = 1.2  # below this the fold models have seen nearly all rows, so refits get only spare time
    budget_fraction: float = 0.1  # reserved at the end of the search for additional refits
    min_step_fraction: float = 0.7  # a refit that is truncated earlier is worse than the fold models
    max_loss_ratio: float = 1.05  # to the screening model, on rows that only the refit was trained on
    booster_cost_exponent: int = 2  # of the row ratio: a booster has both more rounds and more rows per round
    smoothing_seconds: float = 1e-3  # keeps the priority of an instant fit finite


@dataclass(frozen=True)
class RetentionConfig:
    max_promotable_per_family: int = 3  # kept on disk in case of promotion
    max_demotion_fit_fraction: float = 0.5  # of a repeat; beyond it, most of the trial's cost is already spent


@dataclass(frozen=True)
class StoppingConfig:
    min_stagnant_trial_count: int = 50  # trials without a significant gain; also at least half of all trials
    min_significant_gain: float = 3.0  # smaller gains keep occurring by chance
    max_failure_count: int = 3  # closes a family that has no successful trial
    device_trial_fraction: float = 0.5  # of an even split of the trial limit, kept for slots that may start later


@dataclass(frozen=True)
class SamplerConfig:
    startup_trial_count: int = 6  # random trials before TPE
    max_attempt_count: int = 20  # duplicate suggestions after which the space counts as exhausted
    # TPE's cost grows with its history, so beyond the maximum it restarts from the best and the latest results.
    max_history_size: int = 180
    best_history_size: int = 20
    latest_history_size: int = 100


@dataclass(frozen=True)
class FinalizationConfig:
    """A cost model of the work between the last fit and the end of the search."""

    fixed_seconds: float = 1.1  # the report's charts, MLflow's parent run and Ray's shutdown
    seconds_per_family: float = 0.33  # its best model is calibrated, scored, packaged and logged
    interval_seconds: float = 0.5  # a regression's spread model
    ordered_interval_factor: int = 2  # a time split fits it window by window
    importance_budget_fraction: float = 0.012  # the report's permutation importance
    max_importance_seconds: float = 20.0
    bytes_per_second: float = 65e6  # each model is saved, logged, reloaded and run
    seconds_per_row: float = 1e-7  # of the whole table, for the constant predictors
    seconds_per_column: float = 1.5e-4  # for each saved model
    levels_per_column: int = 200  # this many category levels take as long to save and load as a column
    ensemble_cost_factor: int = 5  # times another model's cost, because it is checked through MLflow's signature
    # Weight selection and the bootstrap are estimated from a timing of the metric.
    timed_row_count: int = 2000
    timing_count: int = 3
    metric_cost_factor: float = 0.5  # their cost per row, relative to that timing
    indexing_seconds_per_row: float = 2e-8  # each evaluation first gathers or averages its rows
    ranking_cost_factor: float = 2.5  # sorting costs more per row on a whole table than on the timed rows
    max_selection_row_count: int = 50_000
    max_bootstrap_row_count: int = 10_000
    bootstrap_resample_count: int = 200
    extra_bootstrap_count: int = 4  # besides one per family: the ensemble, the baselines and the comparisons


@dataclass(frozen=True)
class PolicyConfig:
    time_budget: TimeBudgetConfig = field(default_factory=TimeBudgetConfig)
    baseline: BaselineConfig = field(default_factory=BaselineConfig)
    priority: PriorityConfig = field(default_factory=PriorityConfig)
    pruning: PruningConfig = field(default_factory=PruningConfig)
    subsampling: SubsamplingConfig = field(default_factory=SubsamplingConfig)
    promotion: PromotionConfig = field(default_factory=PromotionConfig)
    refit: RefitConfig = field(default_factory=RefitConfig)
    retention: RetentionConfig = field(default_factory=RetentionConfig)
    stopping: StoppingConfig = field(default_factory=StoppingConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    finalization: FinalizationConfig = field(default_factory=FinalizationConfig)


DEFAULT_CONFIG = PolicyConfig()
