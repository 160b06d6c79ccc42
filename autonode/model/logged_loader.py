"""The loader that a logged model names, in its own renamed copy of the package."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from autonode import __version__

_INSTALLED_NAME = "autonode"


def _load_pyfunc(directory: str) -> Any:
    """Use the installed package if it has this copy's version, so that the result has the caller's classes."""
    installed = find_spec(_INSTALLED_NAME) and import_module(_INSTALLED_NAME)
    package_name = _INSTALLED_NAME if getattr(installed, "__version__", None) == __version__ else __name__.split(".")[0]
    return import_module(f"{package_name}.model.serving")._load_pyfunc(directory)
