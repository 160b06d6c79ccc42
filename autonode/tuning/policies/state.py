"""The state of a search, which the policies read and `transitions` changes."""

import time

from autonode.data.folds import FitKey
from autonode.families.base import Params
from autonode.tuning.context import RunContext
from autonode.tuning.policies.config import PolicyConfig
from autonode.tuning.policies.finalization_time import FinalizationTimeEstimator
from autonode.tuning.policies.sampler import FamilySampler
from autonode.tuning.screening_ensemble import ScreeningEnsemble
from autonode.tuning.space import SearchSpace
from autonode.tuning.trial import Trial
from autonode.tuning.trial_registry import TrialRegistry


class SearchState:
    """Everything that the policies decide from. Only the trials are saved: a resumed search rebuilds the rest."""

    def __init__(self, run: RunContext, space: SearchSpace, config: PolicyConfig) -> None:
        if not run.dataset.task.has_distribution:  # only then does NODE use mixture components
            space = space | {"node": space["node"].fix_parameter("components")}
        self.run, self.space, self.config, self.folds = run, space, config, run.dataset.folds
        self.registry = TrialRegistry(run.storage.load_trials(), self.folds)
        self.samplers = {
            family: FamilySampler(
                space[family],
                row_count=len(run.dataset.rows),
                seed=run.options.seed,
                history=self.registry.get_family_trials(family),
                config=config.sampler,
            )
            for family in run.options.families
        }
        self.ensemble = ScreeningEnsemble(run)
        self.finalization_estimator = FinalizationTimeEstimator(run, config.finalization)
        self.finalization_seconds = 0.0
        self.promotion_budget = 0.0  # seconds earned by screenings and spent by promotions
        self.trial_count_at_last_gain = len(self.registry.trials)
        self.exhausted_families: set[str] = set()  # with no untried configuration
        self.retry_params: dict[str, Params] = {}  # by family: the replacement of a baseline trial that was too slow
        self.demoted_trials: set[int] = set()  # each is demoted at most once, or promotion could cycle forever
        self.rejected_refit_trials: set[int] = set()  # these get no further refit
        self.crashed_fits: dict[tuple[int, FitKey], str] = {}  # node ids, by trial number and fit key

    @property
    def deadline(self) -> float:
        """The monotonic time by which the last fit must end."""
        return self.run.clock.end_time - self.finalization_seconds

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    def compute_gain(self, trial: Trial) -> float:
        """Return how much `trial` would improve the ensemble, in multiples of the smallest gain that counts."""
        config = self.config.promotion
        unit = config.gain_unit
        if not self.samplers[trial.family].is_initial(trial):
            unit = max(unit, config.chance_gain_row_count / self.ensemble.row_count)
        return self.ensemble.compute_gain(trial, config.trial_weights, unit, config.gain_loss_fraction)
