"""Measures every row of docs/performance.md beside its peers, and prints that table. Run it on an idle machine."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import overhead
import rehearse
import scale
import start
import verify
import viewer
import weights
from rows import Row

PARTS = ("start", "overhead", "weights", "verify", "rehearse", "page", "scale")


def measure(options: argparse.Namespace) -> Iterator[Row]:
    parts = options.only or PARTS
    if "start" in parts:
        yield from start.runs(options.rounds, options.cell)
        yield from verify.small()
        yield from start.imports(options.rounds)
    if "overhead" in parts:
        yield from overhead.overhead(options.rounds, options.steps.absolute())
    if "weights" in parts:
        yield from weights.weights()
    if "verify" in parts:
        yield from verify.weights()
        yield from verify.model()
        yield from verify.fix()
    if "rehearse" in parts:
        yield from rehearse.rehearsals(options.rounds)
    if "page" in parts:
        yield viewer.dry_page()
    for table in (scale.steps, scale.events, scale.ranks) if "scale" in parts else ():
        with tempfile.TemporaryDirectory() as folder:
            yield table(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="measure this part alone (repeatable)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cell", type=Path, help="another program to run again; it prints `result: VALUE`")
    parser.add_argument("--steps", type=Path, default=overhead.PROGRAM, help="another program like step_program.py")
    options, rows = parser.parse_args(), []
    with contextlib.redirect_stdout(sys.stderr):  # The details come as they are measured.
        for row in measure(options):
            rows.append(row)
            print(row, flush=True)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "deepspeed", "transformers"))
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {libraries}\n")
    print("| What | Result | Peers |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
