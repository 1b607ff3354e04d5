"""The sharded run's part: it writes each value to its tape, and changes nothing."""

from __future__ import annotations

from typing import Any

import torch

from zeroscope.capture.values import random_state
from zeroscope.capture.values.observer import Step, sample, update_of
from zeroscope.capture.values.pieces import Piece
from zeroscope.capture.values.tape import Subject, Writer
from zeroscope.trace.twin_notes import Where
from zeroscope.trace.verification import Quantity


class Recording:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def _put(self, subject: Subject, piece: Piece, shared: str, where: Where) -> None:
        if not self._writer.is_full:
            self._writer.put(subject, where, piece.values, shared=shared, cut=piece.cut)

    def state(self, subject: Subject, piece: Piece | None, shared: str, where: Where, last: bool) -> None:
        if piece is not None:
            self._put(subject, piece, shared, where)
        elif not last:
            self.gap("weights that were not in memory, as on NVMe or the meta device", where)

    def call(self, subject: Subject, numbered: str, where: Where) -> None:
        self._writer.put(subject, where, shared=numbered)

    def output(self, subject: Subject, piece: Piece, terms: int, where: Where) -> None:
        if not self._writer.is_full:
            self._writer.put(subject, where, sample(piece.values), cut=piece.cut, sampled=True)

    def rounded(self, output: Any) -> Any:
        return output

    def gradients(self, steps: list[Step], where: Where) -> None:
        for subject, part, shared in steps:
            self._put(subject, Piece(part.cut, part.gradient), shared and f"gradient|{shared}", where)

    def updates(self, steps: list[Step], where: Where) -> None:
        for subject, part, shared in steps:
            self._put(update_of(subject), Piece(part.cut, part.values), shared and f"update|{shared}", where)

    def saved(self, file: str, tensors: list[tuple[Subject, Piece]], where: Where) -> None:
        for subject, piece in tensors:
            self._put(subject, piece, "" if piece.cut.is_whole else f"saved|{subject.name}", where)

    def align(self, key: str, where: Where) -> None:
        self._writer.put(Subject(Quantity.ENDING, f"random|{key}"), where, random_state.current())

    def reading(self, key: str, value: Any, where: Where) -> Any:
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        self._writer.put(Subject(Quantity.ENDING, key), where, torch.tensor([value], dtype=dtype, device="cpu"))
        return value

    def gap(self, what: str, where: Where) -> None:
        self._writer.put(Subject(Quantity.ENDING, f"gap|{what}"), where)

    def end(self) -> None:
        pass
