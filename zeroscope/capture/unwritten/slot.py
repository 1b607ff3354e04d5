"""A module's weight or buffer that was given memory with no values."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from zeroscope.capture.model.registry import Models, walk
from zeroscope.capture.unwritten.marks import local_memory
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import Missed

_FSDP1_LEVEL = "_fsdp_wrapped_module"


def tensors_of(module: Any) -> Iterator[tuple[str, Any]]:
    """A module's own weights and buffers."""
    for table in ("_parameters", "_buffers"):
        yield from ((name, tensor) for name, tensor in vars(module).get(table, {}).items() if tensor is not None)


def modules_of(root: Any) -> list[tuple[str, Any]]:
    """A module and those below it, each with the prefix of its keys in a state dict."""
    return [("", root), *((f"{path}.".replace(f"{_FSDP1_LEVEL}.", ""), module) for path, module, _ in walk(root))]


def lineage(models: Models, module: Any) -> list[Any]:
    """A module and those above it, innermost first."""
    found: list[Any] = []
    while module is not None and not any(holder is module for holder in found):
        found.append(module)
        module = models.parent(module)
    return found


class TensorPlace(NamedTuple):
    """A place in a module, before it gets its memory."""

    module: Any
    attribute: str
    identity: int
    """Of the tensor there. Tied places have the same."""
    on_meta: bool = False


@dataclass(eq=False)
class Slot:
    """It goes by its module and attribute, as every system puts other tensors there."""

    module: weakref.ref[Any]
    attribute: str
    by: str
    stack: StackId
    sparse: bool
    """Only some stretches of it were marked."""
    allowed: bool
    twin: Slot | None = None
    """The slot that had the same tensor until then."""
    partly: bool = False
    reported: bool = False
    loader: str = ""
    load_stack: StackId = NO_STACK
    missed: Missed = Missed.UNKNOWN
    stray_key: str = ""
    called_as: str = ""
    """Its name, once its model has been called with it still marked."""
    graph_stack: StackId = NO_STACK
    """Where a graph that takes it was compiled."""

    @property
    def tensor(self) -> Any:
        """Indexing `_parameters` would make DeepSpeed gather. FSDP1 keeps its views as plain attributes."""
        module = self.module()
        scope = {} if module is None else vars(module)
        for table in (scope.get("_parameters", {}), scope.get("_buffers", {}), scope):
            if (found := dict.get(table, self.attribute) if isinstance(table, dict) else None) is not None:
                return found
        return None

    @property
    def is_buffer(self) -> bool:
        return self.attribute in getattr(self.module(), "_buffers", ())

    @property
    def is_saved(self) -> bool:
        return self.attribute not in getattr(self.module(), "_non_persistent_buffers_set", ())

    @property
    def is_flattened(self) -> bool:
        """FSDP1 has moved it into a flat parameter."""
        return self.attribute in getattr(self.module(), "__dict__", ())

    def kept_memory(self, models: Models) -> Any:
        """Where this rank keeps its values between uses. Under FSDP1 that may hold other weights too."""
        tensor, module = self.tensor, self.module()
        if tensor is None:
            return None
        if (weight := models.weights.get(tensor)) is not None and weight.layout.capabilities.has_placeholders:
            memory, shard = local_memory(weight.local("weight")), weight.shard()
            return None if memory is None else memory.detach()[: shard.stop - shard.start]  # without its padding
        if self.is_flattened:
            flats = (dict(tensors_of(ancestor)).get("_flat_param") for ancestor in lineage(models, module))
            tensor = next((flat for flat in flats if flat is not None), tensor)
        return local_memory(tensor)

    def name(self, top: Any) -> str:
        return next((prefix for prefix, module in modules_of(top) if module is self.module()), "") + self.attribute
