"""Measurements of flat tensors. They go chunk by chunk, so that a large weight needs no copy in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch
import xxhash

from zeroscope.simulate.twin.values.allowance import Distance

_HOST_CHUNK, _DEVICE_CHUNK = 2**16, 2**24
_SAMPLES: Final = 1024
_SIGNIFICANCE: Final = 1e-6
"""The chance that two draws of one initialiser are called different."""


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def matmul_roundoff(tensor: Any) -> float:
    """With TF32, a GPU multiplies float32 matrices with the ten bits of float16."""
    if tensor.dtype is torch.float32 and tensor.device.type == "cuda":
        matmul = torch.backends.cuda.matmul
        # From torch 2.9 on, the older setting raises once a program has used the newer.
        if matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32:
            return roundoff(torch.float16)
    return roundoff(tensor.dtype)


def raw_bytes(values: Any) -> Any:
    return values.to("cpu").contiguous().view(-1).view(torch.uint8).numpy() if values.numel() else b""


def digest(values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(raw_bytes(values))


def _chunks(flat: Any) -> Iterator[slice]:
    length = _HOST_CHUNK if flat.device.type == "cpu" else _DEVICE_CHUNK
    return (slice(start, start + length) for start in range(0, len(flat), length))


def norm(values: Any) -> float:
    """In float64. On the CPU, torch's own norm in float32 is 0.2% too small for 40 million elements."""
    flat = values.reshape(-1)
    parts = (flat[chunk].double() for chunk in _chunks(flat))
    return math.sqrt(sum(float(part @ part) for part in parts))


def rms(values: Any) -> float:
    return norm(values) / math.sqrt(max(values.numel(), 1))


def sample(values: Any) -> Any:
    """Evenly spaced elements, then the root mean square of all, which shows any element that is not finite."""
    flat = values.reshape(-1)
    stride = -(-len(flat) // _SAMPLES) | 1  # An even stride would keep to some columns.
    return torch.cat([flat[::stride].cpu().double(), torch.tensor([rms(flat)], dtype=torch.float64, device="cpu")])


def finite(values: Any) -> Any:
    """In float64, with 0 in place of NaN and the infinities."""
    return values.double().nan_to_num(0, 0, 0)


def errors(sharded: Any, unsharded: Any) -> Any:
    """The absolute difference of each element. Two NaNs, or two like infinities, do not differ."""
    differences = (sharded.double() - unsharded.double()).abs_()
    if math.isfinite(differences.sum()):
        return differences
    same = (sharded == unsharded) | (sharded.isnan() & unsharded.isnan())
    return differences.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def distance(sharded: Any, unsharded: Any) -> Distance:
    error = size = product = fourth_powers = 0.0
    for chunk in _chunks(unsharded):
        differences, reference = errors(sharded[chunk], unsharded[chunk]), finite(unsharded[chunk])
        squares = reference * reference
        error += float(differences @ differences)
        size += float(squares.sum())
        product += float(finite(sharded[chunk]) @ reference)
        fourth_powers += float(squares @ squares)
    if not fourth_powers:
        return Distance(math.sqrt(error), math.sqrt(size), 1.0, 1.0)
    return Distance(math.sqrt(error), math.sqrt(size), product / size, size * size / fourth_powers)


def beyond(sharded: Any, unsharded: Any, allowed: Callable[[slice], Any]) -> Any:
    """A mask of the elements that differ by more than `allowed`, which gives the limits for a range of elements."""
    mask = torch.zeros(len(unsharded), dtype=torch.bool, device="cpu")
    for chunk in _chunks(unsharded):
        if (differences := errors(sharded[chunk], unsharded[chunk])).any():
            mask[chunk] = differences > allowed(chunk)
    return mask


def update_factor(sharded: Any, unsharded: Any, before: Any) -> float:
    """How many times as large the sharded update is. It is 1 unless too many elements agree on that for chance.

    In 16 bits most updates are about as large as the weight's last bit, so a larger rate shows only in this way.
    """
    sharded_squares = unsharded_squares = variance = 0.0
    for chunk in _chunks(before):
        start = finite(before[chunk])
        larger, smaller = ((finite(after[chunk]) - start).square_() for after in (sharded, unsharded))
        sharded_squares += float(larger.sum())
        unsharded_squares += float(smaller.sum())
        variance += float((larger - smaller).square_().sum())
    is_significant = abs(sharded_squares - unsharded_squares) > 6 * math.sqrt(variance)
    return math.sqrt(sharded_squares / unsharded_squares) if is_significant and unsharded_squares else 1.0


def alternating_signs(like: Any) -> Any:
    """1 and -1 in an irregular order, made without touching the random state."""
    index = torch.arange(like.numel(), device=like.device)
    return ((index * 2654435761 >> 15 & 1) * 2 - 1).view(like.shape).to(like.dtype)


def are_independent_draws(first: Any, second: Any) -> bool:
    """Whether the elements in which two tensors differ look like two independent draws of one initialiser."""
    differ = first != second
    first, second = first[differ].double(), second[differ].double()
    count, grid = len(first), 4 * roundoff(torch.bfloat16)
    if count == 0 or not bool((first + second).isfinite().all()):
        return False
    if count > 1 and (bool(first.min() == first.max()) or bool(second.min() == second.max())):
        return False
    # Kolmogorov and Smirnov's two-sample test, with room for the steps of a 16-bit grid.
    both = torch.cat([first[:100_000], second[:100_000]])
    shares = [torch.searchsorted(half.sort().values, both, right=True) / len(half) for half in both.chunk(2)]
    if float((shares[0] - shares[1]).abs().max()) > math.sqrt(-math.log(_SIGNIFICANCE / 2) / (len(both) / 2)) + grid:
        return False
    spread = math.sqrt(-2 * math.log(_SIGNIFICANCE) / count)
    if abs(math.log(max(rms(first), 1e-300) / max(rms(second), 1e-300))) > spread + grid:
        return False
    return count < 3 or abs(float(torch.corrcoef(torch.stack([first, second]))[0, 1])) < 0.5 + spread
