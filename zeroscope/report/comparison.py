"""How two runs differ, for a terminal or a script."""

from __future__ import annotations

import json
from typing import Final

from zeroscope.analysis.compare import Differences, Divergence, Setting
from zeroscope.formatting import counted
from zeroscope.report.json import in_full
from zeroscope.report.pieces.terminal import Styler, shorten

_MOST_ROWS: Final = 40


def _table(settings: tuple[Setting, ...], styler: Styler) -> list[str]:
    if not settings:
        return ["  the same"]
    rows = [("", "A", "B")]
    for setting in sorted(settings, key=lambda setting: setting.first is None or setting.second is None)[:_MOST_ROWS]:
        first, second = (
            shorten("(not set)" if value is None else value, 30) for value in (setting.first, setting.second)
        )
        rows.append((shorten(setting.name, 70), first, second))
    names, firsts = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [
        styler.paint(f"  {name:<{names}}  {first:<{firsts}}  {second}", "" if name else "dim")
        for name, first, second in rows
    ]
    if len(settings) > _MOST_ROWS:
        lines.append(f"  and {len(settings) - _MOST_ROWS:,} more: see --format json")
    return lines


def _findings(differences: Differences, styler: Styler) -> list[str]:
    lines = []
    groups = (
        ("gone", "good", differences.gone),
        ("new", "error", differences.new),
        ("in both", "warning", differences.kept),
    )
    for word, style, findings in groups:
        for finding in findings[:_MOST_ROWS]:
            where = f" ({finding.site.place})" if finding.site else ""
            lines += styler.hang(f"  {word:<9}", f"{finding.severity}[{finding.kind}]: {finding.title}{where}", style)
        if len(findings) > _MOST_ROWS:
            lines.append(f"  {word:<9}and {len(findings) - _MOST_ROWS:,} more")
    return lines or ["  none in either run"]


def _divergence(found: Divergence, styler: Styler) -> list[str]:
    module = f"`{found.module}` in `{found.model}`" if found.module else f"`{found.model}`"
    what = f"the weight `{found.weight}` of `{found.model}`" if found.weight else f"the output of {module}"
    what = f"the gradient of {what.removeprefix('the weight ')}" if found.gradient else what
    first, second = (
        f"{norm:.6g}" if finite else "not finite" for norm, finite in zip(found.norms, found.finite, strict=True)
    )
    apart = f"; they differ by about {found.difference * 100:.3g}% of that" if all(found.finite) else ""
    return [
        *styler.hang("  first difference  ", f"{what}, in step {found.step} on rank {found.rank}", "error", "bold"),
        *styler.hang("  norm              ", f"{first} in A and {second} in B{apart}", "dim"),
        *styler.hang("  before it         ", f"{counted(found.agreed, 'tensor')} on that rank agreed", "dim"),
    ]


def render(differences: Differences, sides: tuple[str, str], color: bool = False, width: int = 100) -> str:
    """`sides` say in a line what A and B are."""
    styler = Styler(color, width)
    values = _divergence(differences.divergence, styler) if differences.divergence else []
    if differences.compared and not values:
        values = [
            styler.paint(
                f"  equal up to rounding in all {differences.compared:,} weights, outputs and gradients", "good"
            )
        ]
    values += [line for caution in differences.cautions for line in styler.hang("  ", caution)]
    blocks = [
        [*styler.hang("A  ", sides[0], "bold"), *styler.hang("B  ", sides[1], "bold")],
        [styler.paint("settings", "bold"), *_table(differences.settings, styler)],
        [styler.paint("findings", "bold"), *_findings(differences, styler)],
        [styler.paint("values", "bold"), *values],
    ]
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def render_json(differences: Differences) -> str:
    return json.dumps(in_full(differences), indent=2) + "\n"
