"""A model's text and HTML representations."""

from html import escape

from autonode.errors import escape_control_characters
from autonode.families.registry import FAMILIES
from autonode.model.base import BaseModel

_MAX_LISTED_COUNT = 10


def format_model_text(model: BaseModel) -> str:
    task = model.task
    members = ", ".join(f"{bag.family} {weight:.0%}" for weight, bag in model.members) or "constant"
    classes = "" if task.is_regression else f" classes={len(task.classes)}"
    return (
        f"<autonode.Model target={task.target!r} task={task.kind!r}{classes} metric={model.metric!r} "
        f"columns={len(model.schema.get_roles())} members=[{members}]>"
    )


def format_model_html(model: BaseModel) -> str:
    """Return a two-column table. Every value is escaped, because names and labels come from the user's data."""
    task = model.task
    fields = {"Target": task.target, "Task": task.kind, "Metric": model.metric}
    if not task.is_regression:
        fields["Classes"] = _join_truncated([repr(label) for label in task.classes])
    if task.positive_class is not None:
        fields["Positive class"] = repr(task.positive_class)
    fields["Columns"] = _join_truncated([f"{name} ({role})" for name, role in model.schema.get_roles().items()])
    members = [f"{FAMILIES[bag.family].title} {weight:.0%}" for weight, bag in model.members]
    fields["Members"] = ", ".join(members) or "constant"
    fields["Size"] = f"{model.byte_count / 1e6:.1f} MB"
    rows = "".join(
        f'<tr><th style="text-align:left">{name}</th>'
        f'<td style="text-align:left">{escape(escape_control_characters(value))}</td></tr>'
        for name, value in fields.items()
    )
    return f"<table><caption>autonode.Model</caption>{rows}</table>"


def _join_truncated(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_COUNT
    return ", ".join(items[:_MAX_LISTED_COUNT]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
