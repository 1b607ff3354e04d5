"""Sets the dry run's peak against real ranks and DeepSpeed's estimator: `memory.py [cpu|cuda] [NAME_PART ...]`.

On the CPU, torch's profiler counts the real run. It cannot tell the device from the host, so it is compared with the
dry run's sum of both. On a GPU the counter is `max_memory_allocated`, less cuBLAS's workspaces.
"""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

import zeroscope
from zeroscope.trace.catalog import Parameter

PROGRAM = Path(__file__).with_name("memory_program.py")
TOLERANCE = 0.05
_USUAL = {
    "model": "llama",
    "stage": 3,
    "width": 256,
    "batch": 4,
    "length": 256,
    "accumulation": 1,
    "reuse": 0,
    **dict.fromkeys(("bf16", "offload", "checkpointing", "lora"), False),
}
_WIDE = {"width": 512, "batch": 1, "length": 32}
"""The weights and the optimizer make the peak, and not the activations."""
SETUPS: dict[str, dict[str, Any]] = {
    "Llama, ZeRO-1": {"stage": 1},
    "Llama, ZeRO-1, wide, bf16": {"stage": 1, "bf16": True, **_WIDE},
    "Llama, ZeRO-2, wide": {"stage": 2, **_WIDE},
    "Llama, ZeRO-2, offload, bf16": {"stage": 2, "offload": True, "bf16": True},
    "Llama, ZeRO-3": {},
    "Llama, ZeRO-3, wide, bf16": {"bf16": True, **_WIDE},
    "Llama, ZeRO-3, checkpointing, bf16": {"checkpointing": True, "bf16": True},
    "Llama, ZeRO-3, offload": {"offload": True},
    "Llama, ZeRO-3, LoRA, default reuse": {"lora": True, "reuse": 10**9, "width": 512, "batch": 1},
    "Llama, FSDP2": {"stage": "FSDP2"},
    "Llama, FSDP2, wide": {"stage": "FSDP2", **_WIDE},
    "Llama, FSDP2, checkpointing, bf16": {"stage": "FSDP2", "checkpointing": True, "bf16": True},
    "GPT-2, ZeRO-2, accumulation": {"model": "gpt2", "stage": 2, "accumulation": 2},
    "GPT-2, ZeRO-3, checkpointing": {"model": "gpt2", "checkpointing": True},
    "BERT, ZeRO-3": {"model": "bert"},
    "BERT, FSDP2, offload": {"model": "bert", "stage": "FSDP2", "offload": True},
}


def estimated(setup: dict[str, Any], weights: list[Parameter], with_host: bool) -> int | None:
    """DeepSpeed has a formula for stages 2 and 3. Its figure for the host is a whole machine's, with a margin."""
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as stage3
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as stage2

    total, offload = sum(weight.numel for weight in weights if not weight.replaced), setup["offload"]
    if setup["stage"] == 2:
        host, device = stage2(total, 2, 1, offload, 1)
    elif setup["stage"] == 3:
        host, device, _ = stage3(total, max(weight.numel for weight in weights), 2, 1, offload, offload, True, 1)
    else:
        return None
    return int(device + host // 2 * (offload and with_host))


def compare(name: str, device: str) -> tuple[int, int, int | None]:
    """The real peak, the dry one and the estimator's."""
    setup = _USUAL | SETUPS[name]
    counter = "cuda" if device == "cuda" else "profiler"
    real = zeroscope.run(PROGRAM, 2, args=[json.dumps(setup), counter], device=device, quiet=True)
    kernels = "auto" if device == "cuda" else "cpu"
    dry = zeroscope.run(PROGRAM, 2, args=[json.dumps(setup), "none"], dry=True, device=kernels, quiet=True)
    found, account = re.search(r"^peak (\d+)", "\n".join(x.text for x in real.run.output), re.M), dry.verdict.memory
    if found is None or account is None or dry.verdict.failed:
        raise SystemExit(f"{name}:\n{real if found is None else dry}")
    both = max(sample.device.total + sample.host.total for sample in account.samples)
    peak = account.peak_bytes if device == "cuda" else both
    return int(found[1]), peak, estimated(setup, dry.run.catalog.parameters, device != "cuda")


def main(device: str = "cpu", *parts: str) -> int:
    print("| Set-up, on 2 ranks | Real, MB | Dry | DeepSpeed's estimator |\n|---|--:|--:|--:|")
    worst = 0.0
    for name in [name for name in SETUPS if not parts or any(part in name for part in parts)]:
        real, dry, formula = compare(name, device)
        worst = max(worst, abs(dry / real - 1))
        other = "none" if formula is None else f"{formula / real - 1:+.0%}"
        print(f"| {name} | {real / 1e6:.1f} | {dry / real - 1:+.1%} | {other} |", flush=True)
    print(f"\nThe largest error on {device} is {worst:.1%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
