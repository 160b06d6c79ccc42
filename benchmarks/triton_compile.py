"""Compile the Triton kernels for an H100, which needs no GPU: `python triton_compile.py [DEPTH ...]`.

Prints each kernel's compile time from an empty cache, its register count, and its stack size, which shows spills.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import triton
from node_speed import LEARNING_RATE, build_trainer
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from autonode.node.kernels import dispatch

H100 = GPUTarget("cuda", 90, 32)


@contextmanager
def record_variants() -> Iterator[dict[tuple[str, str], Callable]]:
    """Intercept kernel launches, and yield a dict with a compile function for each variant."""
    variants, backend = {}, make_backend(H100)

    def record_launch(kernel, *arguments, grid, warmup, **keywords) -> None:
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **keywords)
        options, *source = kernel._pack_args(backend, keywords, *bound)
        variants[kernel.__name__, str(bound[1:])] = lambda: triton.compile(
            ASTSource(kernel, *source), H100, vars(options)
        )

    with (
        mock.patch.object(JITFunction, "run", record_launch),
        mock.patch.object(dispatch, "select_backend", lambda tensor: "triton"),
    ):
        yield variants


def compile_and_report(label: str, compile_variant: Callable, directory: Path) -> None:
    started = time.perf_counter()
    compiled = compile_variant()
    seconds = time.perf_counter() - started
    (binary := directory / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    print(f"| {label} | {seconds:.1f} s | {registers} | {stack} |", flush=True)


def main() -> None:
    print("| Kernel | First needed at depth | Compile time | Registers | Stack, bytes |\n|---|---|---|---|---|")
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # as in a search
    with tempfile.TemporaryDirectory() as directory, record_variants() as variants:
        os.environ["TRITON_CACHE_DIR"] = directory
        for depth in map(int, sys.argv[1:] or (2, 6, 8)):
            known_count = len(variants)
            build_trainer((3000, 1, 8, depth, 2, 3, 256), "cpu", head="linear", embedding_dim=1).step(LEARNING_RATE)
            for (name, _), compile_variant in list(variants.items())[known_count:]:
                compile_and_report(f"`{name}` | {depth}", compile_variant, Path(directory))


if __name__ == "__main__":
    main()
