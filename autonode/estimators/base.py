"""Input validation and prediction, shared by the scikit-learn estimators."""

from collections.abc import Callable
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from autonode.data.readers.frames import is_sparse_matrix, to_arrow
from autonode.errors import InputError
from autonode.model.predictor import Model
from autonode.pipeline.labels import choose_column_name


class TableEstimator(BaseEstimator):
    """Converts `X`, `y` and `sample_weight` to one Arrow table, which a subclass fits in `_fit_table`."""

    model_: Model

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Args:
            X: A raw DataFrame, an array or a sparse matrix, shape (row_count, column_count).
            y: The labels, shape (row_count,). They are matched to the rows of `X` by position.
            sample_weight: Each row's weight in the loss and the metric, shape (row_count,).
        """
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = self._validate_features(X, reset=True)
        target_name, y = choose_column_name(y, "target", table), column_or_1d(y, warn=True)
        check_consistent_length(table, y)
        if is_classifier(self):
            check_classification_targets(y)
            self.classes_ = np.unique(y)
        else:
            y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        options = {"target": target_name, "task": "classification" if is_classifier(self) else "regression"}
        table = table.append_column(target_name, pa.array(y))
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
            if weights.shape != y.shape:
                raise InputError(f"sample_weight has shape {weights.shape}, and y has {y.shape}.")
            options["weight"] = choose_column_name(sample_weight, "sample_weight", table)
            table = table.append_column(options["weight"], pa.array(weights))
        self.model_ = self._fit_table(table, options)
        return self

    def _fit_table(self, table: pa.Table, options: dict[str, Any]) -> Model:
        """Return a model of `table`. `options` has the search options `target`, `task` and possibly `weight`."""
        raise NotImplementedError

    def _validate_features(self, X: Any, reset: bool = False) -> Any:
        """Return `X` with the training column names. As in scikit-learn, columns match by position."""
        if not reset:
            check_is_fitted(self, "model_")
            if isinstance(X, pd.DataFrame) and X.columns.tolist() == list(getattr(self, "feature_names_in_", [None])):
                return X  # scikit-learn's checks would take longer than predicting a row
        if np.ma.isMaskedArray(X) and X.ndim == 2:
            X = pd.DataFrame(X)  # scikit-learn would drop the mask
        elif is_sparse_matrix(X):
            X = X.toarray()
        elif hasattr(X, "collect_schema"):  # Polars
            X = to_arrow(X)
        is_table = isinstance(X, pd.DataFrame) or hasattr(X, "__arrow_c_stream__")
        X = validate_data(self, X, reset=reset, skip_check_array=is_table, dtype=None, ensure_all_finite=False)
        table = to_arrow(X)
        return table.rename_columns(list(map(str, getattr(self, "feature_names_in_", range(table.num_columns)))))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    @property
    def _repr_html_(self) -> Callable[[], str]:
        """scikit-learn's diagram, followed by the fitted model. A property, as there, to honour `display="text"`."""
        render_diagram = super()._repr_html_
        return lambda: render_diagram() + self._format_fitted_html()

    def _repr_mimebundle_(self, **keywords: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**keywords)
        if "text/html" in bundle:
            bundle["text/html"] += self._format_fitted_html()
        return bundle

    def _format_fitted_html(self) -> str:
        if (fitted := getattr(self, "result_", getattr(self, "model_", None))) is None:
            return ""
        return fitted._repr_html_() if hasattr(fitted, "_repr_html_") else f"<pre>{escape(repr(fitted))}</pre>"


class TableClassifier(ClassifierMixin, TableEstimator):
    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted labels, shape (row_count,)."""
        table = self._validate_features(X)
        return self.model_.predict(table).astype(self.classes_.dtype)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, shape (row_count, class_count), in the order of `classes_`."""
        table = self._validate_features(X)
        probabilities = np.zeros((len(table), len(self.classes_)))  # the model lacks a class whose weights were all 0
        probabilities[:, self.classes_.searchsorted(self.model_.classes)] = self.model_.predict_proba(table)
        return probabilities


class TableRegressor(RegressorMixin, TableEstimator):
    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted values, shape (row_count,)."""
        table = self._validate_features(X)
        return self.model_.predict(table)
