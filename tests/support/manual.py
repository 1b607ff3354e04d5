"""Reads the examples out of the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)


def commands(page):
    """The commands of the terminal session that a page opens with, as one script."""
    return "\n".join(re.findall(r"^\$ (.*)", examples(page, "console")[0], re.M))
