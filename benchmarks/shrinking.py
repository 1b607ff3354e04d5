"""Rehearses the sweep's architectures from their full-size configurations: `python benchmarks/shrinking.py [NAME ...]`.

The same program also runs, with no rehearsal, on the sweep's tiny configuration, which was written by hand. Both must
end with the same kind of finding, or with none.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from architectures import ARCHITECTURES

import zeroscope

PROGRAM = Path(__file__).with_name("shrinking_rank.py")


def run(name: str, size: str) -> zeroscope.Trace:
    with tempfile.TemporaryDirectory() as folder:
        # A rehearsal loads what it has saved itself as it is, so the full-size configuration is written beforehand.
        zeroscope.run(PROGRAM, 1, args=(name, f"write {size}", folder), quiet=True)
        return zeroscope.run(PROGRAM, 2, args=(name, "train", folder), quiet=True, rehearse=size == "true", timeout=300)


def first_alarm(trace: zeroscope.Trace) -> str:
    alarms = [finding.kind for finding in trace.findings if finding.severity != "note"]
    return alarms[0] if alarms else "stopped" if trace.verdict.failed else "clean"


def main() -> int:
    print("| Architecture | True parameters | Shrunk | Rehearsed | Shrunk by hand |\n" + "|---" * 5 + "|")
    disagreements = 0
    for name in sys.argv[1:] or [name for name, (family, *_) in ARCHITECTURES.items() if family != "pretrained"]:
        rehearsed, by_hand = run(name, "true"), first_alarm(run(name, "tiny"))
        sizes = [f"{model.true_numel:,} | {model.numel:,}" for model in rehearsed.run.about.rehearsal.shrunk]
        print(f"| {name} | {''.join(sizes[:1]) or '| '} | {first_alarm(rehearsed)} | {by_hand} |", flush=True)
        if first_alarm(rehearsed) != by_hand:
            disagreements += 1
            print(rehearsed.report(), file=sys.stderr)
    print(f"\n{disagreements} disagreements between the rehearsals and the models that were shrunk by hand")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
