"""Start a search from the best configurations of an earlier run."""

from dataclasses import replace
from pathlib import Path

from autonode.errors import InputError
from autonode.support.messages import format_option
from autonode.tuning.space import SearchSpace
from autonode.tuning.storage import RunStorage

_CONFIGS_PER_FAMILY = 3


def add_warm_start_configs(space: SearchSpace, run_directory: Path) -> SearchSpace:
    """Return `space` with the best configurations in `run_directory` first. Models are never reused.

    A parameter whose value is outside `space` takes its default.

    Raises:
        InputError: If `run_directory` is not a run, or has no screened trial.
    """
    option = format_option("warm_start", run_directory)
    if not (run_directory / "run.json").is_file():
        raise InputError(f"{option} is not a run directory: it has no run.json.")
    storage = RunStorage(run_directory)
    storage.open_run()
    trials = [trial for trial in storage.load_trials() if trial.is_screened]
    if not trials:
        raise InputError(f"{option} has no finished trial.")
    trials.sort(key=lambda trial: (not trial.promoted, trial.screening.loss))
    warm_space = {}
    for family, family_space in space.items():
        best_params = [trial.params for trial in trials if trial.family == family][:_CONFIGS_PER_FAMILY]
        parameters = family_space.parameters
        configs = [
            {name: params[name] for name in parameters if name in params and params[name] in parameters[name]}
            for params in best_params
        ]
        warm_space[family] = replace(family_space, priority_configs=[*configs, *family_space.priority_configs])
    return warm_space
