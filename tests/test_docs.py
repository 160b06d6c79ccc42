"""The manual's commands and Python blocks run as they are written, on small tables and without Ray."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import write_quick_space
from tables import make_frame, make_soft_label_frame

from autonode.cli import _build_parser, main
from autonode.tuning.options import omit_none_values, parse_options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)


@pytest.fixture
def tables(without_ray, monkeypatch):
    """Write the files that the pages read, and return the variables that they use."""
    frame = make_frame(rows=400).rename(columns={"y": "churned"})
    houses = make_frame("regression", 400).rename(columns={"y": "price"})
    ratings = make_soft_label_frame(400).rename(columns={"a": "bad", "b": "fair", "c": "good"})
    files = dict.fromkeys(["data", "new", "test"], frame) | {"houses": houses, "ratings": ratings}
    for name, table in (files | {"measured": houses.assign(price_error=np.linspace(1, 9, 400))}).items():
        table.to_parquet(f"{name}.parquet")

    runpy.run_path(str(ROOT / "examples/make_table.py"))["make_table"](500).to_parquet("churn.parquet")

    def parse_quick_options(arguments):
        limits = {"trials": 2, "space": write_quick_space()}
        return parse_options({"families": "node,lightgbm"} | omit_none_values(arguments) | limits)

    for module in ("search", "resume"):
        monkeypatch.setattr(f"autonode.pipeline.{module}.parse_options", parse_quick_options)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    return {"frame": frame, "new_rows": frame[:50], "houses": houses}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_pages_examples_run(page, tables, request):
    if page.name == "tutorial.md":  # the other pages cover MLflow and the charts
        request.getfixturevalue("without_services")
    for language, block in CODE_BLOCK.findall(page.read_text()):
        if language == "python":
            exec(block, tables)
            continue
        for argv in (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()):
            if argv[:2] == ["autonode", "ui"] or "--address" in argv:  # servers, which have their own tests
                assert _build_parser().parse_args(argv[1:]).command
            elif argv[:1] == ["autonode"]:
                assert main(argv[1:]) in ((0, 3) if argv[1] == "compare" else (0,)), argv
            elif argv[:1] in (["python"], ["python3"]):
                assert (ROOT / argv[1]).is_file()


def test_every_link_resolves_to_a_file_and_a_heading():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_every_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = _build_parser()._subparsers._group_actions[0].choices.values()
    assert {flag for each in commands for flag in each._option_string_actions if flag not in manual} <= {"-h"}


def test_the_api_reference_matches_the_docstrings():
    expected = runpy.run_path(str(ROOT / "tools/generate_api_docs.py"))["render_reference"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == expected, "Run: python3 dev.py docs"
