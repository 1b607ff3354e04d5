"""Shortens the schedule of Lightning's `Trainer`."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import Any, Final

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.simulate.rehearsal.schedule.batches import most_batches
from zeroscope.simulate.rehearsal.schedule.shortening import INTERVAL, MOST_ACCUMULATION, Shortening
from zeroscope.trace.events import JobStage
from zeroscope.trace.rehearsal_notes import STEPS_COMPARED

declare_role(__name__, CallerRole.DISPATCH)

_EPOCHS: Final = 2


def _cut_loaders(trainer: Any, kinds: tuple[str, ...]) -> None:
    """For streams, and for samplers of the program's own. A share of a short loader would round to no batch."""
    most = most_batches(trainer.accumulate_grad_batches)
    for name in (f"limit_{kind}_batches" for kind in kinds):
        limit = getattr(trainer, name)
        setattr(trainer, name, min(limit, most) if isinstance(limit, int) else most if limit else limit)


def _cut_schedule(shortening: Shortening, trainer: Any) -> None:
    cut, loop = shortening.cut_field, trainer.fit_loop
    cut(trainer, "accumulate_grad_batches", MOST_ACCUMULATION)
    cut(trainer, "log_every_n_steps", 1)
    cut(trainer, "check_val_every_n_epoch", 1)
    cut(trainer, "val_check_interval", INTERVAL * trainer.accumulate_grad_batches)
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        trainer._val_check_time_interval, trainer.val_check_interval = None, INTERVAL * trainer.accumulate_grad_batches
    loop.min_epochs = loop.epoch_loop.min_steps = None
    if shortening.steps:
        loop.epoch_loop.max_steps = shortening.steps
    else:
        cut(loop.epoch_loop, "max_steps", most_batches(1) + STEPS_COMPARED)
        cut(loop, "max_epochs", _EPOCHS)
        loop.max_epochs = _EPOCHS if loop.max_epochs in (None, -1) else loop.max_epochs
    for callback in trainer.checkpoint_callbacks:
        cut(callback, "_every_n_train_steps", INTERVAL, "every_n_train_steps")
        cut(callback, "_every_n_epochs", 1, "every_n_epochs")
        if getattr(callback, "_train_time_interval", None) is not None:
            callback._train_time_interval, callback._every_n_train_steps = None, INTERVAL


def _patch(shortening: Shortening, module: ModuleType) -> None:
    stages = shortening.stages

    def running(original: Function) -> Function:
        def run(trainer: Any, model: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
            if isinstance(ckpt_path, str | os.PathLike):
                ckpt_path = shortening.files.in_place_of(ckpt_path)
            if trainer.state.fn != "fit":
                _cut_loaders(trainer, ("val", "test", "predict"))
                with stages.evaluating(), shortening.under(trainer, 0):
                    return original(trainer, model, ckpt_path, **kwargs)
            _cut_schedule(shortening, trainer)
            _cut_loaders(trainer, ("train", "val"))
            with shortening.under(trainer, trainer.accumulate_grad_batches):
                result = original(trainer, model, ckpt_path, **kwargs)
            stages.enter(JobStage.EXPORT)
            return result

        return run

    shortening.patches.wrap(module.Trainer, "_run", running)


def install(shortening: Shortening) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        shortening.patches.when_imported(f"{package}.trainer.trainer", partial(_patch, shortening))
