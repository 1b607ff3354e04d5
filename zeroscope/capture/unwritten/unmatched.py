"""Records a lenient load whose keys missed the weights, unless the program makes up for it before a forward."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.loads import Load, Loads, local_digest, weight_in
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.unwritten.keys import Shapes, renaming
from zeroscope.capture.unwritten.slot import modules_of
from zeroscope.capture.uses.callers import caller_of
from zeroscope.origins import is_users
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import FROM_PRETRAINED, UnmatchedKeys

_PROBES = 4
_LONGEST_KEY = 300


def _plain(key: str) -> str:
    """A checkpointing wrapper and FSDP1 leave their levels out of a state dict, and not always out of the report."""
    return key.replace("_checkpoint_wrapped_module.", "").replace("_fsdp_wrapped_module.", "")


def _shape(value: Any) -> tuple[int, ...] | None:
    with without_tracing():
        return tuple(value.shape) if isinstance(value, torch.Tensor) and not value.is_nested and value.numel() else None


def _form(weight: Weight) -> object:
    """Digests of one weight can be compared while this stays the same."""
    return weight.layout.capabilities.shards, None if weight.tensor is None else weight.tensor.dtype


@dataclass
class _Open:
    fact: UnmatchedKeys
    stack: StackId
    keys: frozenset[str]
    weights: list[Weight]
    probes: list[tuple[Weight, object, str]]
    """A few of the weights, each with its form and its digest after the load."""


class UnmatchedLoads:
    def __init__(self, context: Context, loads: Loads) -> None:
        self._context = context
        self._open: list[_Open] = []
        self._fitted: set[int] = set()
        """The hashes of the sets of keys that have matched some module since the last forward."""
        loads.after_load.append(self._after_load)
        loads.at_forward.append(self._record)
        context.before_sharding.append(lambda *_: self._drop_written())
        context.at_any_end.append(self._record)
        loads.after_from_pretrained.append(self._after_from_pretrained)

    def _after_from_pretrained(self, model: Any, report: Any) -> None:
        if report.missing_keys and report.unexpected_keys:
            missing, unused = set(report.missing_keys), dict.fromkeys(sorted(report.unexpected_keys))
            self._note(model, FROM_PRETRAINED, missing, unused, len(self._places(model).keys() - missing))

    def _places(self, model: Any) -> dict[str, tuple[Any, str]]:
        node = self._context.models.node
        return {
            _plain(prefix) + name: (owner, name)
            for prefix, owner in modules_of(model)
            for name in (*vars(owner).get("_parameters", ()), *node(owner).flattened)
            if name in node(owner).flattened
            or (dict.get(owner._parameters, name) is not None and name != "_flat_param")
        }

    def _after_load(self, load: Load) -> None:
        if not isinstance(load.state, Mapping):
            return
        missing = set(map(_plain, getattr(load.result, "missing_keys", ())))
        strays = set(map(_plain, getattr(load.result, "unexpected_keys", ())))
        if self._open:
            places = [place for name, place in self._places(load.model).items() if name not in missing]
            loaded = {weight_in(self._context, *place) for place in places}
            for earlier in self._open:
                earlier.weights = [weight for weight in earlier.weights if weight not in loaded]
        keys = frozenset(key for key in load.state if isinstance(key, str))
        unused = {key: load.state[key] for key in sorted(keys) if _plain(key) in strays}
        if matched := len(keys) - len(unused):
            self._fitted.add(hash(keys))
        if missing and (unused or not matched):
            nested = (key for key, value in unused.items() if isinstance(value, dict) and _holds(value, missing))
            is_direct = is_users(caller_of(load.caller)[0].f_code.co_filename)
            shapes = {key: _shape(value) for key, value in unused.items() if isinstance(value, torch.Tensor)}
            self._note(load.model, "load_state_dict", missing, shapes, matched, keys, next(nested, ""), is_direct)

    def _note(
        self,
        model: Any,
        by: str,
        missing: Collection[str],
        unused: Shapes,
        matched: int,
        keys: frozenset[str] = frozenset(),
        nested: str = "",
        is_direct: bool = False,
    ) -> None:
        context = self._context
        places = {name: place for name, place in self._places(model).items() if name in missing}
        shapes = {name: _shape(dict.get(owner._parameters, attribute)) for name, (owner, attribute) in places.items()}
        pairs, by_wrappers = renaming(unused, shapes)
        if not places or (matched and not pairs):
            return
        module = context.models.number(model)
        meant = {name: key for key, name in pairs.items()}
        names = [name for name in places if name in meant or not meant]
        key, name = meant.get(names[0], next(iter(unused), "")), names[0]
        found = (weight_in(context, *places[name]) for name in names)
        weights = list(dict.fromkeys(filter(None, found)))
        fact = UnmatchedKeys(
            module,
            (),
            by,
            matched,
            len(keys) - matched if keys else len(unused),
            len(pairs),
            key[:_LONGEST_KEY],
            name,
            by_wrappers,
            nested[:_LONGEST_KEY],
            is_direct,
            allowed.get(),
        )
        probes = [(weight, _form(weight), local_digest(context, weight)) for weight in weights[:_PROBES]]
        self._open.append(_Open(fact, context.stacks.take(sys._getframe()), keys, weights, probes))

    def _was_written(self, load: _Open) -> bool:
        """As by a program that goes through the missing keys, and copies each by hand."""
        return any(
            digest and _form(weight) == form and local_digest(self._context, weight) not in (digest, "")
            for weight, form, digest in load.probes
        )

    def _drop_written(self) -> None:
        self._open = [load for load in self._open if not self._was_written(load)]

    def _record(self) -> None:
        self._drop_written()
        loads, fitted, self._open, self._fitted = self._open, self._fitted, [], set()
        for load in loads:
            # One checkpoint may be offered to several modules, of which some have no part in it.
            is_for_another = not load.fact.matched and not load.fact.renamed and hash(load.keys) in fitted
            if load.weights and not is_for_another:
                numbers = tuple(weight.id for weight in load.weights)
                self._context.recorder.fact(structs.replace(load.fact, parameters=numbers), load.stack)


def _holds(inner: dict[Any, Any], names: Collection[str]) -> bool:
    """It is a state dict with some of these names, whatever their prefix."""
    keys = {key: None for key in inner if isinstance(key, str)}
    return any(key in names for key in keys) or bool(renaming(keys, dict.fromkeys(names)).pairs)
