"""False alarms and misses on real architectures: `python benchmarks/sweep.py [NAME ...]`.

Each architecture is loaded, trained for three steps and evaluated on 2 ranks, unsharded and then under ZeRO-3,
and the losses are compared. Each is also built from its configuration both ways, and the spread of every weight
is compared. An error or warning must go with a difference, and a difference with an error or warning.
One that cannot be loaded under ZeRO-3 is also loaded whole and then partitioned, so that it is trained all the same.
Each is also trained under FSDP2, against DDP.
"""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from architectures import ARCHITECTURES

import zeroscope

PROGRAM = Path(__file__).with_name("sweep_rank.py")
HANG_SECONDS = 90
CLEAN = "clean, equal"


def loss_difference(unsharded: list[float], sharded: list[float]) -> str:
    pairs = [pair for pair in zip(unsharded, sharded, strict=True) if not math.isclose(*pair, rel_tol=1e-4)]
    return "loss {1:.5g}, not {0:.5g}".format(*pairs[0]) if pairs else ""


def spread_difference(unsharded: dict[str, Any], sharded: dict[str, Any]) -> str:
    """The first weight whose mean or deviation is further off than chance allows."""
    for name, (mean, deviation, count) in unsharded.items():
        other_mean, other_deviation, _ = sharded[name]
        slack = 7 * max(deviation, other_deviation) / math.sqrt(count) + 1e-6
        constant = count > 1 and (deviation < 1e-9) != (other_deviation < 1e-9)
        if constant or not (abs(mean - other_mean) <= slack and abs(deviation - other_deviation) <= slack):
            return f"`{name}` starts at {other_mean:.2g} ± {other_deviation:.2g}, not {mean:.2g} ± {deviation:.2g}"
    return ""


def unwatched(name: str, mode: str) -> str:
    """How a run that did not finish under zeroscope ends under torchrun."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, "--nproc-per-node", "2", str(PROGRAM), name, mode, folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            try:
                return "fails under torchrun" if run.wait(HANG_SECONDS) else ""
            except subprocess.TimeoutExpired:
                run.terminate()
                return "hangs under torchrun"


def trial(name: str, mode: str) -> tuple[str, bool]:
    """What happened, and whether zeroscope and the comparison agree."""
    with tempfile.TemporaryDirectory() as folder:
        trace = zeroscope.run(PROGRAM, 2, args=(name, mode, folder), quiet=True, timeout=500)
        told = {path.stem: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}
    alarms = [finding for finding in trace.findings if finding.severity != "note"]
    if "unsharded" not in told:
        return f"did not run unsharded: {alarms[0].title}", False
    compare = spread_difference if mode == "build" else loss_difference
    difference = compare(told["unsharded"], told["sharded"]) if "sharded" in told else unwatched(name, mode)
    if not alarms:
        return (f"MISSED: {difference}", False) if difference else (CLEAN, True)
    found = alarms[0].kind + "".join(f" on `{name}`" for name in alarms[0].parameters[:1])
    agrees = bool(difference)
    if not agrees:
        print(trace.report("text"), file=sys.stderr)
    return f"{found}; {difference or 'FALSE ALARM'}", agrees


def main() -> int:
    print(
        "| Architecture | Family | Loaded under ZeRO-3 | Built under ZeRO-3 | Loaded whole, then partitioned | FSDP2 |"
    )
    print("|---" * 6 + "|")
    disagreements = 0
    for name in sys.argv[1:] or ARCHITECTURES:
        family = ARCHITECTURES[name][0]
        results = [trial(name, "load"), ("", True) if family == "pretrained" else trial(name, "build")]
        results.append(("", True) if results[0][0] == CLEAN else trial(name, "wrap"))
        results.append(trial(name, "fsdp2"))
        disagreements += sum(not agrees for _, agrees in results)
        print(f"| {name} | {family} | {' | '.join(text for text, _ in results)} |", flush=True)
    print(f"\n{disagreements} disagreements between zeroscope and the unsharded runs")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
