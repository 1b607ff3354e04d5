"""With `--rehearse`: the job, stopped at a checkpoint and started again, differs from the run that went on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import KindDoc, Rule
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.rehearsal import Restored, Resume, ResumeDifference
from zeroscope.trace.verdict import Advice, Finding, Place, Severity

_AFRESH = {
    Restored.SHUFFLING: "a resumed job gets other batches than the run that went on, as when shuffling starts afresh",
    Restored.RANDOM_STATE: "random numbers, such as dropout's, start afresh in a resumed job",
}
_TITLES = {
    Restored.WEIGHTS: "a resumed job does not have the weights of its checkpoint",
    Restored.OPTIMIZER_STATE: "a resumed job does not have the optimizer's state",
    Restored.STEP_COUNT: "a resumed job does not have the optimizer's count of steps",
    Restored.LEARNING_RATE: "a resumed job does not go on with its learning rate's schedule",
    Restored.BATCHES: "a resumed job does not go on where it was in its data",
}
_CAUSES = {
    Restored.WEIGHTS: FindingCause.WEIGHTS_NOT_RESTORED,
    Restored.OPTIMIZER_STATE: FindingCause.OPTIMIZER_NOT_RESTORED,
    Restored.STEP_COUNT: FindingCause.STEP_COUNT_NOT_RESTORED,
    Restored.LEARNING_RATE: FindingCause.SCHEDULE_NOT_RESTORED,
    Restored.BATCHES: FindingCause.DATA_POSITION_NOT_RESTORED,
}
_WHOLE_STATE = (
    "Under sharding, every rank has its own part: use `engine.save_checkpoint` and `engine.load_checkpoint` under "
    "DeepSpeed, and `get_state_dict`, `torch.distributed.checkpoint` and `set_state_dict` under FSDP."
)
_ADVICE = {
    Restored.WEIGHTS: "Check that these are in the checkpoint under the names that the load looks for, that every rank "
    "loads them, and that nothing initialises them after the load.",
    Restored.OPTIMIZER_STATE: "Save `optimizer.state_dict()` with the model, and give it to `load_state_dict` of the "
    f"optimizer that trains. {_WHOLE_STATE}",
    Restored.STEP_COUNT: "Restore the optimizer with `load_state_dict`, which brings the `step` of each weight along.",
    Restored.LEARNING_RATE: "Save the scheduler's `state_dict()` with the optimizer's. Build the scheduler before you "
    "load the optimizer, and then load both. A rate that you compute yourself needs the step from the checkpoint.",
    Restored.BATCHES: "Save the number of batches that this epoch has had, and skip as many after the load, as "
    "accelerate's `skip_first_batches` does. Or save the loader's state, with torchdata's `StatefulDataLoader`.",
}
_LEAVES_OUT = re.compile(r"load_(optimizer|lr_scheduler)_states\s*=\s*False|load_module_only\s*=\s*True")
_UNDER_TRAINER = {
    Restored.WEIGHTS: "The `Trainer` restores the model that it was given. Check for code that edits the weights after "
    "its load, as in `on_train_begin`, and for a model or a module that it does not save.",
    Restored.OPTIMIZER_STATE: "Resume with `trainer.train(resume_from_checkpoint=...)`, from a checkpoint that was "
    "saved without `save_only_model`. Loading it with `from_pretrained` brings only the weights.",
    Restored.LEARNING_RATE: "The `Trainer` restores the scheduler that it makes, or that you give it in `optimizers`. "
    "Check for `save_only_model`, and for code that sets the learning rate or makes a new scheduler after the load.",
    Restored.BATCHES: "Leave `ignore_data_skip` off, and resume with `trainer.train(resume_from_checkpoint=...)`.",
}


class ResumeMismatch(Rule):
    doc = KindDoc(
        "resume-mismatch",
        "With `--rehearse`: the job, stopped at a checkpoint and started again, differs from the one that went on",
        "A scheduler ends a job and starts the same command again. `--rehearse` does that after the first checkpoint, "
        "and compares the next steps with those of the run that went on: weights, optimizer state, step count, "
        "learning rate and batches. This finding is the first of those that differs. Nothing raises when a part is "
        "missing: the loss jumps, the rate warms up again, or the same data is seen twice.\n\n"
        "Batches that are only repeated or skipped are a warning. Shuffling and dropout that start afresh are a note.",
        wrong="""\
if os.path.isdir("last"):
    engine.load_checkpoint("last")
for step in range(3000):  # from 0 again, so a resumed job warms up again
    engine.optimizer.param_groups[0]["lr"] = 0.01 * min(step / 100, 1)
    train_one_step()
    if (step + 1) % 20 == 0:
        engine.save_checkpoint("last")""",
        right="""\
if os.path.isdir("last"):
    engine.load_checkpoint("last")
for step in range(engine.global_steps, 3000):
    engine.optimizer.param_groups[0]["lr"] = 0.01 * min(step / 100, 1)
    train_one_step()
    if (step + 1) % 20 == 0:
        engine.save_checkpoint("last")""",
    )

    def findings(self) -> Iterator[Finding]:
        """Those of the resumed run itself come first, as they explain what it lacks."""
        if (rehearsal := self.context.about.rehearsal) is None:
            return
        resume = rehearsal.resume
        yield from resume.findings
        if lost := [difference for difference in resume.differences if difference.what not in _AFRESH]:
            yield self._mismatch(resume, lost)
        elif resume.differences:
            first = resume.differences[0]
            yield Finding(self.doc.name, Severity.NOTE, _AFRESH[first.what], first.ranks, site=resume.loaded_at)

    def _mismatch(self, resume: Resume, lost: Sequence[ResumeDifference]) -> Finding:
        first, site = lost[0], resume.loaded_at or resume.saved_at
        places = [
            Place("saved", f"`{resume.checkpoint}` after step {resume.step:,}", resume.saved_at),
            Place("compared", first.subject),
            Place("went on", first.went_on),
            Place("resumed", first.resumed),
        ]
        if len(lost) > 1:
            places.append(Place("also differs", ", ".join(difference.what for difference in lost[1:])))
        why = because(_CAUSES[first.what])
        advice = (_UNDER_TRAINER if resume.under_trainer else _ADVICE).get(first.what, _ADVICE[first.what])
        if site and first.what not in (Restored.WEIGHTS, Restored.BATCHES) and (word := _LEAVES_OUT.search(site.text)):
            advice = f"Remove `{word[0]}`, which has the load leave that out."
        return Finding(
            self.doc.name,
            Severity.WARNING if first.what is Restored.BATCHES else Severity.ERROR,
            _TITLES[first.what],
            first.ranks,
            first.model or None,
            first.names,
            site,
            (site,) if site else (),
            label="the job resumed here" if resume.loaded_at else "",
            cause=why.cause,
            why=why.text,
            places=tuple(places),
            advice=(Advice(advice),),
            step=resume.step,
        )
