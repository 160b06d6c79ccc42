"""Sample the hyperparameters of one family with Optuna's TPE, through Tune's `OptunaSearch`."""

import math
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch

from autonode.families.base import Params
from autonode.tuning.policies.config import SamplerConfig
from autonode.tuning.space import Choice, FamilySpace, Range
from autonode.tuning.trial import Trial


class FamilySampler:
    """Suggest the space's initial configurations unchanged, and then sampled ones that have not been tried.

    Args:
        space: The family's search space.
        row_count: The table's row count, which selects the initial configurations.
        seed: The search's seed.
        history: The family's existing trials, if the search is resumed.
        config: The TPE settings.
    """

    def __init__(
        self, space: FamilySpace, *, row_count: int, seed: int, history: Sequence[Trial], config: SamplerConfig
    ) -> None:
        self._space, self._seed, self._config = space, seed, config
        self._initial_configs = space.get_initial_configs(row_count)
        self._tried_configs = [trial.params for trial in history]
        self._results = [(trial.params, _get_loss(trial)) for trial in history if trial.is_screened or trial.discarded]
        self._suggestion_count = 0
        self._restart_study()

    def has_initial_configs(self) -> bool:
        """Return whether an initial configuration is still untried."""
        return bool(self.get_untried_configs())

    def get_untried_configs(self) -> list[Params]:
        """Return the initial configurations that no trial has, in order."""
        return [params for params in self._initial_configs if params not in self._tried_configs]

    def is_initial(self, trial: Trial) -> bool:
        """Return whether the parameters of `trial` come from the space, and not from sampling."""
        return trial.params in self._initial_configs

    def ask(self, trial_number: int, initial_index: int = 0) -> Params | None:
        """Return the parameters for a new trial, or None if no untried configuration is found.

        Args:
            trial_number: The number that the trial will have.
            initial_index: Which of `get_untried_configs` to take, if there is any.
        """
        if untried_configs := self.get_untried_configs():
            self._tried_configs.append(untried_configs[initial_index])
            return untried_configs[initial_index]
        for _ in range(self._config.max_attempt_count):
            self._suggestion_count += 1
            suggestion_id = str(self._suggestion_count)
            point = self._searcher.suggest(suggestion_id) or {}
            params = {
                name: type(point[name])(0) if point.get(_get_zero_flag_name(name)) else point[name]
                for name in self._space.parameters
            }
            if params not in self._tried_configs:
                self._tried_configs.append(params)
                self._suggestion_ids[trial_number] = suggestion_id
                return params
            self._searcher.on_trial_complete(suggestion_id)
        return None

    def tell(self, trial: Trial) -> None:
        """Report a trial whose screening has ended."""
        loss = _get_loss(trial)
        self._results.append((trial.params, loss))
        if len(self._results) > self._config.max_history_size:
            self._restart_study()
        elif trial.number in self._suggestion_ids:
            self._searcher.on_trial_complete(self._suggestion_ids.pop(trial.number), {"loss": loss})
        else:
            self._add_result(trial.params, loss)

    def _restart_study(self) -> None:
        """Create a study that holds only the best and the latest results."""
        distributions: dict[str, BaseDistribution] = {}
        for name, parameter in self._space.parameters.items():
            distributions[name] = _to_distribution(parameter)
            if isinstance(parameter, Range) and parameter.or_zero:
                distributions[_get_zero_flag_name(name)] = CategoricalDistribution([False, True])
        seed = self._seed + len(self._tried_configs)  # a new study must not repeat the earlier random draws
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=self._config.startup_trial_count)
        self._searcher = OptunaSearch(distributions, metric="loss", mode="min", sampler=sampler)
        self._suggestion_ids: dict[int, str] = {}  # by trial number
        latest_count = self._config.latest_history_size
        older_results = sorted(self._results[:-latest_count], key=lambda result: result[1])
        self._results = older_results[: self._config.best_history_size] + self._results[-latest_count:]
        for params, loss in self._results:
            self._add_result(params, loss)

    def _add_result(self, params: Params, loss: float) -> None:
        if any(params[name] not in parameter for name, parameter in self._space.parameters.items()):
            return  # the trial was saved before the parameter existed
        point = dict(params)
        for name, parameter in self._space.parameters.items():
            if isinstance(parameter, Range) and parameter.or_zero:
                point |= {_get_zero_flag_name(name): point[name] == 0, name: point[name] or parameter.low}
        self._searcher.add_evaluated_point(point, loss)


def _get_zero_flag_name(name: str) -> str:
    """Return the name of the Boolean parameter that sets an `or_zero` range to zero."""
    return f"{name} is zero"


def _get_loss(trial: Trial) -> float:
    """Return the screening loss. A failure counts as the worst result, so that TPE avoids it."""
    return trial.screening.loss if trial.is_screened else math.inf


def _to_distribution(parameter: Range | Choice) -> BaseDistribution:
    if isinstance(parameter, Choice):
        return CategoricalDistribution(parameter.choices)
    if parameter.is_integer:
        return IntDistribution(int(parameter.low), int(parameter.high), parameter.log)
    return FloatDistribution(parameter.low, parameter.high, parameter.log)
