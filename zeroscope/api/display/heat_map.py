"""A peeked weight as HTML: its statistics, and a heat map with the borders between the ranks' shards."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WIDTH, _HEIGHT, _MARGIN = 520, 220, 52
_BLUE, _WHITE, _RED = (33, 102, 172), (247, 247, 247), (178, 24, 43)
_NOT_FINITE, _ABSENT = (255, 200, 0), (150, 150, 150)
_CELL = "padding:1px 14px 1px 0;text-align:left;border:none"


class Sample(NamedTuple):
    title: str
    selection: tuple[range, ...]
    values: NDArray[Any]
    owners: NDArray[np.int16]
    """The rank that holds each value, or -1."""


def _png(pixels: NDArray[np.uint8]) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _colours(values: NDArray[Any], owners: NDArray[np.int16]) -> tuple[NDArray[np.uint8], float]:
    finite = np.isfinite(values)
    limit = float(np.abs(values[finite]).max(initial=0)) or 1.0
    scaled = np.where(finite, values, 0) / limit
    pixels = np.stack([np.interp(scaled, (-1, 0, 1), stops) for stops in zip(_BLUE, _WHITE, _RED, strict=True)], -1)
    pixels[~finite], pixels[owners < 0] = _NOT_FINITE, _ABSENT
    return pixels.astype(np.uint8), limit


def _picture(sample: Sample, inline: bool) -> str:
    rows = len(sample.values) if sample.values.ndim > 1 else 1
    values, owners = np.real(sample.values).astype(float).reshape(rows, -1), sample.owners.reshape(rows, -1)
    pixels, limit = _colours(values, owners)
    height = min(_HEIGHT, 28 * rows)
    x, y = _WIDTH / values.shape[1], height / rows
    borders = [f"M{c * x:.1f} {(r + 1) * y:.1f}h{x:.1f}" for r, c in np.argwhere(owners[1:] != owners[:-1])]
    borders += [f"M{(c + 1) * x:.1f} {r * y:.1f}v{y:.1f}" for r, c in np.argwhere(owners[:, 1:] != owners[:, :-1])]
    names = []
    for rank in np.unique(owners[owners >= 0])[:16]:
        r, c = np.argwhere(owners == rank).mean(axis=0) + 0.5
        names.append(f'<text x="{c * x:.0f}" y="{r * y + 4:.0f}">rank {rank}</text>')
    ticks = []
    if rows > 1:
        first, last = sample.selection[0][0], sample.selection[0][-1]
        ticks = [f'<text x="-6" y="{at}" text-anchor="end">{row}</text>' for row, at in ((first, 10), (last, height))]
    if sample.values.ndim in (1, 2):
        first, last = sample.selection[-1][0], sample.selection[-1][-1]
        ticks += [f'<text x="0" y="{height + 14}">{first}</text>']
        ticks += [f'<text x="{_WIDTH}" y="{height + 14}" text-anchor="end">{last}</text>']
    sampled = "; an even sample" if any(abs(axis.step) > 1 for axis in sample.selection) else ""
    odd = "; yellow is not finite" if not np.isfinite(values).all() else ""
    key = f"blue {-limit:.3g} to red {limit:.3g}{odd}{sampled}"
    label, width = f"Heat map of {escape(sample.title)}: {key}", _WIDTH + _MARGIN + 2
    # An image cannot know the page's colours, so it takes a grey that shows on light and on dark.
    style = "max-width:100%;font-size:11px" + ("" if inline else ";color:#808080;font-family:sans-serif")
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{label}" width="{width}" '
        f'viewBox="{-_MARGIN} -2 {width} {height + 20}" style="{style}">'
        f'<image width="{_WIDTH}" height="{height}" preserveAspectRatio="none" style="image-rendering:pixelated" '
        f'href="data:image/png;base64,{_png(pixels)}"/>'
        f'<path class="shard-borders" d="{"".join(borders)}" stroke="#000" stroke-width="2" fill="none"/>'
        '<g text-anchor="middle" font-weight="600" font-size="12" fill="#000" stroke="#fff" stroke-width="4" '
        f'stroke-linejoin="round" paint-order="stroke">{"".join(names)}</g><g fill="currentColor">{"".join(ticks)}'
        f'<text x="{_WIDTH // 2}" y="{height + 14}" text-anchor="middle">{key}</text></g></svg>'
    )
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return svg if inline else f'<img alt="{label}" width="{width}" src="{source}">'


def render(sample: Sample, table: Iterable[Iterable[str]], inline: bool) -> str:
    """A saved notebook cannot have its picture `inline`: GitHub strips SVG, as Jupyter does until it is trusted."""
    rows = "".join(
        "<tr>" + "".join(f'<td style="{_CELL}">{escape(cell)}</td>' for cell in row) + "</tr>" for row in table
    )
    picture = _picture(sample, inline) if sample.values.size else ""
    return (
        f'<div class="zeroscope-peek" style="line-height:1.5"><b>{escape(sample.title)}</b>'
        f'<table style="margin:2px 0 6px">{rows}</table>{picture}</div>'
    )
