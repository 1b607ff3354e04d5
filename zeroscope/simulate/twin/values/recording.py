"""The sharded run's part: it writes each value to its tape."""

from __future__ import annotations

import os
from typing import Any

import torch

from zeroscope.capture.model.regions import TensorPiece
from zeroscope.simulate.twin.values import random_state
from zeroscope.simulate.twin.values.measuring import sample
from zeroscope.simulate.twin.values.observer import Observer, WeightInStep, update_of
from zeroscope.simulate.twin.values.tape import GAP, Destination, Entry, Save, Subject, Tape, TapeWriter
from zeroscope.simulate.twin.values.turns import Turns
from zeroscope.trace.twin_notes import Where
from zeroscope.trace.verification import Quantity


class Recording(Observer):
    """In the user's own run. It changes nothing."""

    def __init__(self, writer: TapeWriter) -> None:
        self._writer = writer
        self._seen_states: set[str] = set()

    def _entry(self, subject: Subject, piece: TensorPiece, shared: str, where: Where, always: bool = False) -> Entry:
        return Entry(subject, where, shared, piece.region, self._writer.store(piece.values, always))

    def _write_aid(self, key: str, values: Any, where: Where) -> None:
        """What the twin needs to follow this run, and does not compare."""
        self._writer.write(Entry(Subject(Quantity.ENDING, key), where, stored=self._writer.store(values, always=True)))

    def state(self, subject: Subject, piece: TensorPiece | None, shared: str, where: Where, at_end: bool) -> None:
        if piece is not None:
            name = subject.key.partition("|")[2]
            self._writer.write(self._entry(subject, piece, shared, where, always=name not in self._seen_states))
            self._seen_states.add(name)
        elif not at_end:
            self.gap("weights that were not in memory, as on NVMe or the meta device", where)

    def call(self, subject: Subject, numbered: str, where: Where) -> None:
        self._writer.write(Entry(subject, where, numbered))

    def output(self, subject: Subject, piece: TensorPiece, sum_length: int, where: Where) -> None:
        stored = self._writer.store(sample(piece.values))
        self._writer.write(Entry(subject, where, region=piece.region, stored=stored, sampled=True))

    def gradients(self, weights: list[WeightInStep], held: list[Any], passes: int, where: Where) -> None:
        for weight in weights:
            piece, shared = TensorPiece(weight.region, weight.gradient), weight.shared and f"gradient|{weight.shared}"
            self._writer.write(self._entry(weight.subject, piece, shared, where))

    def updates(self, weights: list[WeightInStep], where: Where) -> None:
        for weight in weights:
            piece, shared = TensorPiece(weight.region, weight.values), weight.shared and f"update|{weight.shared}"
            self._writer.write(self._entry(update_of(weight.subject), piece, shared, where))

    def saved(self, destination: Destination, tensors: dict[str, TensorPiece], where: Where) -> None:
        entries = {}
        for name, piece in tensors.items():
            key, file = f"{destination.key}|{name}", os.path.basename(destination.path)
            entries[name] = self._entry(Subject(Quantity.SAVED, key, name=name, file=file), piece, "", where)
        self._writer.write(Save(destination, where, entries))

    def share_random_state(self, key: str, where: Where) -> None:
        self._write_aid(random_state.KEY + key, random_state.current(), where)

    def reading(self, key: str, value: Any, where: Where) -> Any:
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        self._write_aid(key, torch.tensor([value], dtype=dtype, device="cpu"), where)
        return value

    def gap(self, what: str, where: Where) -> None:
        self._writer.write(Entry(Subject(Quantity.ENDING, GAP + what), where))


class RecordingInTurns(Recording):
    """In a trial that runs beside its twin. It stores every value, until the twin has compared it."""

    def __init__(self, writer: TapeWriter, turns: Turns) -> None:
        super().__init__(writer)
        self._turns = turns
        writer.begin_step(0)

    def next_step(self, step: int) -> None:
        if self._turns.wait_for_twin(step):
            self._writer.begin_step(step)


class Replay(RecordingInTurns):
    """It repeats an earlier sharded run, with that run's random states and clock readings."""

    def __init__(self, writer: TapeWriter, turns: Turns, original: Tape) -> None:
        super().__init__(writer, turns)
        self._original = original

    def share_random_state(self, key: str, where: Where) -> None:
        if (entry := self._original.entries.get(random_state.KEY + key)) is not None:
            random_state.restore(self._original.values(entry))
        super().share_random_state(key, where)

    def reading(self, key: str, value: Any, where: Where) -> Any:
        entry = self._original.entries.get(key)
        if entry is not None and not isinstance(value, bool):  # Whether a step overflows is this run's own result.
            value = type(value)(self._original.values(entry).item())
        return super().reading(key, value, where)
