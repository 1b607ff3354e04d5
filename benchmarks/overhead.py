"""Step time when watched, as a ratio to unwatched: `python benchmarks/overhead.py [ROUNDS] [--only PART]`.

Two runs one after the other can differ by a fifth, and so can two at once that share cores. So the runs take
turns, step by step: each step has the machine to itself, and is set beside the unwatched one just before it.
"""

from __future__ import annotations

import argparse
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
LIGHT_AFTER = 8
"""Steps. Before them, `--light` watches in full."""
PARTS = ("zero3", "fsdp2", "light")
PLAIN, WATCHED = (*TORCHRUN, PEER), ("-m", "zeroscope", "run", "-n", "2", "--device", "cpu", PEER)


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


def ratio(base: Sequence[str], other: Sequence[str], size: str, steps: int, warm_up: int = WARM_UP) -> float:
    """The median, over the steps, of one command's time against the other's."""
    with ExitStack() as runs:
        first, second = (runs.enter_context(launched((*one, size, str(warm_up + steps)))) for one in (base, other))
        pairs = [(first(), second()) for _ in range(warm_up + steps)]
    return statistics.median(ours / theirs for theirs, ours in pairs[warm_up:])


def _told(each: list[float], against: str) -> str:
    rounds = f" (rounds: {', '.join(f'{one:.3f}' for one in each)})" * (len(each) > 1)
    return f"{statistics.median(each):.3f} times {against}{rounds}"


def watching(system: str, program: Path, rounds: int, profiler: bool) -> Iterator[Row]:
    plain, watched, profiled = ((*one, str(program)) for one in (PLAIN, WATCHED, (*PLAIN, "--profile")))
    for size, (name, steps) in SIZES.items():
        each = [ratio(plain, watched, size, steps) for _ in range(rounds)]
        peer = "`torch.profiler` with shapes and stacks {:.2f}"
        peers = peer.format(ratio(plain, profiled, size, PROFILED_STEPS)) if profiler else ""
        yield Row(f"Step time under {system}, {name} model", _told(each, "unwatched"), peers)


def light(rounds: int) -> Iterator[Row]:
    name, steps = SIZES["tiny"]
    for system, program in (("ZeRO-3", PROGRAM), ("FSDP2", PROGRAM.with_name("fsdp2_step_program.py"))):
        with tempfile.TemporaryDirectory() as folder:
            recorded = (*TORCHRUN, "-m", "zeroscope", "record", "--light", "-o", folder, PEER, str(program))
            each = [ratio((*PLAIN, str(program)), recorded, "tiny", steps, LIGHT_AFTER) for _ in range(rounds)]
        yield Row(f"Step time under {system} with `record --light`, {name} model", _told(each, "unwatched"))


def overhead(
    rounds: int, program: Path = PROGRAM, parts: Sequence[str] = PARTS, profiler: bool = True
) -> Iterator[Row]:
    if "zero3" in parts:
        yield from watching("ZeRO-3", program, rounds, profiler)
    if "fsdp2" in parts:
        yield from watching("FSDP2", PROGRAM.with_name("fsdp2_step_program.py"), rounds, False)
    if "light" in parts:
        yield from light(rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="?", type=int, default=3)
    parser.add_argument("--only", action="append", choices=PARTS, help="measure this part alone (repeatable)")
    parser.add_argument("--no-peers", action="store_true", help="leave out `torch.profiler`")
    options = parser.parse_args()
    for row in overhead(options.rounds, PROGRAM, options.only or PARTS, not options.no_peers):
        print(row, flush=True)
