"""A warm `--verify` against a warm run, of the program that start.py runs. Rounds are interleaved."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from rows import Row
from start import PROGRAM, SETTLE_SECONDS

import zeroscope


def verify(rounds: int = 7) -> Row:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(PROGRAM)
        for _ in range(rounds + 1):
            for verifies, times in seconds.items():
                began = time.perf_counter()
                trace = zeroscope.run(script, 2, quiet=True, verify=verifies)
                times.append(time.perf_counter() - began)
                if trace.verdict.failed or (trace.verification and trace.verification.outcome != "equal"):
                    raise SystemExit(str(trace))
                time.sleep(SETTLE_SECONDS)
    plain, verified = (statistics.median(times[1:]) for times in seconds.values())
    return Row("A warm `--verify` of that program", f"{verified / plain:.2f} times a warm run ({verified:.2f} s)")


if __name__ == "__main__":
    print(verify())
