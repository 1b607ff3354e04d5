"""The cost of reading an unrecorded job: `python benchmarks/unrecorded.py [--ranks N] [--log-mb MB]`.

Each figure is of a whole `zeroscope` command, and is set beside a plain pass over the same files in the same run.
"""

from __future__ import annotations

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rows import Row

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import logs
from zeroscope.api.attach import save_for_merging
from zeroscope.api.trace import Trace
from zeroscope.readers.builder import RunBuilder
from zeroscope.readers.frames import PrintedFrame, frames_of
from zeroscope.trace.events import Kind, Sighting
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import About

ODD_RANK, DEPTH, ENTRIES, PER_NODE = 5, 30, 2000, 8
READ_LINES = "import sys\nfor line in open(sys.argv[1], errors='replace'): pass"
UNPICKLE = """import gc, pathlib, pickle, sys
gc.disable()
for file in pathlib.Path(sys.argv[1]).iterdir(): pickle.loads(file.read_bytes())"""


def measure(*words: object) -> tuple[float, float, str]:
    """Seconds, megabytes at the peak, and the output."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss
    return time.perf_counter() - began, peak / 1000, output


def row(what: str, verb: str, path: Path, peer: tuple[str, str] | None = None) -> Row:
    seconds, peak, output = measure("-m", "zeroscope", verb, path)
    assert f"error[rank-divergence]: rank {ODD_RANK} and" in output, output
    ratio = f"{seconds / measure('-c', peer[1], path)[0]:.1f} times {peer[0]}" if peer else ""
    return Row(what, f"{seconds:.1f} s, {peak:.0f} MB", ratio)


def write_log(path: Path, ranks: int, megabytes: int) -> None:
    steps = "".join(
        f"node-{rank // PER_NODE}: [rank{rank}]: \x1b[32mINFO\x1b[0m step 4100 loss 2.1034 lr 3.0e-04 41%|████ |\n"
        for rank in range(ranks)
    ).encode()
    frames = [f'  File "/job/model.py", line {line}, in forward\n    x = layer(x)' for line in range(DEPTH)]
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(steps)
        for rank in range(ranks):
            start, *rest = logs.traceback(30, "step()", logs.TIMED_OUT, "all_reduce")
            traceback = [f"[rank{rank}]: {line}" for line in "\n".join([start, *frames, *rest]).split("\n")]
            lines = [*logs.watchdog(rank, 812, "BROADCAST" if rank == ODD_RANK else "ALLREDUCE"), *traceback]
            file.write("".join(f"node-{rank // PER_NODE}: {line}\n" for line in lines).encode())


def write_dumps(folder: Path, ranks: int) -> None:
    frames = [{"name": "forward", "filename": "/job/model.py", "line": line} for line in range(DEPTH + 50)]

    def dump(last: str) -> bytes:
        entries = [
            {
                "frames": frames[number % 50 :][:DEPTH],
                "process_group": ("0", "default_pg"),
                "collective_seq_id": number,
                "profiling_name": last if number == ENTRIES else "nccl:_all_gather_base",
                "time_created_ns": 1_700_000_000 * 10**9 + number,
                "input_sizes": [[1000 + number % 50]],
                "input_dtypes": ["BFloat16"],
                "state": "started" if number == ENTRIES else "completed",
            }
            for number in range(1, ENTRIES + 1)
        ]
        return pickle.dumps({"version": "2.4", "pg_config": {"0": {"ranks": str([*range(ranks)])}}, "entries": entries})

    usual, odd = dump("nccl:all_reduce"), dump("nccl:broadcast")
    for rank in range(ranks):
        (folder / f"trace_{rank}").write_bytes(odd if rank == ODD_RANK else usual)


def write_stacks(folder: Path, ranks: int) -> None:
    for first in range(0, ranks, PER_NODE):
        builder = RunBuilder()
        for rank in range(first, min(first + PER_NODE, ranks)):
            stack = [PrintedFrame("model.py", line + (rank == ODD_RANK), "forward") for line in range(DEPTH)]
            builder.add(
                rank, Kind.FACT, Sighting(seconds=10.0), frames_of([*stack, PrintedFrame(logs.C10D, 1, "barrier")])
            )
        save_for_merging(Trace(builder.run(About("job", ranks, outside=Outside(Source.STACKS)))), folder)


def unrecorded(ranks: int, megabytes: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "job.log"), ranks, megabytes)
        yield row(f"A log of {megabytes:,} MB, from {ranks:,} ranks", "explain", log, ("reading its lines", READ_LINES))
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), ranks)
        yield row(f"{ranks:,} dumps of {ENTRIES:,} collectives", "report", Path(folder), ("unpickling them", UNPICKLE))
    with tempfile.TemporaryDirectory() as folder:
        write_stacks(Path(folder), ranks)
        yield row(f"The stacks of {ranks:,} ranks, {PER_NODE} to a node", "report", Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--log-mb", type=int, default=1000)
    options = parser.parse_args()
    for line in unrecorded(options.ranks, options.log_mb):
        print(line, flush=True)
