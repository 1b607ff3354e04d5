"""How the cost of watching grows with the number of weights: `python benchmarks/weights.py`.

It compares a rank's processor time, which a busy machine changes little.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rows import TORCHRUN, Row

import zeroscope

PROGRAM = Path(__file__).with_name("weights_program.py")
FEW, MANY = 300, 3000
STEPS = 3


def _seconds(output: str) -> list[float]:
    if not (found := re.search(r"seconds: (.*)", output)):
        raise SystemExit(output)
    return list(map(float, found[1].split()))


def watched(*words: object) -> list[float]:
    trace = zeroscope.run(PROGRAM, 2, args=list(map(str, words)), device="cpu", quiet=True)
    return _seconds("\n".join(line.text for line in trace.run.output))


def unwatched(*words: object) -> list[float]:
    done = subprocess.run([sys.executable, *TORCHRUN, str(PROGRAM), *map(str, words)], capture_output=True, text=True)
    return _seconds(done.stdout + done.stderr)


def weights() -> Iterator[Row]:
    for system in ("ddp", "fsdp2"):  # so that the fork server learns their imports
        watched(system, 2, 1)
    few, many = (min(watched("ddp", count, STEPS)[1] for _ in range(3)) for count in (FEW, MANY))
    yield Row(f"DDP, {MANY:,} weights against {FEW}: building and {STEPS} steps", f"{many / few:.1f} times the time")
    (built, whole), (plain_built, plain_whole) = (run("fsdp2", MANY, 1) for run in (watched, unwatched))
    yield Row(
        f"FSDP2, {MANY:,} tiny weights in {MANY // 2:,} units",
        f"Building takes {built / plain_built:.2f} times unwatched; with the first step, {whole / plain_whole:.2f}",
    )


if __name__ == "__main__":
    for row in weights():
        print(row, flush=True)
