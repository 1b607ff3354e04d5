"""Gives a rank its part in a comparison: to record its values, or to be the twin that checks them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from zeroscope.capture.context import Context
from zeroscope.capture.patches import Patches
from zeroscope.capture.session import Capture
from zeroscope.launch.process.messages import Verifying
from zeroscope.trace.twin_notes import SHARDED, printed_path

if TYPE_CHECKING:
    from zeroscope.capture.values.checking import Checking

_SWITCHES = {
    "deepspeed": "deepspeed.switch_off",
    "accelerate.utils.deepspeed": "accelerate.switch_off",
    "lightning.pytorch.callbacks.model_summary": "lightning.switch_off",
    "pytorch_lightning.callbacks.model_summary": "lightning.switch_off",
    "torch.distributed.fsdp": "fsdp.switch_off",
    "torch.distributed.tensor.parallel": "tensor_parallel.switch_off",
}


def join_comparison(verifying: Verifying, ranks: int, capture: Capture) -> Callable[[], None]:
    """Call it before capture starts, and what it returns after, so that the twin's patches lie over capture's."""
    folder, run, rank = verifying.folder, verifying.twin, capture.recorder.rank
    checks: list[Checking] = []

    def observe(context: Context) -> None:
        from zeroscope.capture.values.checking import Checking
        from zeroscope.capture.values.probe import Probe
        from zeroscope.capture.values.program_io import ProgramIo
        from zeroscope.capture.values.recording import Recording
        from zeroscope.capture.values.tape import Writer

        if run != SHARDED:
            checks.append(Checking(folder, run, rank, ranks, verifying.suspects))
        probe = Probe(context, checks[0] if checks else Recording(Writer(folder, rank, ranks)))
        ProgramIo(context, probe, printed_path(folder, run, rank))

    def switch(patches: Patches, name: str, _: object) -> None:
        module, _, function = name.partition(".")
        getattr(importlib.import_module(f"{__package__}.{module}"), function)(patches, checks[0])

    def switch_all() -> None:
        patches = capture.unguarded_patches
        for library, name in _SWITCHES.items() if run != SHARDED else ():
            capture.when_imported(library, partial(switch, patches, name))

    capture.beneath = observe
    return switch_all
