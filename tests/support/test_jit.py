"""The disk cache of the Numba kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import autonode

SCRIPT = """
from autonode.node.kernels.cpu.launcher import allocate_aligned
print(len(allocate_aligned(2)), "loaded" if allocate_aligned.stats.cache_hits else "compiled")
"""


def run_script(script=SCRIPT, **environment):
    return subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True).strip()


def test_package_copies_share_the_cache_until_a_sibling_module_changes():
    for copy in ("one", "two"):
        shutil.copytree(Path(autonode.__file__).parent, f"{copy}/autonode", ignore=shutil.ignore_patterns("*.pyc"))
    assert run_script(PYTHONPATH="one", NUMBA_CACHE_DIR="cache") == "2 compiled"
    assert run_script(PYTHONPATH="two", NUMBA_CACHE_DIR="cache") == "2 loaded"
    with Path("two/autonode/node/kernels/cpu/simd.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert run_script(PYTHONPATH="two", NUMBA_CACHE_DIR="cache") == "2 compiled"


def test_kernels_run_without_a_writable_cache_directory():
    unwritable_cache = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": f"{os.devnull}/cache",
    }
    assert (
        run_script(f"import autonode.pipeline.search, autonode.node.features{SCRIPT}", **unwritable_cache)
        == "2 compiled"
    )
