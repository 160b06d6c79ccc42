"""Write a saved model as an MLflow pyfunc package."""

import warnings
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from autonode.families.lightgbm import NEEDS_LIBRARY_FILE
from autonode.families.registry import FAMILIES
from autonode.model.predictor import Model
from autonode.tracking.code_copy import copy_package
from autonode.tracking.store import import_mlflow

_SERVING_PACKAGES = ("numpy", "pandas", "pyarrow", "safetensors")


def write_pyfunc_package(model: Model, model_directory: Path, run_id: str, output_directory: Path) -> Path:
    """Write the package, which includes autonode's code because that is on no package index.

    Args:
        model: The model, for its signature and requirements.
        model_directory: Where `model` is saved.
        run_id: The MLflow run that the package belongs to.
        output_directory: An empty directory.

    Returns:
        The package's path, under `output_directory`.
    """
    mlflow, package_path, code_path = import_mlflow(), output_directory / "package", copy_package(output_directory)
    with warnings.catch_warnings(action="ignore"):  # it asks for an input example, which would publish the user's rows
        mlflow.pyfunc.save_model(
            str(package_path),
            loader_module=f"{code_path.name}.model.logged_loader",
            data_path=str(model_directory),
            code_paths=[str(code_path)],
            signature=_build_signature(mlflow, model),
            pip_requirements=_list_requirements(model),
            mlflow_model=mlflow.models.Model(run_id=run_id),
        )
    return package_path


def _build_signature(mlflow: Any, model: Model) -> Any:
    types = mlflow.types
    # MLflow's typed columns reject nulls, categories and timezone-aware times. The model validates its own input.
    inputs = [types.ColSpec(types.schema.AnyType(), name, required=False) for name in sorted(model.schema.names)]
    list_params = (types.ParamSpec(name, "double", [], (-1,)) for name in ("quantiles", "density"))
    params = types.ParamSchema([types.ParamSpec("interval", "double", 0.0), *list_params]) if model.intervals else None
    return mlflow.models.ModelSignature(types.Schema(inputs), params=params)


def _list_requirements(model: Model) -> list[str]:
    bags = [*(bag for _, bag in model.members), *([model.intervals.spread] if model.intervals else [])]
    names = {*_SERVING_PACKAGES, *(name for bag in bags for name in FAMILIES[bag.family].packages)}
    if any(NEEDS_LIBRARY_FILE in files for bag in bags for files in bag.fits):
        names.add("lightgbm")
    if model.task.has_distribution:
        names.add("scipy")
    return [f"{name}=={_get_package_version(name)}" for name in sorted(names)]


def _get_package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # installed under another name, such as xgboost-cpu
        return import_module(name).__version__
