"""Choose the trials that ensemble selection considers."""

from collections import Counter
from collections.abc import Sequence

from autonode.tuning.trial import Trial

MAX_CANDIDATES = 24
MAX_LOSS_RATIO = 1.35  # a trial whose likelihood loss exceeds the best by this factor is not competitive


def select_candidates(trials: Sequence[Trial]) -> list[Trial]:
    """Return up to `MAX_CANDIDATES` trials: each family's best by screening loss, then its second best, and so on."""
    ordered_trials = sorted(trials, key=lambda trial: trial.screening.loss)
    family_counts, family_ranks = Counter[str](), {}
    for trial in ordered_trials:
        family_ranks[trial.number] = family_counts[trial.family]
        family_counts[trial.family] += 1
    return sorted(ordered_trials, key=lambda trial: family_ranks[trial.number])[:MAX_CANDIDATES]
