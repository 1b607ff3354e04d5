"""The two sides of a pre-emption: the run that saves and goes on, and the run that is started on what it saved."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from concurrent.futures import wait
from functools import partial
from types import ModuleType
from typing import Any, Final

from zeroscope.patching.patches import Function
from zeroscope.simulate.rehearsal.resume.states import StepMeter
from zeroscope.simulate.rehearsal.schedule.loops import Loops
from zeroscope.simulate.rehearsal.schedule.shortening import Shortening
from zeroscope.simulate.stopping import Stop
from zeroscope.trace.events import Halt, Halted
from zeroscope.trace.rehearsal_notes import (
    SNAPSHOT_WANTED,
    STEPS_COMPARED,
    Loaded,
    Rehearsing,
    Saved,
    Snapshot,
)

_TRAINING_BEGAN: Final = "training-began"
_NO_TENSORS: Final = (".py", ".pyc", ".json", ".jsonl", ".txt", ".log", ".csv", ".yaml", ".md", ".arrow", ".lock")
"""A job that reads only its log again has not resumed."""
_NATIVE_READERS: Final = {"safetensors": "safe_open", "torch": "PyTorchFileReader"}
"""They open their files with no audit event."""
_WAIT_SECONDS: Final = 120
_MOST_CHECKPOINTS: Final = 8
"""Whose next steps are noted, beside the first of each line that saves."""


class FirstRun:
    """Often one rank saves alone, and tells the others through files. All see those by the end of the next step."""

    def __init__(self, shortening: Shortening, rehearsing: Rehearsing, meter: StepMeter, loops: Loops) -> None:
        self._shortening, self._context, self._folder = shortening, shortening.context, rehearsing.folder
        self._meter, self._loops = meter, loops
        self._step = self._checkpoints = 0
        self._note_until = 0
        self._background_saves: list[Any] = []
        shortening.stages.on_save.append(self._before_save)
        self._context.after_step.insert(0, self._after_step)
        shortening.patches.when_imported("torch.distributed.checkpoint.state_dict_saver", self._watch_background_saves)

    def _watch_background_saves(self, module: ModuleType) -> None:
        def saving(original: Function) -> Function:
            def async_save(*args: Any, **kwargs: Any) -> Any:
                response = original(*args, **kwargs)
                self._background_saves.append(getattr(response, "upload_completion", response))
                return response

            return async_save

        self._shortening.patches.wrap_everywhere(module.__name__, "async_save", saving)

    def _before_save(self, path: str) -> None:
        shortening, step = self._shortening, self._context.recorder.step
        site, under_trainer = shortening.notes.site(), hasattr(shortening.trainer, "_save_checkpoint")
        shortening.notes.write(Saved(step, path, site, under_trainer, shortening.has_short_epoch))
        (self._folder / f"saved-{step}").touch()
        # The first save may be the best model's, and the checkpoint to resume from may come later.
        with contextlib.suppress(FileExistsError):
            (self._folder / f"line-{zlib.crc32(repr(site).encode())}").touch(exist_ok=False)
            (self._folder / f"new-{step}").touch()

    def _after_step(self) -> None:
        finished, self._step = self._step, self._context.recorder.step
        if finished == self._step:
            return
        if not finished and not self._context.recorder.rank:
            (self._folder / _TRAINING_BEGAN).touch()
        is_new = (self._folder / f"new-{finished}").exists()
        if is_new or ((self._folder / f"saved-{finished}").exists() and self._checkpoints < _MOST_CHECKPOINTS):
            self._checkpoints += 1
            self._note_until = finished + STEPS_COMPARED
        looks_ahead = self._note_until == finished + STEPS_COMPARED and not self._context.recorder.rank
        batches, state = self._meter.finish_step(finished, finished < self._note_until, looks_ahead)
        self._shortening.notes.write(batches)
        if state is not None:
            self._shortening.notes.write(state)
        if is_new:
            self._loops.run_on(STEPS_COMPARED - 1)
            self._wait_for_snapshot(finished)

    def _wait_for_snapshot(self, step: int) -> None:
        """No rank may go on to its next save, which could remove this checkpoint."""
        wait(self._background_saves, _WAIT_SECONDS)
        wanted, taken = self._folder / SNAPSHOT_WANTED, self._folder / f"taken-{step}"
        deadline = time.monotonic() + _WAIT_SECONDS
        if self._context.recorder.rank:
            while not taken.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            return
        wanted.touch()
        while wanted.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._shortening.notes.write(Snapshot(step))
        taken.touch()


class ResumedRun:
    def __init__(self, shortening: Shortening, rehearsing: Rehearsing, meter: StepMeter, stop: Stop) -> None:
        self._shortening, self._context, self._meter, self._stop = shortening, shortening.context, meter, stop
        self._step = self._noted = 0
        self._is_watching = True
        self._training_began = (rehearsing.folder / _TRAINING_BEGAN).stat().st_mtime
        self._context.after_step.insert(0, self._after_step)
        sys.addaudithook(self._audit)
        for module, name in _NATIVE_READERS.items():
            shortening.patches.when_imported(module, partial(self._watch_reader, name))

    def _watch_reader(self, name: str, module: ModuleType) -> None:
        def opening(original: Function) -> Function:
            def open_(filename: Any, *args: Any, **kwargs: Any) -> Any:
                self._reading(filename)
                return original(filename, *args, **kwargs)

            return open_

        self._shortening.patches.wrap_everywhere(module.__name__, name, opening)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._is_watching and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._reading(arguments[0])

    def _reading(self, path: Any) -> None:
        if not self._is_watching or not isinstance(path, str | os.PathLike) or str(path).endswith(_NO_TENSORS):
            return
        if self._shortening.files.was_given(os.fspath(path), self._training_began):
            self._is_watching = False
            self._shortening.notes.write(Loaded(self._shortening.notes.site()))

    def _after_step(self) -> None:
        finished, self._step = self._step, self._context.recorder.step
        if finished == self._step or self._noted >= STEPS_COMPARED:
            return
        # `torch.distributed.checkpoint` takes a step with no forward, to have the optimizer make its state.
        looks_ahead = not self._noted and not self._context.recorder.rank
        batches, state = self._meter.finish_step(finished, self._meter.has_trained, looks_ahead)
        if state is not None:
            self._is_watching, self._noted = False, self._noted + 1
            self._shortening.notes.write(batches)
            self._shortening.notes.write(state)
        if self._noted == STEPS_COMPARED:
            self._stop.before_next_step(Halted(Halt.ASKED, self._noted))
