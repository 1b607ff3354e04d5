"""What `--verify` and `fix` cost, against a plain run: `python benchmarks/verify.py [small|weights|model|fix ...]`.

All runs are warm, so that no import hides the cost. Processor time is that of all processes together, which a busy
machine changes less than it changes the time on the clock. `model` and `fix` download `distilbert/distilgpt2`.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from rows import Row
from start import PROGRAM, SETTLE_SECONDS

import zeroscope

MODEL_PROGRAM = Path(__file__).with_name("verify_program.py")
WEIGHTS_PROGRAM = Path(__file__).with_name("verify_weights_program.py")
FEW_WEIGHTS, MANY_WEIGHTS = 200, 2000
FEW_STEPS, MANY_STEPS = 5, 10
TWO_FAULTS = """
print("norm of the positions:", round(model.transformer.wpe.weight.norm().item(), 2))
print("weights:", sum(weight.numel() for weight in model.parameters()))
"""


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    temporary_bytes: int


def _processor_seconds() -> dict[int, float]:
    seconds = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def _temporary_bytes() -> int:
    """Of all that zeroscope has in the temporary folder, so no other run of it may be under way."""
    total = 0
    for top in Path(tempfile.gettempdir()).glob("zeroscope-*"):
        for folder, _, names in os.walk(top):
            for name in names:
                with contextlib.suppress(OSError):
                    total += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return total


def cost_of(action: Callable[[], None]) -> Cost:
    """The ranks are not this process's own children, so a thread samples them while they live."""
    before, latest, sizes, own, done = _processor_seconds(), {}, [0], [], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            latest.update(_processor_seconds())
            sizes.append(_temporary_bytes())
        latest.update(_processor_seconds())
        own.append(time.thread_time())

    (sampler := threading.Thread(target=sample)).start()
    began = time.perf_counter()
    try:
        action()
    finally:
        seconds = time.perf_counter() - began
        done.set()
        sampler.join()
    used = sum(total - before.get(pid, 0) for pid, total in latest.items())
    return Cost(seconds, used - own[0], max(sizes))


def measure(script: Path, *arguments: int, verify: bool) -> Cost:
    def run() -> None:
        trace = zeroscope.run(script, 2, args=list(map(str, arguments)), device="cpu", quiet=True, verify=verify)
        if trace.verdict.failed or (trace.verification and trace.verification.outcome != "equal"):
            raise SystemExit(str(trace))

    return cost_of(run)


def _times(cost: Cost, base: Cost) -> str:
    processor, clock = cost.processor_seconds / base.processor_seconds, cost.seconds / base.seconds
    return f"{processor:.1f} times the processor time ({cost.processor_seconds:.0f} s); {clock:.1f} on the clock"


def small(rounds: int = 7) -> Iterator[Row]:
    """The program that start.py runs. Rounds are interleaved."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(PROGRAM)
        for _ in range(rounds + 1):
            for verify, times in seconds.items():
                times.append(measure(script, verify=verify).seconds)
                time.sleep(SETTLE_SECONDS)
    plain, verified = (statistics.median(times[1:]) for times in seconds.values())
    yield Row("A warm `--verify` of that program", f"{verified / plain:.2f} times a warm run ({verified:.2f} s)")


def weights() -> Iterator[Row]:
    measure(WEIGHTS_PROGRAM, 2, verify=True)  # so that the fork server learns the imports
    few, many = (measure(WEIGHTS_PROGRAM, count, verify=True) for count in (FEW_WEIGHTS, MANY_WEIGHTS))
    plain_few, plain_many = (measure(WEIGHTS_PROGRAM, count, verify=False) for count in (FEW_WEIGHTS, MANY_WEIGHTS))
    what = f"`--verify` under ZeRO-3, {MANY_WEIGHTS:,} weights against {FEW_WEIGHTS}"
    yield Row(what, _times(many, few), f"Without it, {_times(plain_many, plain_few)}")


def model() -> Iterator[Row]:
    measure(MODEL_PROGRAM, 0, verify=False)
    for passes, case in ((1, ""), (2, ", with accumulation, which needs a replay")):
        plain, verified = (measure(MODEL_PROGRAM, FEW_STEPS, passes, verify=verify) for verify in (False, True))
        yield Row(f"`--verify` of `distilbert/distilgpt2`, {FEW_STEPS} steps{case}", _times(verified, plain))
        longer = measure(MODEL_PROGRAM, MANY_STEPS, passes, verify=True).temporary_bytes
        growth = f"{longer / verified.temporary_bytes:.2f} times as large ({longer / 1e9:.2f} GB)"
        yield Row(f"Its temporary files, {MANY_STEPS} steps against {FEW_STEPS}", growth)


def fix() -> Iterator[Row]:
    def find() -> None:
        found = zeroscope.fix(script, 2, args=[str(FEW_STEPS)], device="cpu")
        if found.outcome != "proven" or len(found.patch.titles) != 2:
            raise SystemExit(str(found))

    measure(MODEL_PROGRAM, 0, verify=False)
    plain = measure(MODEL_PROGRAM, FEW_STEPS, verify=False)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(MODEL_PROGRAM.read_text() + TWO_FAULTS)
        yield Row("`fix` of two faults in that job", _times(cost_of(find), plain))


PARTS = {"small": small, "weights": weights, "model": model, "fix": fix}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        for row in PARTS[part]():
            print(row, flush=True)
