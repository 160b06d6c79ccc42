"""On a new machine, compile NODE's kernels in another process while Ray starts."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from autonode.families.registry import import_family
from autonode.node.kernels.cpu.qhadam import qhadam_update
from autonode.support.jit import is_cached
from autonode.tuning.options import SearchOptions


@contextmanager
def precompile_node(options: SearchOptions) -> Iterator[None]:
    """Compile during the block, if NODE will be fitted on this machine. A worker that needs the kernels waits."""
    if "node" not in options.families or options.address not in (None, "local") or is_cached(qhadam_update):
        yield
        return
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],  # -P: import nothing from the working directory
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # a worker that meets the same error reports it
    )
    try:
        yield
    finally:
        process.kill()  # Numba writes each kernel atomically
        process.wait()


if __name__ == "__main__":
    import_family("node").warm_up()
