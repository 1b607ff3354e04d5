"""Gives a rank its part in a comparison: to record its values, or to be the twin that checks them."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final

from zeroscope.capture.context import Context
from zeroscope.capture.session import Capture
from zeroscope.launch.process.messages import Verifying
from zeroscope.trace.twin_notes import Role, extracted_path, printed_path

if TYPE_CHECKING:
    from zeroscope.simulate.twin.values.observer import Observer

_SHARDING_LIBRARIES: Final = {
    "deepspeed": "deepspeed",
    "accelerate.utils.deepspeed": "accelerate",
    "lightning.pytorch.callbacks.model_summary": "lightning",
    "pytorch_lightning.callbacks.model_summary": "lightning",
    "torch.distributed.fsdp": "fsdp",
    "torch.distributed.tensor.parallel": "tensor_parallel",
}
"""For each, the module of this package whose `switch_off` takes its sharding away."""


def _observer(verifying: Verifying, rank: int, ranks: int) -> Observer:
    from zeroscope.simulate.twin.values.checking import Checking
    from zeroscope.simulate.twin.values.comparison import Comparison
    from zeroscope.simulate.twin.values.recording import Recording, Replay
    from zeroscope.simulate.twin.values.tape import Tape, TapeWriter
    from zeroscope.simulate.twin.values.turns import Turns

    tapes, is_twin = verifying.tape_folder, verifying.role is not Role.SHARDED
    turns = Turns(tapes, rank, ranks, is_twin) if verifying.replay else None
    if is_twin:
        return Checking(Comparison(verifying.folder, tapes, verifying.role, rank, ranks), verifying.suspects, turns)
    if turns is not None:
        return Replay(TapeWriter(tapes, rank, ranks, math.inf), Tape(verifying.folder, rank), turns)
    return Recording(TapeWriter(tapes, rank, ranks, verifying.budget))


def join_comparison(verifying: Verifying, ranks: int, capture: Capture) -> Callable[[], None]:
    """Call it before capture starts, and what it returns after, so that the twin's patches lie over capture's."""
    rank, observers = capture.recorder.rank, list["Observer"]()

    def observe(context: Context) -> None:
        from zeroscope.simulate.twin.values.printing import Printing
        from zeroscope.simulate.twin.values.probe import Probe
        from zeroscope.simulate.twin.values.readings import Readings
        from zeroscope.simulate.twin.values.saving import Saving

        observers.append(_observer(verifying, rank, ranks))
        probe, logs = Probe(context, observers[0]), (verifying.tape_folder, verifying.role, rank)
        Printing(context, probe, printed_path(*logs), extracted_path(*logs))
        Saving(context, probe)
        Readings(context, probe)

    def switch_off(module: str, _: object) -> None:
        importlib.import_module(f"{__package__}.{module}").switch_off(capture.unguarded_patches, observers[0])

    def switch_all_off() -> None:
        if verifying.role is not Role.SHARDED:
            for library, module in _SHARDING_LIBRARIES.items():
                capture.when_imported(library, partial(switch_off, module))

    capture.beneath = observe
    return switch_all_off
