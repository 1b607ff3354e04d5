"""What a dry run of a 70B job costs on 8 and on 1,024 ranks: `dry.py [SCRIPT [ARGS]]`.

Processor time and resident memory are summed over the command and all its processes, five times a second.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

PROGRAM = Path(__file__).with_name("dry_program.py")


def measure(ranks: int, program: list[str]) -> tuple[float, float, int]:
    """Seconds on the clock and of the processor, and the most bytes."""
    words = [sys.executable, "-m", "zeroscope", "run", "--dry", "-n", str(ranks), *program]
    began, command = time.monotonic(), psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    spent: dict[int, float] = {}
    most = 0
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [command, *command.children(recursive=True)]
            spent |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
            most = max(most, sum(process.memory_info().rss for process in processes))
        time.sleep(0.2)
    if command.returncode:
        raise SystemExit(f"`{' '.join(words)}` failed")
    return time.monotonic() - began, sum(spent.values()), most


def main(*program: str) -> None:
    print("| Ranks | Seconds | Of the processor | Memory, GB |\n|--:|--:|--:|--:|")
    spent = []
    for ranks in (8, 1024):
        seconds, processor, most = measure(ranks, list(program) or [str(PROGRAM)])
        print(f"| {ranks:,} | {seconds:.0f} | {processor:.0f} | {most / 1e9:.1f} |", flush=True)
        spent.append(processor)
    print(f"\n1,024 ranks take {spent[1] / spent[0]:.2f} times the processor time of 8.")


if __name__ == "__main__":
    main(*sys.argv[1:])
