"""Generate docs/api.md from the signatures and docstrings of autonode's public names: `python3 dev.py docs`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from annotationlib import Format

import autonode

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# Python API reference

Generated from the docstrings by `python3 dev.py docs`. [Commands](commands.md#python) has examples, and
[NODE](node.md) documents `autonode.node.NodeNetwork`.

In the signatures, `PathLike` is a string or a path, `Duration` is seconds or text such as `"10m"`, `TableLike` is any
[source](data.md#sources), and `ArrayLike` is a list, an array, a Series or a one-column table."""
# Each public name in the page's order, with its documented members.
MEMBERS = {
    "search": "",
    "resume": "",
    "load": "",
    "compare": "",
    "SearchResult": "score leaderboard trials",
    "Model": "classes positive_class predict predict_proba predict_interval predict_quantiles predict_density "
    "predict_batches evaluate save",
    "NodeClassifier": "fit predict predict_proba",
    "NodeRegressor": "",
    "AutoNodeClassifier": "",
    "AutoNodeRegressor": "",
    "AutonodeError": "",
    "InputError": "",
    "SearchError": "",
    "AutonodeWarning": "",
}
TABLE_HEADINGS = {"Args": "Parameter", "Attributes": "Attribute", "Raises": "Raises"}
MAX_SIGNATURE_WIDTH = 100


def render_reference() -> str:
    if undocumented := set(autonode.__all__) - MEMBERS.keys():
        raise ValueError(f"Add {sorted(undocumented)} to MEMBERS.")
    blocks, name_by_docstring = [INTRODUCTION], {}
    for name, members in MEMBERS.items():
        value = getattr(autonode, name)
        blocks.append(f"## {name}")
        if (first_name := name_by_docstring.setdefault(value.__doc__, name)) != name:
            blocks.append(
                f"The regression counterpart of [`{first_name}`](#{first_name.lower()}), with its parameters."
            )
            continue
        blocks += render_object(f"autonode.{name}", value)
        if hasattr(value, "fit") and not members:
            blocks.append("Its methods are those of [`NodeClassifier`](#nodeclassifier).")
        for member in members.split():
            blocks += [f"### {name}.{member}", *render_object(member, getattr(value, member))]
    return "\n\n".join(blocks) + "\n"


def render_object(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value) or hasattr(value, "fit"):  # users construct no other class
        signature = inspect.signature(value, annotation_format=Format.STRING)
        signature = signature.replace(
            parameters=[each for each in signature.parameters.values() if each.name != "self"]
        )
        if inspect.isclass(value):
            signature = signature.replace(return_annotation=inspect.Signature.empty)
        # Not "python", which marks the blocks that the tests run.
        yield f"```py\n{name}{signature.format(max_width=MAX_SIGNATURE_WIDTH, quote_annotation_strings=False)}\n```"
    elif inspect.isclass(value) and issubclass(value, BaseException):
        yield f"A subclass of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    yield from map(render_paragraph, filter(None, (inspect.getdoc(value) or "").split("\n\n")))


def render_paragraph(paragraph: str) -> str:
    """Convert a Google-style docstring section to Markdown, and return other text unchanged."""
    if not (match := re.fullmatch(r"(\w+):\n(.*)", paragraph, re.DOTALL)):
        return paragraph
    section, body = match[1], textwrap.dedent(match[2])
    if section not in TABLE_HEADINGS:
        return f"**{section}:** {body}"
    entries = (" ".join(entry.split()).replace("|", r"\|").split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
    rows = [f"| `{name}` | {description} |" for name, description in entries]
    return "\n".join([f"| {TABLE_HEADINGS[section]} | Description |", "|---|---|", *rows])


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
