"""Step time when watched, as a ratio to unwatched: `python benchmarks/overhead.py [ROUNDS]`.

Each pair runs at the same time, on 2 ranks each, as two runs one after the other can differ by a fifth.
"""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = str(Path(__file__).with_name("step_program.py"))
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "2",
    PROGRAM,
]
WATCHERS = {
    "zeroscope": (["-m", "zeroscope", "run", "-n", "2", PROGRAM], []),
    "`torch.profiler` with shapes and stacks": (TORCHRUN, ["--profile"]),
}


def ratio(size: str, launcher: list[str], flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as gate:
        commands = ([sys.executable, *launcher, size, gate, *flags], [sys.executable, *TORCHRUN, size, gate])
        runs = [subprocess.Popen(one, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for one in commands]
        outputs = [run.communicate()[0] for run in runs]
    times = [re.search(r"step_ms: ([\d.]+)", output) for output in outputs]
    if times[0] is None or times[1] is None:
        raise SystemExit("\n".join(outputs))
    return float(times[0][1]) / float(times[1][1])


def main() -> None:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    print("| Model | Watched by | Step time against unwatched | Rounds |\n|---|---|---|---|")
    for size in ("small", "tiny"):
        for name, (launcher, flags) in WATCHERS.items():
            ratios = [ratio(size, launcher, flags) for _ in range(1 if flags else rounds)]
            each = ", ".join(f"{one:.2f}" for one in ratios)
            print(f"| {size} | {name} | {statistics.median(ratios):.2f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
