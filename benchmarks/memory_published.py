"""The dry run against figures that others measured on GPUs and published: `memory_published.py [PART OF A NAME]`.

`docs/dry.md` gives their sources.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

import zeroscope

PROGRAM = Path(__file__).with_name("memory_published_program.py")
TOLERANCES = (0.03, 0.10)
"""For allocated and for reserved memory."""


class Published(NamedTuple):
    name: str
    ranks: int
    arguments: str
    allocated: float | None
    reserved: float | None
    """Both in GiB."""
    card: str = "96GB"


FIGURES = (
    Published("Llama 3 8B, FSDP2, batch 1", 8, "llama", 41.17, 49.59),
    Published("Llama 3 8B, FSDP2, batch 1, never resharded", 8, "llama --keep", None, 62.18),
    Published("Llama 3 8B, FSDP2, batch 2", 8, "llama --batch 2", None, 82.4),
    Published("Llama 3 8B, FSDP2, batch 2", 128, "llama --batch 2", None, 67.0),
    Published("Qwen3 32B, FSDP2, batch 1", 8, "qwen", None, 81.47),
    Published("Qwen3 32B, FSDP2, batch 2", 8, "qwen --batch 2", None, 89.33),
    Published("Qwen3 32B, FSDP2, batch 4", 16, "qwen --batch 4", None, 78.48),
    Published("Qwen3 32B, FSDP2 and 8-way tensor parallel, batch 16", 32, "qwen --batch 16 --split 8", None, 43.45),
    Published("6.9B encoder, ZeRO-3, bf16", 4, "encoder", 31.38, None, "H100"),
    Published("6.9B encoder, ZeRO-3, bf16 master states", 4, "encoder-bf16", 18.93, None, "H100"),
)


def main(wanted: str = "") -> int:
    print("| Job | GPUs | Allocated, GiB | Dry run's error | Reserved, GiB | Dry run's error |\n|---|" + "--:|" * 5)
    misses = 0
    for figure in [figure for figure in FIGURES if wanted in figure.name]:
        options = {"args": figure.arguments.split(), "gpu_memory": figure.card, "steps": 3}
        trace = zeroscope.run(PROGRAM, figure.ranks, dry=True, quiet=True, **options)
        if trace.verdict.failed or trace.memory is None:
            raise SystemExit(str(trace))
        cells, counted = [figure.name, str(figure.ranks)], (trace.memory.peak_bytes, trace.memory.reserved_bytes)
        for published, ours, tolerance in zip(figure[3:5], counted, TOLERANCES, strict=True):
            error = ours / 2**30 / published - 1 if published else 0
            cells += [f"{published:g}", f"{error:+.1%}"] if published else ["", ""]
            misses += abs(error) > tolerance
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nFigures outside {TOLERANCES[0]:.0%} for allocated or {TOLERANCES[1]:.0%} for reserved: {misses}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
