"""Format numbers and model names alike in the terminal, the report and the summary's messages."""

import math

from autonode.families.registry import FAMILIES


def get_model_title(name: str) -> str:
    """Return the display name of a family, or of "ensemble", "constant" or "naive"."""
    if name == "naive":
        return "Naive forecast"
    return FAMILIES[name].title if name in FAMILIES else name.capitalize()


def format_number(value: float | None) -> str:
    """Return four significant digits, all integer digits from 10,000 to 1e12, or a dash for None and NaN."""
    if value is None or math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")
