"""Early stopping and pruning, shared by every family."""

import json
import time
from dataclasses import dataclass

import numpy as np

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.stats.metrics import Metric, get_likelihood_metric

_MIN_RELATIVE_IMPROVEMENT = 1e-4  # a smaller decrease of the loss does not reset the stopping counter
# A long fit must also pay for its size and time: 10% more steps must lower the loss by 0.03%.
_LONG_FIT_STEP_COUNT, _MIN_IMPROVEMENT_PER_STEP_GROWTH = 300, 3e-3
_MIN_CHECKS_FOR_PRUNING = 6
_ALL_ROWS = 2  # index in `_best_keys`, after the two halves


@dataclass(frozen=True)
class PruningLimits:
    """The conditions for abandoning a fit. The defaults never do.

    Attributes:
        min_steps: The fit stops as "slow" if it would not reach this step by the deadline.
        loss_threshold: The fit stops as "pruned" if its extrapolated likelihood loss exceeds this.
        warmup_seconds: Time from the start during which `loss_threshold` does not apply.
    """

    min_steps: int = 0
    loss_threshold: float = np.inf
    warmup_seconds: float = 0.0


class EarlyStopping:
    """Track a fit's validation loss, record its best step, and decide when it stops.

    Selecting the best step biases the score of that step's predictions upward. So the validation rows are split in two
    halves, and `predictions` holds each half's predictions from the step that was best on the other half.

    Args:
        labels: Labels of the validation rows.
        task: The task, which determines the likelihood loss that is used for convergence and pruning.
        metric: The metric that selects the best step.
        deadline: The `time.monotonic` value at which the fit stops.
        limits: Pruning conditions.

    Attributes:
        best_step: The step with the lowest loss on all validation rows, or 0 before any finite predictions.
        fixed_steps: The step count of a `FixedStepStopping`, otherwise None.
        curve: (step, loss of `metric`) at each recorded step.
        unaveraged_curve: The same for NODE's last checkpoint, without averaging.
        extra_losses: Further losses that the family measured, by name.
        stop_reason: "limit" (the family's maximum step count), "converged", "time", "pruned" or "slow".
    """

    def __init__(
        self, labels: Labels, task: Task, metric: Metric, deadline: float, limits: PruningLimits | None = None
    ) -> None:
        self.labels = labels
        self.metric = metric
        self.deadline = deadline
        self.best_step = 0
        self.fixed_steps: int | None = None
        self.curve: list[tuple[int, float]] = []
        self.unaveraged_curve: list[tuple[int, float]] = []
        self.extra_losses: dict[str, float] = {}
        self.stop_reason = "limit"
        self.steps_per_second = 0.0
        self.predictions = np.zeros((len(labels), 0), np.float32)  # the first recorded step sets the width
        self._limits = limits or PruningLimits()
        self._likelihood_metric = get_likelihood_metric(task)
        self._has_separate_metric = not metric.is_builtin(self._likelihood_metric.name)
        is_second_half = labels.split_groups_in_half()
        self._half_indices = [np.flatnonzero(~is_second_half), np.flatnonzero(is_second_half)]
        self._half_labels = [labels.take(indices) for indices in self._half_indices]
        self._best_keys = [(np.inf, np.inf)] * 3  # the lowest sort key on each half, then on all rows
        self._best_loss_history: list[float] = []  # the best likelihood loss so far, at each check
        self._last_improvement = (0, np.inf)  # step and likelihood loss
        self._start_time = time.monotonic()
        self._first_check: tuple[int, float] | None = None  # step and time

    def update(self, step: int, predictions: np.ndarray, stopping_steps: int) -> bool:
        """Record a step's validation predictions, and return whether the fit should continue."""
        return self.should_continue(step, self.record_predictions(step, predictions), stopping_steps)

    def record_predictions(self, step: int, predictions: np.ndarray) -> float:
        """Record a step's validation predictions. Return their likelihood loss, or infinity if the fit diverged."""
        if not np.isfinite(predictions).all():
            return np.inf
        if not self.curve:
            self.predictions = predictions.astype(np.float32)
        for half, (indices, labels) in enumerate(zip(self._half_indices, self._half_labels, strict=True)):
            key = self._compute_sort_key(labels, predictions.take(indices, 0))
            if key < self._best_keys[half] or not len(indices):
                self._best_keys[half] = key
                other_indices = self._half_indices[1 - half]
                self.predictions[other_indices] = predictions.take(other_indices, 0)
        loss, likelihood_loss = key = self._compute_sort_key(self.labels, predictions)
        if key < self._best_keys[_ALL_ROWS]:
            self._best_keys[_ALL_ROWS], self.best_step = key, step
        self.curve.append((step, loss))
        return likelihood_loss

    def should_continue(self, step: int, likelihood_loss: float, stopping_steps: int) -> bool:
        """Return whether the fit should continue after `step`, and set `stop_reason` if not.

        The fit has converged after `stopping_steps`, plus a tenth of the last improving step, without improvement.
        """
        step_growth = 1 - self._last_improvement[0] / step if step > _LONG_FIT_STEP_COUNT else 0
        min_improvement = max(_MIN_RELATIVE_IMPROVEMENT, _MIN_IMPROVEMENT_PER_STEP_GROWTH * step_growth)
        if likelihood_loss < self._last_improvement[1] * (1 - min_improvement):
            self._last_improvement = (step, likelihood_loss)
        self._best_loss_history.append(self._last_improvement[1])
        improved_step = max(self._last_improvement[0], self.best_step if self._has_separate_metric else 0)
        if not np.isfinite(likelihood_loss) or step - improved_step >= stopping_steps + improved_step // 10:
            self.stop_reason = "converged"
        elif self.is_past_deadline():
            self.stop_reason = "time"
        elif self._should_prune():
            self.stop_reason = "pruned"
        elif self._is_too_slow(step):
            self.stop_reason = "slow"
        else:
            return True
        return False

    @property
    def late_improvement(self) -> float:
        """The relative decrease of the likelihood loss over the last third of the fit."""
        history = self._best_loss_history
        if len(history) < 3:
            return 1.0
        earlier_loss = history[2 * len(history) // 3 - 1]
        return 1 - history[-1] / earlier_loss if earlier_loss else 0.0

    def is_past_deadline(self) -> bool:
        return time.monotonic() >= self.deadline

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the recorded history as checkpoint arrays, for `restore_state`."""
        pair_lists = [self.curve, self.unaveraged_curve, self._best_keys]
        record = json.dumps([self.best_step, *pair_lists, self._best_loss_history, self._last_improvement])
        return {"monitor": np.frombuffer(record.encode(), np.uint8), "predictions": self.predictions}

    def restore_state(self, state: dict[str, np.ndarray]) -> None:
        self.best_step, *pair_lists, self._best_loss_history, (step, loss) = json.loads(state["monitor"].tobytes())
        self.curve, self.unaveraged_curve, self._best_keys = (
            [(first, second) for first, second in pairs] for pairs in pair_lists
        )
        self._last_improvement, self.predictions = (step, loss), state["predictions"].copy()

    def _compute_sort_key(self, labels: Labels, predictions: np.ndarray) -> tuple[float, float]:
        """Return (loss, likelihood loss). The latter breaks ties, and decides alone if the metric is undefined."""
        likelihood_loss = self._likelihood_metric.compute_loss(labels, predictions)
        loss = self.metric.compute_loss(labels, predictions) if self._has_separate_metric else likelihood_loss
        return (np.inf if np.isnan(loss) else loss), likelihood_loss

    def _should_prune(self) -> bool:
        history = self._best_loss_history
        if len(history) < _MIN_CHECKS_FOR_PRUNING or time.monotonic() - self._start_time < self._limits.warmup_seconds:
            return False
        # Learning curves flatten, so twice the second half's improvement is an optimistic estimate of what remains.
        midpoint_loss, current_loss = history[len(history) // 2 - 1], history[-1]
        return current_loss - 2 * (midpoint_loss - current_loss) > self._limits.loss_threshold

    def _is_too_slow(self, step: int) -> bool:
        now, budget_seconds = time.monotonic(), self.deadline - self._start_time
        first_step, first_time = self._first_check = self._first_check or (step, now)  # excludes the setup time
        if now - first_time <= budget_seconds / 10:
            return False
        self.steps_per_second = (step - first_step) / (now - first_time)
        if now - self._start_time > budget_seconds / 3:  # too much of the budget is spent to abandon the fit
            return False
        return step + self.steps_per_second * (self.deadline - now) < self._limits.min_steps


class FixedStepStopping(EarlyStopping):
    """Stop after `steps` steps, or at the deadline. A refit on all rows has no held-out rows to validate on."""

    def __init__(self, labels: Labels, task: Task, deadline: float, steps: int) -> None:
        super().__init__(labels, task, get_likelihood_metric(task), deadline)
        self.fixed_steps = self._steps = steps

    def record_predictions(self, step: int, predictions: np.ndarray) -> float:
        if not np.isfinite(predictions).all():
            return np.inf
        self.best_step, self.predictions = step, predictions
        return 0.0

    def should_continue(self, step: int, likelihood_loss: float, stopping_steps: int) -> bool:
        if self.is_past_deadline():
            self.stop_reason = "time"
        return step < self._steps and self.stop_reason != "time"
