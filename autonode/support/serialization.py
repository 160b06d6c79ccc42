"""Explicit mappings between the keys of a saved format and the fields of a class."""

import inspect
from collections.abc import Mapping
from typing import Any


class Serializer[T]:
    """Convert a dataclass or a named tuple to and from a flat record whose keys are part of a saved format.

    Every field must be listed, so adding or renaming one fails at import and cannot change a format unnoticed.

    Args:
        record_type: The class to convert.
        *keys: Saved keys whose field has the same name.
        **fields_by_key: The other saved keys, each with the name of its field.
    """

    def __init__(self, record_type: type[T], /, *keys: str, **fields_by_key: str) -> None:
        self._record_type = record_type
        self._fields_by_key = {key: key for key in keys} | fields_by_key
        if mismatched := inspect.signature(record_type).parameters.keys() ^ self._fields_by_key.values():
            raise TypeError(f"The serializer of {record_type.__name__} and its fields differ in {sorted(mismatched)}.")

    @property
    def keys(self) -> list[str]:
        return list(self._fields_by_key)

    def serialize(self, instance: T) -> dict[str, Any]:
        """Return the fields by their saved keys. Values are not copied."""
        return {key: getattr(instance, field) for key, field in self._fields_by_key.items()}

    def deserialize(self, record: Mapping[str, Any]) -> T:
        """Build an instance. A key that an earlier format lacks takes its field's default.

        Raises:
            KeyError: If `record` has an unknown key.
            TypeError: If `record` lacks a key whose field has no default.
        """
        return self._record_type(**{self._fields_by_key[key]: value for key, value in record.items()})
