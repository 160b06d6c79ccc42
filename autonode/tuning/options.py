"""Merge a search's arguments, its YAML file and the defaults into validated options."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from autonode.data.options import DataOptions
from autonode.errors import InputError
from autonode.support.messages import format_option
from autonode.support.uris import redact_credentials
from autonode.tuning.option_declarations import OPTIONS, DeclaredOptions
from autonode.tuning.space import read_yaml

_URI_OPTIONS = ("test", "address", "tracking_uri")


@dataclass(frozen=True, kw_only=True)
class SearchOptions(DeclaredOptions, DataOptions):
    """A search's validated options. The data layer reads them as its `DataOptions`."""

    def to_config(self) -> dict[str, Any]:
        """Return the options as YAML data, without credentials or in-memory objects."""
        config: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, str):
                config[name] = redact_credentials(value) if name in _URI_OPTIONS else value
            elif isinstance(value, int | float | tuple | dict) and value != ():
                config[name] = list(value) if isinstance(value, tuple) else value
        config.pop("out", None)  # a second search would refuse the existing directory
        return config


def parse_options(arguments: Mapping[str, Any]) -> SearchOptions:
    """Validate raw option values. One that is None is taken from the `config` file, or else from its default.

    Raises:
        InputError: If an option is unknown or invalid, or two options conflict.
    """
    values = omit_none_values(arguments)
    if config_path := values.pop("config", None):
        config = read_yaml(Path(config_path).expanduser())
        values = omit_none_values({str(name).replace("-", "_"): value for name, value in config.items()}) | values
    for name in values:
        if name not in OPTIONS:
            suggestions = get_close_matches(name, OPTIONS) or OPTIONS
            raise InputError(f"There is no option {name!r}. Try {', '.join(suggestions)}.")
    options = SearchOptions(**{name: OPTIONS[name].parse(name, value) for name, value in values.items()})
    if options.split == "random" and options.time_column is not None:
        raise InputError(
            f"{format_option('split', 'random')} contradicts {format_option('time_column', options.time_column)}. "
            "Pass one of them."
        )
    return options


def omit_none_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
