"""AutoML for tables. Each public name is imported on first use, to keep start-up short."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.6.0"

__all__ = [
    "AutoNodeClassifier",
    "AutoNodeRegressor",
    "AutonodeError",
    "AutonodeWarning",
    "InputError",
    "Model",
    "NodeClassifier",
    "NodeRegressor",
    "SearchError",
    "SearchResult",
    "compare",
    "load",
    "resume",
    "search",
]

_EXPORT_MODULES = {
    "search": "autonode.api",
    "resume": "autonode.api",
    "load": "autonode.api",
    "compare": "autonode.api",
    "SearchResult": "autonode.pipeline.result",
    "Model": "autonode.model.predictor",
    "NodeClassifier": "autonode.estimators",
    "NodeRegressor": "autonode.estimators",
    "AutoNodeClassifier": "autonode.estimators",
    "AutoNodeRegressor": "autonode.estimators",
    "AutonodeError": "autonode.errors",
    "AutonodeWarning": "autonode.errors",
    "InputError": "autonode.errors",
    "SearchError": "autonode.errors",
}

if TYPE_CHECKING:
    from autonode.api import compare, load, resume, search
    from autonode.errors import AutonodeError, AutonodeWarning, InputError, SearchError
    from autonode.estimators import AutoNodeClassifier, AutoNodeRegressor, NodeClassifier, NodeRegressor
    from autonode.model.predictor import Model
    from autonode.pipeline.result import SearchResult
else:  # hidden from type checkers, which would otherwise accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'autonode' has no attribute {name!r}")
        return getattr(import_module(_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
