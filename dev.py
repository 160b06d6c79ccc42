"""Work in a checkout with only the Python in `.python-version`: `python3 dev.py example | test | lint | docs`.

The first call creates `.venv`. Further arguments go to `autonode search` or to pytest.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VERSION = (ROOT / ".python-version").read_text().strip()
ENVIRONMENT = ROOT / ".venv"
PYTHON = str(ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
COMMANDS = {
    "example": [
        ["examples/make_table.py", "examples/churn.parquet"],
        ["-m", "autonode", "search", "examples/churn.parquet", "--time", "45"],
    ],
    "test": [["-m", "pytest", "--numprocesses", "2", "--dist", "loadfile"]],
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    "docs": [["tools/generate_api_docs.py"]],
}


def run_python(*arguments: str) -> None:
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def create_environment() -> None:
    """Create `.venv`, or replace one that another Python version created."""
    config_path = ENVIRONMENT / "pyvenv.cfg"
    if config_path.exists() and f"version = {VERSION}." in config_path.read_text() and Path(PYTHON).exists():
        return
    python = sys.executable if sys.version.startswith(f"{VERSION}.") else shutil.which(f"python{VERSION}")
    if not python or subprocess.call([python, "-m", "venv", "--clear", ENVIRONMENT], cwd=ROOT):
        sys.exit(f"autonode needs Python {VERSION}, with its venv module. Install it as python{VERSION}.")


def install_project() -> None:
    """Install the project, unless `.venv` already matches pyproject.toml and constraints.txt."""
    digest = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")))
    stamp = ENVIRONMENT / "installed"
    if stamp.exists() and stamp.read_text() == f"{ROOT} {digest.hexdigest()}":
        return
    print("Installing into .venv. This takes a few minutes, once.", flush=True)
    run_python("-m", "pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", ".[dev]")
    stamp.write_text(f"{ROOT} {digest.hexdigest()}")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    create_environment()
    install_project()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the search, which needs time to save
    *setup_steps, final_step = COMMANDS[sys.argv[1]]
    for arguments in [*setup_steps, final_step + sys.argv[2:]]:
        run_python(*arguments)
    if sys.argv[1] == "example":
        print("To run those commands, first activate the environment: . .venv/bin/activate")


if __name__ == "__main__":
    main()
