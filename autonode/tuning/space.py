"""Load and validate search spaces, whose YAML format docs/search-spaces.md describes."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from autonode.data.folds import SMALL_TABLE_ROWS
from autonode.errors import InputError
from autonode.families.base import Params
from autonode.families.registry import FAMILIES, STAGE_PARAMETERS, ParameterDomain
from autonode.support.messages import format_option

LARGE_TABLE_ROWS = 100_000
_CONFIG_LIST_KEYS = ("first", "portfolio", "starts", "small_table_starts")


@dataclass(frozen=True)
class Range:
    """A closed interval of integers or floats."""

    low: float
    high: float
    default: float
    log: bool = False
    is_integer: bool = False
    or_zero: bool = False  # zero is sampled too, which a logarithmic range cannot reach

    def __contains__(self, value: Any) -> bool:
        return self.low <= value <= self.high or (self.or_zero and value == 0)


@dataclass(frozen=True)
class Choice:
    """A categorical parameter. A fixed value is a single choice."""

    choices: tuple[Any, ...]
    default: Any

    def __contains__(self, value: Any) -> bool:
        return value in self.choices


@dataclass(frozen=True)
class FamilySpace:
    """A family's parameters, and its initial configurations as overrides of their defaults."""

    parameters: dict[str, Range | Choice]
    additional_configs: list[Params]  # `starts` in YAML
    large_table_config: Params  # `large_table`: replaces the default configuration from `LARGE_TABLE_ROWS` rows
    priority_configs: list[Params]  # `first`: these run before the default configuration
    small_table_configs: list[Params]  # `small_table_starts`
    portfolio_configs: list[Params]  # `portfolio`: these too, except on a large table

    @property
    def defaults(self) -> Params:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    def get_priority_configs(self) -> list[Params]:
        return [self.defaults | overrides for overrides in self.priority_configs]

    def get_initial_configs(self, row_count: int) -> list[Params]:
        """Return the configurations that run before any is sampled, in order."""
        if row_count >= LARGE_TABLE_ROWS:
            early_configs = [self.large_table_config, *self.portfolio_configs]
        else:
            early_configs = [*self.portfolio_configs, {}]
        if row_count < SMALL_TABLE_ROWS:
            later_configs = self.small_table_configs + self.additional_configs
        else:
            later_configs = self.additional_configs + self.small_table_configs
        return [self.defaults | overrides for overrides in [*self.priority_configs, *early_configs, *later_configs]]

    def fix_parameter(self, name: str) -> "FamilySpace":
        """Return a copy in which parameter `name` is fixed at its default."""
        default = self.parameters[name].default
        return replace(
            self,
            parameters=self.parameters | {name: Choice((default,), default)},
            additional_configs=[config | {name: default} for config in self.additional_configs],
            large_table_config=self.large_table_config | {name: default},
            priority_configs=[config | {name: default} for config in self.priority_configs],
            portfolio_configs=[config | {name: default} for config in self.portfolio_configs],
            small_table_configs=[config | {name: default} for config in self.small_table_configs],
        )

    def to_yaml_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if isinstance(parameter, Range):
                data[name] = {
                    "low": parameter.low,
                    "high": parameter.high,
                    "default": parameter.default,
                    "log": parameter.log,
                    "or_zero": parameter.or_zero,
                }
            else:
                entry = {"choices": list(parameter.choices), "default": parameter.default}
                data[name] = entry if len(parameter.choices) > 1 else parameter.default
        config_lists = {
            "first": self.priority_configs,
            "portfolio": self.portfolio_configs,
            "starts": self.additional_configs,
            "small_table_starts": self.small_table_configs,
        }
        return data | config_lists | {"large_table": self.large_table_config}


SearchSpace = dict[str, FamilySpace]


def load_space(name_or_file: str | os.PathLike = "default") -> SearchSpace:
    """Return the space of every family, from a built-in space's name or a YAML file.

    A family that the file omits keeps its default space. In a family that it lists, an omitted parameter is fixed at
    its default.

    Raises:
        InputError: If the file is missing or invalid.
    """
    space = _parse_space_file(get_builtin_space_directory() / "default.yaml", {})
    if name_or_file == "default":
        return space
    return space | _parse_space_file(_resolve_space_path(os.fspath(name_or_file)), space)


def read_yaml(path: Path) -> dict[Any, Any]:
    """Return the mapping in a YAML file, or raise `InputError`."""
    try:
        data = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path} as YAML: {' '.join(str(error).split())}") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} should hold a YAML mapping of names to settings.")
    return data


def get_builtin_space_directory() -> Path:
    wheel_directory = Path(str(resources.files("autonode"))) / "_search_spaces"
    return wheel_directory if wheel_directory.is_dir() else wheel_directory.parent.parent / "search_spaces"


def _resolve_space_path(name: str) -> Path:
    builtin_paths = {path.stem: path for path in sorted(get_builtin_space_directory().glob("*.yaml"))}
    if not (path := builtin_paths.get(name, Path(name))).is_file():
        raise InputError(f"{format_option('space', name)} is neither a file nor one of {', '.join(builtin_paths)}.")
    return path


def _parse_space_file(path: Path, base: SearchSpace) -> SearchSpace:
    space = {}
    for name, entries in read_yaml(path).items():
        if name not in FAMILIES:
            raise InputError(f"{path}: {name!r} is not a family. The top-level keys are {', '.join(FAMILIES)}.")
        if not isinstance(entries, dict):
            raise InputError(f"{path}: {name} should map parameter names to values, ranges or choices.")
        space[name] = _parse_family(name, entries, base[name].defaults if base else {}, f"{path}: {name}")
    return space


def _parse_family(name: str, entries: dict[Any, Any], defaults: Params, location: str) -> FamilySpace:
    domains = FAMILIES[name].parameters | STAGE_PARAMETERS
    config_lists = [entries.pop(key, []) for key in _CONFIG_LIST_KEYS] + [[entries.pop("large_table", {})]]
    if not all(
        isinstance(configs, list) and all(isinstance(config, dict) for config in configs) for configs in config_lists
    ):
        raise InputError(
            f"{location}: {', '.join(_CONFIG_LIST_KEYS)} should be lists of mappings, and large_table one."
        )
    for key in [*entries, *(key for configs in config_lists for config in configs for key in config)]:
        if key not in domains:
            raise InputError(f"{location} has no parameter {key!r}. It has {', '.join(domains)}.")
    parameters = {
        key: _parse_parameter(entry, domains[key], f"{location}.{key}") for key, entry in (defaults | entries).items()
    }

    def parse_config(config: Params) -> Params:
        config = {key: _parse_value(value, domains[key], f"{location}.starts.{key}") for key, value in config.items()}
        for key, value in config.items():
            if key not in parameters or value not in parameters[key]:
                raise InputError(
                    f"{location} has an initial configuration with {key}: {value!r}, which is outside the space."
                )
        return config

    priority, portfolio, additional, small_table, [large_table] = ([*map(parse_config, each)] for each in config_lists)
    return FamilySpace(
        parameters,
        additional_configs=additional,
        large_table_config=large_table,
        priority_configs=priority,
        small_table_configs=small_table,
        portfolio_configs=portfolio,
    )


def _parse_parameter(entry: Any, domain: ParameterDomain, location: str) -> Range | Choice:
    if not isinstance(entry, dict):
        entry = {"choices": entry if isinstance(entry, list) else [entry]}
    allowed_keys = ["choices", "default"] if "choices" in entry else ["low", "high", "default", "log", "or_zero"]
    if unknown_keys := [key for key in entry if key not in allowed_keys]:
        raise InputError(f"{location} has the unknown key {unknown_keys[0]!r}. Give low and high, or choices.")
    parameter = (_parse_choice if "choices" in entry else _parse_range)(entry, domain, location)
    if parameter.default not in parameter:
        raise InputError(f"{location} has the default {parameter.default!r}, which is outside its own values.")
    return parameter


def _parse_choice(entry: dict[str, Any], domain: ParameterDomain, location: str) -> Choice:
    if not isinstance(entry["choices"], list) or not entry["choices"]:
        raise InputError(f"{location} needs a list of at least one choice.")
    choices = tuple(_parse_value(value, domain, location) for value in entry["choices"])
    return Choice(choices, _parse_value(entry.get("default", choices[0]), domain, location))


def _parse_range(entry: dict[str, Any], domain: ParameterDomain, location: str) -> Range:
    if not {"low", "high"} <= entry.keys() or domain.value_type not in (int, float):
        raise InputError(f"{location} needs choices or, if it is a number, both low and high.")
    low, high = (_parse_value(entry[key], domain, location) for key in ("low", "high"))
    log, or_zero = (
        _parse_value(entry.get(key, False), ParameterDomain(bool), f"{location}.{key}") for key in ("log", "or_zero")
    )
    if low > high or (log and low <= 0) or (or_zero and 0 not in domain):
        raise InputError(
            f"{location} needs low <= high, low above 0 with log, and a parameter that may be 0 with or_zero."
        )
    midpoint = domain.value_type((low * high) ** 0.5 if log else (low + high) / 2)
    default = _parse_value(entry.get("default", min(max(midpoint, low), high)), domain, location)
    return Range(low, high, default, log, domain.value_type is int, or_zero)


def _parse_value(value: Any, domain: ParameterDomain, location: str) -> Any:
    if isinstance(value, str) and domain.value_type is float:
        with suppress(ValueError):
            value = float(value)  # YAML parses 1e-3 as a string
    if value not in domain:
        raise InputError(f"{location} should be {domain}, not {value!r}.")
    return domain.value_type(value)
