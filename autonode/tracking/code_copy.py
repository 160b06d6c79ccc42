"""Copy autonode's source into a logged model, under a package name of its own.

MLflow leaves a loaded model's code on `sys.path`. Under the name `autonode`, the first model's copy would serve every
later model of the process, so the copy's name includes a hash of its content.
"""

import hashlib
import re
from functools import cache
from pathlib import Path

import autonode

# The package's name in an import statement, or at the start of a module path in a string.
_IMPORTED_NAME = re.compile(rb'(?m)(^\s*from |")autonode(?=\.\w| import )')
# Prediction imports none of these. Each file takes time to log, on a remote store a request.
_OMITTED_PATHS = (
    *("tuning/", "report/", "tracking/", "export/", "execution/", "pipeline/", "estimators/", "api.py", "cli.py"),
    *("__main__.py", "node/training/", "node/kernels/gpu/"),
)


def copy_package(directory: Path) -> Path:
    """Write the renamed package into `directory`, and return its path."""
    name, sources = _read_renamed_sources()
    for parent in {path.parent for path in sources}:
        (directory / name / parent).mkdir(parents=True, exist_ok=True)
    for path, source in sources.items():
        (directory / name / path).write_bytes(source)
    return directory / name


@cache
def _read_renamed_sources() -> tuple[str, dict[Path, bytes]]:
    root = Path(autonode.__file__).parent
    paths = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    sources = {path: (root / path).read_bytes() for path in paths if not path.as_posix().startswith(_OMITTED_PATHS)}
    name = f"autonode_{hashlib.sha256(b''.join(sources.values())).hexdigest()[:12]}"
    return name, {path: _IMPORTED_NAME.sub(rb"\1" + name.encode(), source) for path, source in sources.items()}
