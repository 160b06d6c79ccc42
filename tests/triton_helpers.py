"""Run the Triton kernels on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
from importlib import import_module

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")


def import_triton_module(name):
    """Import `autonode.node.<name>`, or skip the test if Triton is missing."""
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined
    pytest.importorskip("triton")
    return import_module(f"autonode.node.{name}")
