"""The Numba decorator of every CPU kernel, and a disk cache that is keyed by source content."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching

_THIS_FILE = Path(__file__)
_PACKAGE_DIRECTORY = _THIS_FILE.parents[1]


def jit_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a `numba.njit` decorator for a kernel that releases the GIL.

    The kernel is cached on disk unless no cache directory is writable, as in a read-only container.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        with suppress(RuntimeError):
            return numba.njit(cache=True, nogil=True, **options)(function)
        return numba.njit(nogil=True, **options)(function)

    return decorate


@cache
def _hash_directory(directory: Path) -> str:
    """Return the cache key of the kernels in `directory`. They may use helpers and constants only from there."""
    paths = [_THIS_FILE, *sorted(directory.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:24]


def _make_content_locator(base_locator: Any) -> type:
    """Subclass a Numba cache locator so that it keys autonode's kernels by `_hash_directory`.

    Numba keys its cache by the kernel's path and its own file's timestamp. It would recompile for each download of a
    logged model, which includes this code, and would miss a change to a helper in another file.
    """

    class ContentLocator(base_locator):
        @classmethod
        def from_function(cls, function: Callable[..., Any], file: str) -> Any:
            return super().from_function(function, file) if Path(file).is_relative_to(_PACKAGE_DIRECTORY) else None

        @classmethod
        def get_suitable_cache_subpath(cls, file: str) -> str:
            return f"autonode/{_hash_directory(Path(file).parent)}"

        def get_source_stamp(self) -> str:
            return "unchanged"  # changed source has a different cache subpath

    return ContentLocator


caching.CacheImpl._locator_classes[:0] = map(
    _make_content_locator, (caching.UserProvidedCacheLocator, caching.UserWideCacheLocator)
)


def is_cached(kernel: Any) -> bool:
    """Return False if `kernel` has a disk cache and has never been compiled into it."""
    directory = kernel.stats.cache_path
    return directory is None or any(Path(directory).glob(f"*.{kernel.__name__}-*.nbi"))


def lock_compilation(last_kernel: Any) -> AbstractContextManager[object]:
    """Make processes take turns at a group of kernels, so that one compiles them and the others load them.

    Args:
        last_kernel: The kernel of the group that is compiled last. Once it is cached, nothing waits.
    """
    from filelock import FileLock  # prediction imports this module, and a logged model does not require filelock

    return nullcontext() if is_cached(last_kernel) else FileLock(Path(last_kernel.stats.cache_path, "compile.lock"))
