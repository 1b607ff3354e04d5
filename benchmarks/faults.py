"""Injects faults: kill, stop or raise on a random rank at a random event of a real ZeRO-3 run.

    python benchmarks/faults.py [--rounds 200] [--seed 0]

Every round must leave a trace that can be saved, loaded and rendered, a first finding that names the
struck rank alone, and no process. Round N is the same on every machine: `--seed N --rounds 1` repeats it.
"""

import argparse
import functools
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

import zeroscope

PROGRAM = """\
import gc, itertools, os, signal, sys, time
import deepspeed, torch
from torch import nn
from zeroscope.capture.recorder import Recorder
from zeroscope.trace.events import Kind

folder, fault, victim, moment = sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4])
open(f"{folder}/{os.getpid()}.pid", "w").close()
open(f"{folder}/{os.getppid()}.pid", "w").close()
events = itertools.count()

def strike(event):
    if next(events) == moment and os.environ["RANK"] == victim:
        open(f"{folder}/struck", "w").close()
        if fault == "raise":
            signal.raise_signal(signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

def fail(*_):
    raise ArithmeticError("injected")

signal.signal(signal.SIGUSR1, fail)  # so that the exception is the program's, though it comes in the middle of capture
recorder = next(one for one in gc.get_objects() if type(one) is Recorder)
recorder.listen(strike, [Kind.STATE, Kind.ENTER, Kind.EXIT, Kind.PHASE, Kind.COLLECTIVE])

config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for _ in range(3):
    engine.backward(engine(torch.randn(2, 8)).sum())
    engine.step()
print(next(events))
"""
FAULTS = ("kill", "stop", "raise")


@dataclass
class Outcome:
    story: str
    fault: str
    problem: str = ""
    seconds: float = 0.0
    """From the fault to the report."""


def _run(folder, ranks, fault, victim, moment):
    (folder / "train.py").write_text(PROGRAM)
    return zeroscope.run(folder / "train.py", ranks, args=[folder, fault, victim, moment], quiet=True, timeout=120)


@functools.cache
def events_in_a_healthy_run(ranks):
    with tempfile.TemporaryDirectory() as name:
        trace = _run(Path(name), ranks, "none", -1, -1)
    assert not trace.verdict.failed, trace
    return min(int(line.text) for line in trace.run.output if line.text.isdecimal())


def _left_behind(folder):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 5
    while (
        pids := [file.stem for file in folder.glob("*.pid") if alive(int(file.stem))]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    return pids


def play(seed):
    dice = random.Random(seed)
    fault, ranks = FAULTS[seed % len(FAULTS)], dice.choice([2, 3])
    victim, moment = dice.randrange(ranks), dice.randrange(events_in_a_healthy_run(ranks))
    outcome = Outcome(f"seed {seed}: {fault} on rank {victim} of {ranks} at event {moment}", fault)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trace = _run(folder, ranks, fault, victim, moment)
        outcome.seconds = time.time() - (folder / "struck").stat().st_mtime
        trace = zeroscope.load(trace.save(folder / "run.zeroscope.json.gz"))
        serious = [(finding.kind, finding.ranks) for finding in trace.findings if finding.severity != "note"]
        if serious != [("crash", (victim,))] or f"rank {victim}" not in trace.report():
            outcome.problem = f"the findings were {serious}:\n{trace.report()}"
        elif pids := _left_behind(folder):
            outcome.problem = f"processes were left behind: {pids}"
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    options = parser.parse_args()
    outcomes = defaultdict(list)
    for seed in range(options.seed, options.seed + options.rounds):
        outcome = play(seed)
        outcomes[outcome.fault].append(outcome)
        if outcome.problem:
            print(f"{outcome.story}: {outcome.problem}", file=sys.stderr, flush=True)
    print("| Fault | Rounds | Held | Seconds from fault to report: median | longest |\n|---|---|---|---|---|")
    for fault, rounds in outcomes.items():
        seconds, held = [round_.seconds for round_ in rounds], sum(not round_.problem for round_ in rounds)
        print(f"| {fault} | {len(rounds)} | {held} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |")
    return int(any(round_.problem for rounds in outcomes.values() for round_ in rounds))


if __name__ == "__main__":
    sys.exit(main())
