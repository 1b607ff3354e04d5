"""The sampled elements of a step's gradients in both runs, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zeroscope.trace.step_notes import GradientSample, Step, StepNotes

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Gradient:
    model: str
    name: str
    on_ranks: Values
    alone: Values
    replicas_differ: bool
    """Two ranks hold the same element, with other values. `on_ranks` has those of the lowest rank."""

    @property
    def size(self) -> float:
        return float(np.linalg.norm(self.alone))


def _spread(sample: GradientSample, length: int) -> tuple[Values, NDArray[np.bool_]]:
    """All of a gradient's samples, and which of them this rank holds."""
    values, held, indices = np.zeros(length), np.zeros(length, bool), np.frombuffer(sample.indices, np.uint8)
    values[indices], held[indices] = np.frombuffer(sample.values, np.float32), True
    return values, held


def _gradient(pieces: Sequence[GradientSample], whole: GradientSample) -> Gradient:
    length = max(b"".join(sample.indices for sample in (whole, *pieces))) + 1
    alone, is_alone = _spread(whole, length)
    on_ranks, is_on_ranks, differ = np.zeros(length), np.zeros(length, bool), False
    for piece in reversed(pieces):
        values, held = _spread(piece, length)
        both = held & is_on_ranks
        differ = differ or not np.allclose(values[both], on_ranks[both], rtol=1e-2, atol=0, equal_nan=True)
        on_ranks[held] = values[held]
        is_on_ranks |= held
    both = is_alone & is_on_ranks
    return Gradient(whole.model, whole.name, on_ranks[both], alone[both], differ)


def gradients_of(ranks: Sequence[Step], alone: Step) -> list[Gradient]:
    """Those that both runs have, in the same shape."""
    found = []
    for key, whole in alone.gradients.items():
        pieces = [piece for step in ranks if (piece := step.gradients.get(key)) and piece.shape == whole.shape]
        if pieces and whole.indices:
            found.append(_gradient(pieces, whole))
    return found


def are_finite(notes: StepNotes) -> bool:
    gradients = (sample for step in notes.steps.values() for sample in step.gradients.values())
    return all(np.isfinite(np.frombuffer(sample.values, np.float32)).all() for sample in gradients)


def _side_by_side(gradients: Sequence[Gradient]) -> tuple[Values, Values]:
    on_ranks, alone = zip(*((gradient.on_ranks, gradient.alone) for gradient in gradients), strict=True)
    return np.concatenate(on_ranks), np.concatenate(alone)


def sizes(gradients: Sequence[Gradient]) -> tuple[float, float]:
    """The norm of all samples, on the ranks and on one rank."""
    on_ranks, alone = _side_by_side(gradients)
    return float(np.linalg.norm(on_ranks)), float(np.linalg.norm(alone))


def best_factor(gradients: Sequence[Gradient]) -> float:
    on_ranks, alone = _side_by_side(gradients)
    return float(on_ranks @ alone / (alone @ alone)) if alone.any() else 1.0


def relative_error(gradients: Sequence[Gradient], factor: float = 1.0) -> float:
    """How far the ranks' gradients are from `factor` times those of the one rank, as a share of the latter."""
    on_ranks, alone = _side_by_side(gradients)
    error, size = float(np.linalg.norm(on_ranks - factor * alone)), float(np.linalg.norm(factor * alone))
    return error / size if size else float(bool(error))
