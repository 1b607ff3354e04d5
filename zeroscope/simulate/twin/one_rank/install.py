"""Has a rank note its steps. The user's ranks also keep their batches, which the one rank is then given."""

from __future__ import annotations

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Patches
from zeroscope.simulate.twin.one_rank.batches import BatchFeeder, BatchKeeper
from zeroscope.simulate.twin.one_rank.draws import DrawFeeder, DrawKeeper
from zeroscope.simulate.twin.one_rank.following import Following
from zeroscope.simulate.twin.one_rank.kept import KeptReader, KeptWriter
from zeroscope.simulate.twin.one_rank.steps import StepRecorder
from zeroscope.simulate.twin.one_rank.world_of_one import fit_settings_to_one_rank
from zeroscope.simulate.twin.values.probe import Probe
from zeroscope.trace.step_notes import StepNotes, step_notes_path, write_step_notes
from zeroscope.trace.twin_notes import Feeding, Verifying


def note_steps(context: Context, probe: Probe, verifying: Verifying, patches: Patches) -> None:
    """`patches` are those that change the program, and lie over capture's."""
    observer, rank = probe.observer, context.recorder.rank
    notes = observer.notes if isinstance(observer, Following) else StepNotes()
    StepRecorder(context, probe, notes)
    if isinstance(observer, Following):
        fit_settings_to_one_rank(patches)
        if verifying.feeding is not Feeding.OWN:
            kept = KeptReader(verifying.folder, verifying.ranks, verifying.feeding)
            BatchFeeder(context, probe, kept, notes)
            DrawFeeder(context, probe, kept, notes)
    else:
        writer = KeptWriter(verifying.folder, rank)
        BatchKeeper(context, probe, writer)
        DrawKeeper(context, probe, writer)
    path = step_notes_path(verifying.folder, verifying.role, rank)
    context.at_any_end.append(lambda: write_step_notes(path, notes))
