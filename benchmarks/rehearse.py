"""What a rehearsal costs, beside the same job shrunk and shortened by hand under torchrun."""

from __future__ import annotations

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from rows import TORCHRUN, Row

PROGRAM = Path(__file__).with_name("rehearse_program.py")
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000}
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"by hand": (64, 176, 2, 8, 8), "7B": (4096, 11008, 32, 32, 32), "70B": (8192, 28672, 80, 64, 8)}
_SAVE_WEIGHTS = "import transformers as t; t.LlamaForCausalLM(t.AutoConfig.from_pretrained('.')).save_pretrained('.')"


class Cost(NamedTuple):
    seconds: float
    memory: int
    """The most that all processes held together, with shared pages counted once."""


def _memory(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def measure(size: str) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(_LLAMA | dict(zip(_FIELDS, SIZES[size], strict=True))))
        shutil.copy(PROGRAM, folder / "train.py")
        command = [sys.executable, "-m", "zeroscope", "run", "-n", "2", "--rehearse", "train.py"]
        if size == "by hand":
            subprocess.run([sys.executable, "-c", _SAVE_WEIGHTS], cwd=folder, check=True, capture_output=True)
            command = [sys.executable, *TORCHRUN, "train.py", "--by-hand"]
        began, peak = time.monotonic(), 0
        with (folder / "log").open("w") as log, psutil.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            while process.poll() is None:
                peak = max(peak, _memory(process))
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(0.5)
        seconds, output = time.monotonic() - began, (folder / "log").read_text()
    if ("result: finished" if size == "by hand" else "error[empty-save]") not in output:
        raise RuntimeError(f"the run {size} went wrong:\n{output[-3000:]}")
    return Cost(seconds, peak)


def rehearsals(rounds: int) -> Iterator[Row]:
    costs = [{size: measure(size) for size in SIZES} for _ in range(rounds)]
    seconds = {size: statistics.median(cost[size].seconds for cost in costs) for size in SIZES}
    memory = {size: max(cost[size].memory for cost in costs) / 1e9 for size in SIZES}
    yield Row(
        "[Rehearsing](rehearse.md) a 7B job of 3,000 steps, with its resume",
        f"{seconds['7B'] / seconds['by hand']:.2f} times the peer's ({seconds['7B']:.0f} s); {memory['7B']:.1f} GB",
        f"The job shrunk and shortened by hand, under torchrun, with no resume: {seconds['by hand']:.0f} s",
    )
    yield Row(
        "The same with a 70B configuration",
        f"{seconds['70B'] / seconds['7B']:.2f} times the 7B's time; {memory['70B']:.1f} GB",
    )
