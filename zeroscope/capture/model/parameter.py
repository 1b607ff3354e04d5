"""What capture knows of one weight, whichever system holds it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from zeroscope.capture.identity import IdentityTable
from zeroscope.trace.catalog import NO_MODULE, NO_STACK, ModelId, ModuleId, Parameter, ParameterId, Shard, System
from zeroscope.trace.events import Cause, Guard, State


class Layout:
    """How a system stores a weight. This one keeps it whole. A system's own state of a weight belongs here."""

    system = System.PLAIN
    capabilities = system.capabilities
    shard_numel = 0
    """The elements that this rank puts into a gather of this weight alone, where a system gathers so."""
    open_blocks = 0
    """The program's blocks, such as `GatheredParameters`, that have promised the weight whole."""
    has_engine = False
    """An engine steps it, and not an optimizer of the program's."""
    quietly: Callable[..., AbstractContextManager[Any]] = nullcontext
    """Inside, a weight's attributes are read without a report."""

    def __init_subclass__(cls) -> None:
        cls.capabilities = cls.system.capabilities

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(map(int, tensor.shape))

    def traits(self, tensor: Any) -> dict[str, Any]:
        """The fields of `Parameter` that depend on the system."""
        return {}

    def shard(self, number: ParameterId, tensor: Any) -> Shard:
        return Shard(number, self.shape(tensor), 0, int(tensor.numel()), device=tensor.device.type)

    def local(self, weight: Weight, part: str) -> Any:
        """This rank's piece of `weight`, `grad`, `master` or an optimizer state, or None."""
        tensor = weight.tensor
        if part in ("weight", "grad"):
            return tensor.data if part == "weight" else tensor.grad
        optimizer = weight.optimizer() if weight.optimizer else None
        return optimizer.state.get(tensor, {}).get(part) if optimizer else None

    def is_watched_apart(self, weight: Weight, tensor: Any) -> bool:
        """The system's adapter decides which uses of this tensor, the weight or an alias of it, are recorded."""
        return False

    def guard(self, weight: Weight) -> Guard:
        return Guard.HOOK

    def holders(self, weight: Weight, modules: Iterable[Any]) -> list[Any]:
        """Those of `modules` whose hooks keep it gathered now, where the system keeps such a list."""
        return []

    def needs_backward_check(self, weight: Weight) -> bool:
        """Whether backward relies on a hook to bring the weight back."""
        return False

    def changed_by(self, weight: Weight, tensor: Any) -> list[Weight]:
        """The weights that change when an optimizer steps `tensor`, one of the forms of `weight`."""
        return [weight]

    def ranks(self, weight: Weight) -> tuple[int, ...]:
        """The ranks that take part in `gather`."""
        return ()

    def gather(self, weight: Weight) -> None:
        """Make the weight whole, for `--keep-going`."""

    def release(self, weight: Weight, updated: bool) -> None:
        """Undo `gather`."""


class Replicated(Layout):
    system = System.REPLICATED


WHOLE = Layout()
REPLICATED = Replicated()


class Weight:
    def __init__(self, number: ParameterId, table: IdentityTable[Weight]) -> None:
        self.id = number
        self.layout: Layout = WHOLE
        self.model = ModelId(0)
        self.key = f"unnamed:{number}"
        self.names: tuple[str, ...] = ()
        self.owners: tuple[ModuleId, ...] = ()
        self.replaced = False
        self.optimizer: Any = None
        """A weak reference to the optimizer that steps it."""
        self.fragment: Callable[[str], tuple[int, Any] | None] | None = None
        """Where an optimizer cuts flat what it keeps of a whole weight: this rank's first element, and its values."""
        self.engine: Any = None
        """The `WrappedModel` whose hooks gather it."""
        self.gradients: Any = None
        """The `GradientHolder` of its gradient, where `.grad` does not simply hold it."""
        self.unfrozen: Any = None
        """A mark of where the program last set `requires_grad`."""

        self.state = State.GATHERED
        self.gathered_by = self.released_by = Cause.NONE
        self.gathered_stack = self.released_stack = NO_STACK
        self.gathered_for: ModuleId = NO_MODULE
        """The module whose hook began its latest gather."""
        self.gathers = 0
        """Counts releases, so that an alias can tell whether it is of the present gather."""
        self.changes = 0
        """Counts the times that its values changed."""
        self.written = False
        """It was written to since it was gathered."""
        self.unread = False
        """Nothing has used that write yet."""
        self.lost = False
        """A write to it was lost, and no gather has come since."""

        self._table = table
        self._address = 0
        self._flat: weakref.ref[Any] | None = None

    def bind(self, tensor: Any) -> None:
        """Let `tensor` stand for the weight from now on."""
        self._table.put(tensor, self)
        self._address = id(tensor)

    def bind_flat(self, flat: Any) -> None:
        """Let a tensor that also holds other weights stand for this one."""
        self._flat = weakref.ref(flat)

    @property
    def tensor(self) -> Any:
        if self._flat is not None:
            return self._flat()
        return self._table.object(self._address) if self._table.by_id.get(self._address) is self else None

    def describe(self, unbound: Any = None) -> Parameter:
        with self.layout.quietly():
            return self._describe(self.tensor if unbound is None else unbound, self.layout)

    def _describe(self, tensor: Any, layout: Layout) -> Parameter:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Parameter(
            self.key,
            self.model,
            self.names,
            self.owners,
            layout.shape(tensor),
            dtype,
            tensor.element_size(),
            layout.system,
            trainable=tensor.requires_grad,
            replaced=self.replaced,
            **layout.traits(tensor),
        )

    def shard(self) -> Shard:
        with self.layout.quietly():
            return self.layout.shard(self.id, self.tensor)

    def local(self, part: str) -> Any:
        """This rank's piece of `weight`, `grad`, `master` or an optimizer state. It takes no collective."""
        return None if self.tensor is None else self.layout.local(self, part)
