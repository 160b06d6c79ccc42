"""Neural oblivious decision ensembles. `NodeNetwork` is imported lazily: prediction needs no torch."""

from typing import Any

__all__ = ["NodeNetwork"]


def __getattr__(name: str) -> Any:
    if name != "NodeNetwork":
        raise AttributeError(f"module 'autonode.node' has no attribute {name!r}")
    from autonode.node.network import NodeNetwork

    return NodeNetwork
