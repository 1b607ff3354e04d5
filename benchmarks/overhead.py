"""Step time when watched, as a ratio to unwatched: `python benchmarks/overhead.py [ROUNDS]`.

Two runs one after the other can differ by a fifth, and so can two at once that share cores. So the runs take
turns, step by step: each step has the machine to itself, and is set beside the unwatched one just before it.
"""

from __future__ import annotations

import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rows import PEER, TORCHRUN, Row

PROGRAM = Path(__file__).with_name("step_program.py")
SIZES = {"small": ("compute-bound", 24), "tiny": ("hook-bound", 100)}
"""What each model stands for, and the steps of a round."""
WARM_UP = 3
PROFILED_STEPS = 10


@contextmanager
def launched(words: Sequence[str]) -> Iterator[Callable[[], float]]:
    """Yields a function that has the run take one step, and gives its slower rank's seconds."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/turns")
        server.listen()
        server.settimeout(180)
        ranks: list[socket.socket] = []
        with (log := Path(folder, "log")).open("w") as sink:
            environment = os.environ | {"STEPS_TURNS": address}
            run = subprocess.Popen([sys.executable, *words], env=environment, stdout=sink, stderr=sink)

        def step() -> float:
            try:
                ranks.extend(server.accept()[0] for _ in range(2 - len(ranks)))
                for rank in ranks:
                    rank.sendall(b"!")
                return max(float(rank.recv(64)) for rank in ranks)
            except (OSError, ValueError):
                raise SystemExit(log.read_text(errors="replace")) from None

        try:
            yield step
        finally:
            for connection in (*ranks, server):
                connection.close()
            run.wait()


def ratios(program: Path, size: str, steps: int, watcher: Sequence[str]) -> float:
    """The median, over the steps, of watched against unwatched."""
    words = (str(program), size, str(steps + 1))
    with ExitStack() as runs:
        plain, watched = (runs.enter_context(launched((*one, *words))) for one in ((*TORCHRUN, PEER), watcher))
        pairs = [(plain(), watched()) for _ in range(WARM_UP + steps)]
    return statistics.median(ours / theirs for theirs, ours in pairs[WARM_UP:])


def overhead(rounds: int, program: Path = PROGRAM) -> Iterator[Row]:
    for size, (name, steps) in SIZES.items():
        each = [ratios(program, size, steps, ("-m", "zeroscope", "run", "-n", "2", PEER)) for _ in range(rounds)]
        profiled = ratios(program, size, PROFILED_STEPS, (*TORCHRUN, PEER, "--profile"))
        median = statistics.median(each)
        yield Row(
            f"Step time, {name} model",
            f"{median:.3f} times unwatched (rounds: {', '.join(f'{one:.3f}' for one in each)})",
            f"`torch.profiler` with shapes and stacks {profiled:.2f}",
        )


if __name__ == "__main__":
    for row in overhead(int(sys.argv[1]) if len(sys.argv) > 1 else 3):
        print(row, flush=True)
