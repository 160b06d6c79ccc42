"""scikit-learn estimators that train one NODE, without Ray or MLflow."""

import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier
from sklearn.utils import check_random_state

from autonode.data.dataset import prepare_dataset
from autonode.data.folds import Folds
from autonode.data.options import DataOptions
from autonode.data.sources import open_source
from autonode.data.table import LabeledTable
from autonode.ensemble.bag import Bag
from autonode.ensemble.intervals import SpreadModel
from autonode.errors import InputError, emit_warning
from autonode.estimators.base import TableClassifier, TableEstimator, TableRegressor
from autonode.families.base import Files, FitContext
from autonode.families.early_stopping import EarlyStopping, FixedStepStopping
from autonode.families.registry import FAMILIES, STAGE_PARAMETERS
from autonode.families.stages import StagedFold
from autonode.model.predictor import Model
from autonode.stats.metrics import resolve_metric
from autonode.support import mixtures
from autonode.support.system import count_usable_cores
from autonode.tuning.space import LARGE_TABLE_ROWS, load_space

_SIZE_PARAMETERS = ("layers", "total_trees", "depth", "tree_dim", "learning_rate")
_FOLD_COUNT = 10  # one fold is held out for early stopping
_MIN_INTERVAL_ROW_COUNT = 4
# Without a time budget, these replace the defaults of a search's first NODE trial.
_UNBUDGETED_PARAMS = {"averaged_checkpoints": 15, "patience": 600}
_LARGE_TABLE_PARAMS = {"total_trees": 512, "groups": 8, "mixes": 32, "weight_decay": 0.03}
_SMALL_TABLE_ROW_COUNT = 4000
_TORCH_LOCK = threading.RLock()  # threads share torch's random state and settings, whatever their devices


class _NodeEstimator(TableEstimator):
    """One NODE, trained in this process, with a tenth of the rows held out for early stopping.

    A hyperparameter that is None is chosen by the number of rows.

    Args:
        layers: The number of tree layers.
        total_trees: The number of trees in all layers together.
        depth: The depth of each tree.
        tree_dim: The number of outputs of each tree.
        learning_rate: The optimizer's learning rate.
        params: Any other hyperparameters of NODE's search space.
        loss: A differentiable function of `(values, targets)` or of `(logits, class_indices)` that returns each
            row's loss. It also drives early stopping.
        distribution: For a regressor, predict a mixture of `params["components"]` normal distributions.
        refit: Whether to train again on all rows, for the same number of epochs. Default: under 100,000 rows.
        time: The time limit of `fit`, in seconds.
        device: A torch device, or several, as in "cuda:0,cuda:1".
        random_state: A seed, a `RandomState` or None, as in scikit-learn.

    Attributes:
        model_: The fitted `Model`, which can also be saved and can predict a regression's intervals.
    """

    def __init__(
        self,
        *,
        layers: int | None = None,
        total_trees: int | None = None,
        depth: int | None = None,
        tree_dim: int | None = None,
        learning_rate: float | None = None,
        params: dict[str, Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        distribution: bool = False,
        refit: bool | None = None,
        time: float | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.layers, self.total_trees, self.depth, self.tree_dim = layers, total_trees, depth, tree_dim
        self.learning_rate, self.params, self.loss, self.distribution = learning_rate, params, loss, distribution
        self.refit, self.time, self.device, self.random_state = refit, time, device, random_state

    def _fit_table(self, table: pa.Table, options: dict[str, Any]) -> Model:
        with _TORCH_LOCK:
            return self._fit_node(table, options)

    def _fit_node(self, table: pa.Table, options: dict[str, Any]) -> Model:
        from autonode.node.custom_loss import CustomLoss

        params, seed = self._resolve_params(len(table)), int(check_random_state(self.random_state).randint(2**31 - 1))
        self._validate_loss(params["link"])
        deadline = math.inf if self.time is None else monotonic() + self.time
        data_options = DataOptions(
            **options,
            split="random",
            outliers="keep" if self.loss else "drop",
            metric="nll" if self.distribution else None,
        )
        dataset = prepare_dataset(open_source(table), data_options, math.inf, seed)
        for note in dataset.notes:
            emit_warning(note)
        task, metric = dataset.task, resolve_metric(None, dataset.task)
        folds = Folds.make_stratified(dataset.rows.labels, len(task.classes), _FOLD_COUNT, 1)
        validation = dataset.rows.take(folds.get_validation_indices(0))
        loss = CustomLoss(self.loss, task, "weight" in options) if self.loss else None
        device, *extra_devices = (name.strip() for name in str(self.device).split(","))
        thread_count = max(count_usable_cores() // (1 + len(extra_devices)), 1)

        def train_network(rows: LabeledTable, stopping: EarlyStopping) -> Files:
            context = FitContext(task, stopping, seed, thread_count, device, tuple(extra_devices), loss=loss)
            return StagedFold(rows, validation.table).fit("node", params, context)

        stopping = EarlyStopping(validation.labels, task, loss.to_metric() if loss else metric, deadline)
        files = train_network(dataset.rows.take(folds.get_train_indices(0)), stopping)
        if not stopping.best_step:
            raise InputError(f"The fit diverged. Lower learning_rate from {params['learning_rate']:g}.")
        should_refit = len(table) < LARGE_TABLE_ROWS if self.refit is None else self.refit
        if should_refit and not stopping.is_past_deadline():
            step_count = min(math.ceil(stopping.best_step * folds.refit_row_ratio), params["max_steps"])
            refit_stopping = FixedStepStopping(validation.labels, task, deadline, step_count)
            refit_files = train_network(dataset.rows, refit_stopping)
            # The refit trained on the validation rows, so a higher loss on them means that it failed.
            first_loss = stopping.metric.compute_loss(validation.labels, stopping.predictions)
            refit_loss = stopping.metric.compute_loss(validation.labels, refit_stopping.predictions)
            if refit_stopping.best_step >= step_count and refit_loss <= first_loss:
                files = refit_files
        intervals = None
        if task.is_regression and len(validation) >= _MIN_INTERVAL_ROW_COUNT:
            means = mixtures.compute_mean(stopping.predictions)
            # Not LightGBM, whose OpenMP runtime can crash beside torch's on macOS.
            intervals = SpreadModel.fit(validation, means, "extra_trees").calibrate_intervals(validation, means)
        members = [(1.0, Bag("node", params, task, [files]))]
        return Model(dataset.schema, task, metric.name, members, intervals=intervals, profile=dataset.profile)

    def _validate_loss(self, link: str) -> None:
        if self.distribution and is_classifier(self):
            raise InputError("distribution=True is only for a regressor.")
        if self.loss and self.distribution:
            raise InputError("loss= cannot be combined with distribution=True.")
        if self.loss and link != "softmax":
            raise InputError(f"loss= requires the link 'softmax', not {link!r}.")

    def _resolve_params(self, row_count: int) -> dict[str, Any]:
        """Return the defaults for `row_count` rows, updated with the user's validated hyperparameters."""
        domains = FAMILIES["node"].parameters
        sizes = {name: value for name in _SIZE_PARAMETERS if (value := getattr(self, name)) is not None}
        overrides = {name: np.asarray(value).item() for name, value in ((self.params or {}) | sizes).items()}
        for name, value in overrides.items():
            if name not in domains:
                raise InputError(f"NODE has no parameter {name!r}. It has {', '.join(domains)}.")
            if value not in domains[name]:
                raise InputError(f"{name} should be {domains[name]}, not {value!r}.")
        space = load_space()["node"]
        [small_table_params] = space.small_table_configs
        table_params = small_table_params if row_count < _SMALL_TABLE_ROW_COUNT else _LARGE_TABLE_PARAMS
        # Generated features need LightGBM, whose OpenMP runtime can crash beside torch's on macOS.
        defaults = {name: value for name, value in space.defaults.items() if name not in STAGE_PARAMETERS}
        return defaults | _UNBUDGETED_PARAMS | table_params | overrides


class NodeClassifier(TableClassifier, _NodeEstimator):
    __doc__ = _NodeEstimator.__doc__


class NodeRegressor(TableRegressor, _NodeEstimator):
    __doc__ = _NodeEstimator.__doc__
