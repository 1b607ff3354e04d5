"""Raises what CUDA or NCCL would, and records which tensor it was about."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cached_property
from types import FrameType
from typing import Any, NoReturn

import torch

from zeroscope.capture.stacks import Stacks
from zeroscope.origins import is_users
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.simulate.cuda.places.marks import Place, Site, certain_place
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import GpuRule, Holder, Refusal


def users_site(frame: FrameType | None) -> Site | None:
    """The innermost call of the user's."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lasti)


def _named_values(frame: FrameType | None) -> Iterator[tuple[str, Holder, Any]]:
    """What the running modules hold, outermost first for the full names; then the user's variables."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    for running in reversed(frames):
        if running.f_code.co_name == "forward" and isinstance(root := running.f_locals.get("self"), torch.nn.Module):
            for prefix, module in root.named_modules():
                members, prefix = vars(module), f"{prefix}.".removeprefix("module.").lstrip(".")
                tables = {Holder.WEIGHT: members["_parameters"], Holder.BUFFER: members["_buffers"]}
                for holder, table in {**tables, Holder.ATTRIBUTE: members}.items():
                    yield from ((prefix + name, holder, value) for name, value in dict.items(table))
    for running in frames:
        if is_users(running.f_code.co_filename):
            yield from ((name, Holder.VARIABLE, value) for name, value in list(running.f_locals.items()))


def _name_of(tensor: Any, place: Place | None) -> tuple[str, Holder]:
    """Of the tensor, or else of one on the host that it was computed from."""
    named = [entry for entry in _named_values(sys._getframe()) if isinstance(entry[2], torch.Tensor)]
    found = [entry for entry in named if entry[2] is tensor and entry[1] is not Holder.VARIABLE]
    if place is not None and place.on_host:
        sources = [entry for entry in named if certain_place(entry[2]) is place]
        found += [entry for entry in sources if entry[1] is not Holder.VARIABLE]
    found += [entry for entry in named if entry[2] is tensor]
    return found[0][:2] if found else ("", Holder.NONE)


class Refusals:
    def __init__(self, emulation: Emulation) -> None:
        self._recorder = emulation.recorder

    @cached_property
    def _stacks(self) -> Stacks:
        return Stacks(self._recorder)

    def _origin(self, place: Place | None) -> StackId:
        return NO_STACK if place is None or place.origin is None else self._stacks.resolve((NO_STACK, *place.origin))

    def refuse(
        self, rule: GpuRule, error: Exception, operator: str, tensor: Any = None, other: Place | None = None
    ) -> NoReturn:
        """The program may catch `error`, as it could on a GPU. The record leads to a finding only if it does not."""
        place, (name, holder), shape = None, ("", Holder.NONE), ()
        if tensor is not None:
            with without_torch_function():
                place, shape = certain_place(tensor), tuple(tensor.shape)
                name, holder = _name_of(tensor, place)
        refusal = Refusal(
            rule, str(error), operator, name, holder, shape, str(place or ""), self._origin(place), str(other or ""),
            self._origin(other),
        )  # fmt: skip
        self._recorder.fact(refusal)
        raise error
