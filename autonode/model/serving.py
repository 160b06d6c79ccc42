"""The MLflow pyfunc entry point of a logged model. It does not import MLflow."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from autonode.data.table import Table
from autonode.errors import InputError
from autonode.model.predictor import Model

_SERVER_VARIABLE = "__pyfunc_model_path__"  # set in the process of `mlflow models serve`, which has one model
_SERVING_VARIABLE = "_MLFLOW_IS_IN_SERVING_ENVIRONMENT"  # set during `mlflow models predict`


@dataclass(frozen=True)
class ServedModel:
    """Adapts a `Model` to the pyfunc interface."""

    model: Model

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the columns of `autonode predict`. An `interval` of 0 in `params` means no interval."""
        options = {name: value for name, value in (params or {}).items() if name != "interval" or value}
        try:
            return pa.concat_tables(self.model.predict_batches(rows, **options)).to_pandas()
        except InputError as error:
            if _SERVER_VARIABLE not in os.environ:
                raise
            # The server replaces the message of any other exception with a generic one.
            raise sys.modules["mlflow"].MlflowException.invalid_parameter_value(str(error)) from error

    def get_raw_model(self) -> Model:
        return self.model


def _load_pyfunc(directory: str) -> ServedModel:
    model = Model.from_directory(Path(directory))
    server: Any = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server and os.environ.keys() & {_SERVER_VARIABLE, _SERVING_VARIABLE}:
        server.parse_csv_input = _read_csv_as_text
    if _SERVER_VARIABLE in os.environ:
        _warm_up(model)
    return ServedModel(model)


def _warm_up(model: Model) -> None:
    """Load the members, and compile their kernels, before the server reports readiness."""
    schema = model.schema
    codes = np.zeros((1, len(schema.cardinalities)), np.int32)
    table = Table(np.zeros((1, schema.width - codes.size), np.float32), codes, schema.cardinalities)
    model.predict_table(table)


def _read_csv_as_text(csv_input: Any, schema: Any = None) -> pd.DataFrame:
    """Replace MLflow's parser, whose type inference reads the categories "None" and "NA" as null, and "007" as 7."""
    return pd.read_csv(csv_input, dtype=object, keep_default_na=False, na_values=[""])
