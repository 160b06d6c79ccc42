from dataclasses import dataclass

import pytest

from autonode.support.serialization import Serializer


@dataclass
class Point:
    row_index: int
    weight: float = 1.0


def test_a_renamed_field_keeps_its_saved_key():
    serializer = Serializer(Point, "weight", row="row_index")
    assert serializer.serialize(Point(3, 0.5)) == {"row": 3, "weight": 0.5}
    assert serializer.deserialize({"row": 3}) == Point(3)
    with pytest.raises(KeyError, match="row_index"):
        serializer.deserialize({"row_index": 3})


@pytest.mark.parametrize("keys", [("row_index",), ("row", "weight")])
def test_a_field_without_a_key_is_rejected(keys):
    with pytest.raises(TypeError, match="Point"):
        Serializer(Point, *keys)
