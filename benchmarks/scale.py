"""How zeroscope scales with steps, events and ranks, each beside its peer in the same run.

python benchmarks/scale.py [steps] [events] [ranks]
"""

import argparse
import importlib
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from msgspec import structs
from rows import PEER, TORCHRUN, Row

import zeroscope
from zeroscope.trace import file
from zeroscope.trace.events import Kind
from zeroscope.trace.run import Ending
from zeroscope.trace.verdict import Verdict

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.handmade import write_stream

PROGRAM = """\
import sys
import deepspeed, psutil, torch
import torch.distributed as dist

steps, ending = int(sys.argv[1]), sys.argv[2]
deepspeed.init_distributed()
model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.01), config=config)
for step in range(steps):
    engine.backward(engine(torch.randn(4, 16)).square().mean())
    engine.step()
    if ending == "misuse" and step >= steps // 2:
        model[0].weight.norm()
    if step + 1 in (1_000, 10_000) and dist.get_rank() == 0:
        memory = psutil.Process().memory_info()
        print("resident", memory.rss - getattr(memory, "shared", 0), flush=True)
if ending == "diverge" and dist.get_rank() == 1:
    engine(torch.randn(4, 16))
dist.barrier()
"""


def real_run(folder: Path, steps: int, ending: str) -> zeroscope.Trace:
    (folder / "train.py").write_text(PROGRAM)
    return zeroscope.run(folder / "train.py", 2, args=[steps, ending], quiet=True)


def _measure(function, *arguments) -> tuple[float, float, object]:
    began = time.process_time()
    result = function(*arguments)
    seconds = time.process_time() - began
    status = Path("/proc/self/status")  # On Linux, getrusage starts from the parent's peak.
    if status.exists():
        return seconds, int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9, result
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9, result


def apart(function, *arguments) -> tuple[float, float, object]:
    """CPU seconds, peak gigabytes and the result of a call in a new process, whose imports are not timed."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_import_everything) as pool:
        return pool.submit(_measure, function, *arguments).result()


def _import_everything() -> None:
    """The package imports these at their first use."""
    ours = ("analysis.reduce.steps", "fixing.advice", "report.html")
    for name in ("libcst", "numpy.ma", *(f"zeroscope.{name}" for name in ours)):
        importlib.import_module(name)


def _growth(output: str) -> float:
    """Bytes for each step between the 1,000th and the 10,000th."""
    early, late = map(int, re.findall(r"resident (\d+)", output))
    return (late - early) / 9_000


def steps(folder: Path) -> Row:
    trace = real_run(folder, 10_000, "misuse")
    command = [sys.executable, *TORCHRUN, PEER, "train.py", "10000", "misuse"]
    theirs = _growth(subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout)
    ours = _growth("\n".join(line.text for line in trace.run.output))
    saved = trace.save(folder / "run.zeroscope.json")
    size, counted = saved.stat().st_size / 1e6, zeroscope.load(saved).findings[0].count
    row = Row(
        "10,000 steps against 1,000",
        f"The rank grows by {ours:,.0f} bytes a step. The trace is {size:.1f} MB, and counts {counted:,} misuses",
        f"unwatched, it grows by {theirs:,.0f}",
    )
    print(f"{len(trace.events):,} events")
    return row


def _lengthened(run, events: int):
    """The run's last whole step, repeated with fresh step and collective numbers and jittered times."""
    ranks = []
    for rank in run.ranks:
        numbers = rank.steps(np.arange(len(rank.rows)))
        head, step = rank.rows[numbers < numbers[-1] - 1], rank.rows[numbers == numbers[-1] - 1]
        repeats = (events // len(run.ranks) - len(head)) // len(step) + 1
        rows, turn = np.tile(step, repeats), np.repeat(np.arange(repeats), len(step))
        issued = np.count_nonzero(step["kind"] == Kind.COLLECTIVE)
        rows["subject"] += turn * (rows["kind"] == Kind.PHASE)
        rows["subject"] += turn * issued * np.isin(rows["kind"], (Kind.COLLECTIVE, Kind.WAIT, Kind.DONE))
        rows["time"] = head["time"][-1] + np.random.default_rng(rank.rank).integers(1, 200, len(rows)).cumsum()
        ranks.append(replace(rank, rows=np.concatenate([head, rows])))
    return replace(run, ranks=ranks, about=structs.replace(run.about, ending=Ending.INTERRUPTED))


def _load_and_render(path: Path) -> list[str]:
    trace = zeroscope.load(path)
    trace.report("text"), trace.report("html")
    return [finding.kind for finding in trace.findings]


def _parse(path: Path) -> float:
    text = path.read_text()
    began = time.process_time()
    objects = json.loads(text)
    seconds = time.process_time() - began
    del objects
    return seconds


def _write_plain(run, path: Path) -> None:
    with path.open("w") as plain:
        plain.write("[{}")
        for rank in run.ranks:
            line = f',{{"rank":{rank.rank},"time":%d,"subject":%d,"detail":%d,"stack":%d,"kind":%d}}'
            for start in range(0, len(rank.rows), 100_000):
                plain.write("".join(line % row for row in rank.rows[start : start + 100_000].tolist()))
        plain.write("]")


def events(folder: Path) -> Row:
    seed = real_run(folder, 40, "misuse").run  # It ends with a steady step, in which no value is sampled.
    print("| Events | Load, analyse, text and HTML | Peak memory | json.loads | Ratio |\n|---|---|---|---|---|")
    measured = []
    for count in (1_000_000, 10_000_000):
        run = _lengthened(seed, count)
        file.save(folder / "whole.zeroscope.json.gz", run, Verdict("unjudged"))
        _write_plain(run, folder / "plain.json")
        ours, peak, kinds = apart(_load_and_render, folder / "whole.zeroscope.json.gz")
        theirs = apart(_parse, folder / "plain.json")[2]
        assert kinds[0] == "unguarded-read", kinds
        print(f"| {count:,} | {ours:.2f} s | {peak:.2f} GB | {theirs:.2f} s | {ours / theirs:.2f} |")
        measured.append((ours, ours / theirs, peak))
    (short, first, _), (long, second, peak) = measured
    return Row(
        "Load, analyse and render 1 and 10 million events",
        f"{first:.2f} and {second:.2f} of the peer's time ({short:.1f} s and {long:.1f} s); {peak:.2f} GB",
        "`json.loads` of the same events as plain objects",
    )


def _merge_and_render(folder: Path) -> str:
    trace = zeroscope.load(folder)
    trace.report("text")
    first = trace.findings[0]
    return f"{first.kind}, rank {min((side.ranks for side in first.sides), key=len)[0]}"


def ranks(folder: Path) -> Row:
    seed = real_run(folder, 12, "diverge").run
    print(
        "| Ranks | Merge, analyse and text | For each rank | Peak memory | Found | The odd rank |\n" + "|---" * 6 + "|"
    )
    each, named = [], True
    for count in (128, 1024):
        odd = count * 2 // 3
        groups = [structs.replace(group, ranks=tuple(range(count))) for group in seed.catalog.groups]
        members = [replace(seed.ranks[number == odd], rank=number) for number in range(count)]
        about = structs.replace(seed.about, world_size=count)
        run = replace(seed, about=about, catalog=replace(seed.catalog, groups=groups), ranks=members)
        for number in range(count):
            write_stream(folder / f"job{count}" / f"node{number // 8}", run, number, "word", skew=number // 8 * 0.37)
        seconds, peak, found = apart(_merge_and_render, folder / f"job{count}")
        print(f"| {count:,} | {seconds:.2f} s | {seconds / count * 1e3:.1f} ms | {peak:.2f} GB | {found} | {odd} |")
        each.append(seconds / count)
        named &= found == f"rank-divergence, rank {odd}"
    result = f"{each[1] / each[0]:.2f} times as long for each rank; the odd rank is {'named' if named else 'missed'}"
    return Row("Merging 1,024 ranks against 128", result)


def main() -> None:
    rows = {"steps": steps, "events": events, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)} (default: all)")
    chosen = parser.parse_args().rows or list(rows)
    if unknown := set(chosen) - set(rows):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            print(rows[name](Path(folder)))
        print(flush=True)


if __name__ == "__main__":
    main()
