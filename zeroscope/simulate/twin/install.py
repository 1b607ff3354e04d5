"""Gives a rank its part in a comparison: to record its values, to be the twin that checks them, or the one rank."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Final, cast

from zeroscope.capture.context import Context
from zeroscope.capture.session import Capture
from zeroscope.patching.layers import Layer
from zeroscope.patching.patches import Patches
from zeroscope.trace.twin_notes import Role, Verifying, extracted_path, printed_path

if TYPE_CHECKING:
    from zeroscope.simulate.twin.values.observer import Observer, Reference

_SHARDING_LIBRARIES: Final = (
    "deepspeed",
    "accelerate.utils.deepspeed",
    "lightning.pytorch.callbacks.model_summary",
    "pytorch_lightning.callbacks.model_summary",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
)


def _switch_off(library: str, patches: Patches, checking: Reference) -> None:
    """Take a library's sharding away. Our module for it imports it, so the program must have done so first."""
    if library == "deepspeed":
        from zeroscope.simulate.twin.unsharded.deepspeed import switch_off
    elif library.startswith("accelerate."):
        from zeroscope.simulate.twin.unsharded.accelerate import switch_off
    elif library == "torch.distributed.fsdp":
        from zeroscope.simulate.twin.unsharded.fsdp import switch_off
    elif library == "torch.distributed.tensor.parallel":
        from zeroscope.simulate.twin.unsharded.tensor_parallel import switch_off
    else:
        from zeroscope.simulate.twin.unsharded.lightning import switch_off
    switch_off(patches, checking)


def _observer(verifying: Verifying, rank: int, ranks: int) -> Observer:
    from zeroscope.simulate.twin.one_rank.following import Following
    from zeroscope.simulate.twin.values.checking import Checking
    from zeroscope.simulate.twin.values.comparison import Comparison
    from zeroscope.simulate.twin.values.recording import Recording, RecordingInTurns, Replay
    from zeroscope.simulate.twin.values.tape import Tape, TapeWriter
    from zeroscope.simulate.twin.values.turns import Turns

    if verifying.role is Role.ONE_RANK:
        return Following(verifying.folder, verifying.ranks)
    tapes, is_twin = verifying.tape_folder, verifying.role is not Role.SHARDED
    turns = Turns(tapes, rank, ranks, is_twin) if verifying.in_turns else None
    if is_twin:
        return Checking(Comparison(verifying.folder, tapes, verifying.role, rank, ranks), verifying.suspects, turns)
    if turns is None:
        return Recording(TapeWriter(tapes, rank, ranks, verifying.budget))
    writer = TapeWriter(tapes, rank, ranks, math.inf)
    return Replay(writer, turns, Tape(verifying.folder, rank)) if verifying.replay else RecordingInTurns(writer, turns)


def join_comparison(verifying: Verifying, ranks: int, capture: Capture) -> Callable[[], None]:
    """Call it before capture starts, and what it returns after: a library that is loaded already is patched at once."""
    patches = Patches(Layer.TWIN)
    rank, observers = capture.recorder.rank, list["Observer"]()

    def observe(context: Context) -> None:
        from zeroscope.capture.adapters.unsupported import NOT_COMPILED
        from zeroscope.simulate.twin import one_rank, values
        from zeroscope.simulate.twin.one_rank.install import note_steps
        from zeroscope.simulate.twin.values.printing import Printing
        from zeroscope.simulate.twin.values.probe import Probe
        from zeroscope.simulate.twin.values.readings import Readings
        from zeroscope.simulate.twin.values.saving import Saving

        NOT_COMPILED.update((values.__name__, one_rank.__name__))
        observers.append(_observer(verifying, rank, ranks))
        probe, logs = Probe(context, observers[0]), (verifying.tape_folder, verifying.role, rank)
        if verifying.role is not Role.ONE_RANK:
            Printing(context, probe, printed_path(*logs), extracted_path(*logs))
            Saving(context, probe)
        Readings(context, probe)
        if verifying.ranks:
            note_steps(context, probe, verifying, patches)

    def switch_off(library: ModuleType) -> None:
        _switch_off(library.__name__, patches, cast("Reference", observers[0]))

    def switch_all_off() -> None:
        if verifying.role is not Role.SHARDED:
            capture.context.patches.later(patches.undo)
            for library in _SHARDING_LIBRARIES:
                patches.when_imported(library, capture.context.boundary.guard(switch_off))

    capture.before_adapters = observe
    return switch_all_off
