"""Fills the marked parts of docs/findings.md and docs/errors.md with the text that `zeroscope explain` shows."""

from __future__ import annotations

import re
from pathlib import Path

from zeroscope.analysis.rules.registry import KINDS

DOCS = Path(__file__).parents[1] / "docs"
PART = re.compile(r"(<!-- (\w+): written by scripts/findings_pages\.py -->\n).*?(<!-- end -->)", re.S)


def parts() -> dict[str, str]:
    causes: dict[str, list[str]] = {}
    for doc in KINDS.values():
        for message in doc.messages:
            causes.setdefault(message, []).append(f"[`{doc.name}`](findings.md#{doc.name})")
    kinds = [f"| [`{one.name}`](#{one.name}) | {one.summary} |" for one in KINDS.values()]
    messages = [f"| `{message}` | {', '.join(causes[message])} |" for message in sorted(causes, key=str.lower)]
    lessons = [
        f"## {one.name}\n\n{one.explanation}\n\n"
        f"Wrong:\n\n```python\n{one.wrong}\n```\n\nRight:\n\n```python\n{one.right}\n```"
        for one in KINDS.values()
    ]
    return {
        "kinds": "\n".join(["| Kind | What happened |", "|---|---|", *kinds]),
        "messages": "\n".join(["| Message | Possible causes |", "|---|---|", *messages]),
        "lessons": "\n\n".join(lessons),
    }


def pages() -> dict[Path, str]:
    text = parts()
    return {
        path: PART.sub(lambda part: f"{part[1]}\n{text[part[2]]}\n\n{part[3]}", path.read_text())
        for path in (DOCS / "findings.md", DOCS / "errors.md")
    }


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
