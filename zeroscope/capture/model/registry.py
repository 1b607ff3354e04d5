"""Finds the models in the process, and gives their modules and weights numbers and names.

A weight is often partitioned before its module has a parent. So it gets its number at once and
its name later: `refresh` walks the models that changed and defines anew what differs.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from msgspec import structs

from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import WHOLE, Weight
from zeroscope.capture.recorder import Recorder
from zeroscope.capture.stacks import Mark
from zeroscope.origins import is_users
from zeroscope.trace.catalog import NO_MODULE, Model, ModelId, Module, ModuleId, ParameterId, Shard
from zeroscope.trace.events import Cause, Change, Kind, State
from zeroscope.trace.streams.stream import Definition

_WRAPPERS = frozenset(
    {"DeepSpeedEngine", "InferenceEngine", "DistributedDataParallel", "OptimizedModule", "FullyShardedDataParallel"}
)
EARLIER = "earlier "
"""In a model's label, before a variable that has since been bound to another model."""
under_fsdp1: IdentityTable[bool] = IdentityTable()
"""FSDP1's wrappers, and the modules in them. Paths and names go past such a wrapper, and past one that checkpoints."""


def own_parameters(module: Any) -> list[tuple[str, Any]]:
    """A module's own weights. Indexing `_parameters` would make DeepSpeed gather them."""
    table = vars(module).get("_parameters", {})
    return [(name, tensor) for name, tensor in table.items() if tensor is not None and name != "_flat_param"]


def _child(module: Any, name: str) -> Any:
    """A scripted module's table of children has no `get`."""
    table = vars(module).get("_modules", {})
    return table[name] if name in table else None  # noqa: SIM401


def _inside(module: Any) -> Any:
    if not vars(module).get("_modules"):
        return None
    checkpointed = _child(module, "_checkpoint_wrapped_module")
    return checkpointed if under_fsdp1.get(checkpointed) else _child(module, "_fsdp_wrapped_module")


def unwrapped(module: Any) -> Any:
    while (inside := _inside(module)) is not None:
        module = inside
    return module


def children(module: Any) -> list[tuple[str, Any]]:
    return [(name, unwrapped(child)) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def child_named(module: Any, name: str) -> Any:
    child = _child(module, name)
    return None if child is None else unwrapped(child)


def walk(module: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Every path below a module, with the module there and its parent. Shared modules come twice."""
    for name, child in children(module):
        if id(child) not in above and child is not module:
            yield f"{path}{name}", child, module
            yield from walk(child, f"{path}{name}.", (*above, id(module)))


def slots(module: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Every weight in and below a module: its dotted name, its module, its attribute, the tensor."""
    for path, owner, _ in [("", module, None), *walk(module)]:
        for name, tensor in own_parameters(owner):
            yield f"{path}.{name}".lstrip("."), owner, name, tensor


def _class_name(module: Any) -> str:
    """`fully_shard` gives a module a class of its own making."""
    kind = type(module)
    return kind.__name__.removeprefix("FSDP") if kind.__module__.startswith("torch.distributed.fsdp") else kind.__name__


def _is_wrapper(module: Any) -> bool:
    return any(base.__name__ in _WRAPPERS for base in type(module).__mro__)


class Node:
    """What capture knows of one module."""

    def __init__(self) -> None:
        self.id = NO_MODULE
        self.scanned = False
        self.parent: weakref.ref[Any] | None = None
        self.attribute = ""
        """Its name in its parent when last seen there, which saves a search among its siblings."""
        self.root: Root | None = None
        self.attached: tuple[int, Mark] | None = None
        self.created: dict[str, tuple[int, Mark, tuple[int, ...]]] = {}
        """For each weight: when and where it was set, and its shape then."""
        self.opaque = ""
        """The class of its last output, if hooks cannot look into it."""
        self.holder: Any = None
        self.flattened: dict[str, Weight] = {}
        """The weights that FSDP1 took from it, by attribute. What it has in their place changes all the time."""


class Root:
    """A model. It stays one until it gets a parent."""

    def __init__(self, number: ModelId, module: Any) -> None:
        self.id = number
        self.module = weakref.ref(module)
        self.class_name = _class_name(module)
        self.sharded_as: int | None = None
        self.variable = ""
        self.key = ""


class Models:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.nodes: IdentityTable[Node] = IdentityTable()
        self.weights: IdentityTable[Weight] = IdentityTable()
        self.changed: dict[int, weakref.ref[Any]] = {}
        self.on_new_weight: list[Callable[[Weight], None]] = []
        self.numbered: weakref.WeakValueDictionary[ModuleId, Node] = weakref.WeakValueDictionary()
        self._every: list[Weight] = []
        self._roots: list[Root] = []
        self._order = count()
        self._shards: dict[int, Shard] = {}
        self._namesakes: dict[tuple[ModelId, str], list[int]] = {}
        recorder.define(Definition(id=0, model=Model("(no module)")))

    def node(self, module: Any) -> Node:
        node = self.nodes.get(module)
        if node is None:
            self.nodes.put(module, node := Node())
        return node

    def mark_changed(self, module: Any) -> None:
        """Have the model that holds `module` walked at the next `refresh`."""
        self.changed[id(module)] = weakref.ref(module)

    def number(self, module: Any) -> ModuleId:
        """A module's id, with all names up to date."""
        self.mark_changed(module)
        self.refresh()
        return self.node(module).id

    def weight(self, tensor: Any) -> Weight:
        weight = self.weights.get(tensor)
        if weight is None:
            with self._recorder.lock:
                weight = Weight(ParameterId(len(self._recorder.catalog.parameters)), self.weights)
                self._recorder.define(Definition(id=weight.id, parameter=weight.describe(tensor)))
                weight.bind(tensor)  # only now, as no event may refer to a number that was not defined
                self._every.append(weight)
            self._recorder.emit(Kind.STATE, weight.id, Change(State.GATHERED, Cause.CREATED))
            for callback in self.on_new_weight:
                callback(weight)
        return weight

    def parent(self, module: Any) -> Any:
        link = self.node(module).parent
        parent = link() if link else None
        if parent is None or not self._holds(parent, module := unwrapped(module)):
            return None
        return self.parent(parent) if unwrapped(parent) is module else parent

    def _holds(self, parent: Any, module: Any) -> bool:
        node = self.node(module)
        if child_named(parent, node.attribute) is not module:
            for name, child in children(parent):
                self.node(child).attribute = name
        return child_named(parent, node.attribute) is module

    def flattened(self, module: Any) -> Iterator[tuple[str, Weight]]:
        """Each weight in and below a module that is in a flat parameter, with its dotted name."""
        for path, owner, _ in [("", module, None), *walk(module)]:
            for name, weight in self.node(owner).flattened.items():
                yield f"{path}.{name}".lstrip("."), weight

    def top(self, module: Any) -> Any:
        self.node(module).scanned |= _inside(module) is not None
        seen = {id(module := unwrapped(module))}
        while (parent := self.parent(module)) is not None and id(parent) not in seen:
            seen.add(id(module := parent))
        while _is_wrapper(module) and (inside := children(module)):
            self.node(module).scanned = True
            module = inside[0][1]
        return module

    def own_tree(self, module: Any) -> None:
        """Name everything below `module` from there, even parts that another model has too."""
        for _, child, parent in reversed(list(walk(module))):
            self.node(child).parent = weakref.ref(parent)
        self.mark_changed(module)

    def refresh(self, adopt: bool = True) -> None:
        """Without `adopt` it names the weights that have numbers, records no event, and leaves the rest for later."""
        if not self.changed:
            return
        local = self._recorder.local
        inspecting, local.inspecting = local.inspecting, True
        try:
            with self._recorder.lock:
                changed, self.changed = self.changed, {} if adopt else dict(self.changed)
                modules = [module for reference in changed.values() if (module := reference()) is not None]
                tops = {id(top): top for top in map(self.top, modules)}.values()
                if sum(self._scan(top, adopt) for top in tops):
                    self._label()
        finally:
            local.inspecting = inspecting

    def _scan(self, top: Any, adopt: bool) -> bool:
        """Define a model's modules and name its weights. False if it has none."""
        node = self.node(top)
        node.scanned = True
        if next(slots(top), None) is None and next(self.flattened(top), None) is None:
            for _, child, _ in walk(top):
                self.node(child).scanned = True
            return False  # a loss or an activation, often made anew for each step
        if node.root is None or node.root.module() is not top:
            new = Root(ModelId(len(self._recorder.catalog.models)), top)
            self._recorder.define(Definition(id=new.id, model=Model(f"{new.class_name} {new.id}")))
            node.root = new
            self._roots.append(new)
        root = node.root
        self._define_module(node, Module(root.id, "", root.class_name))
        named: dict[Weight, list[tuple[str, ModuleId]]] = {}
        members = {id(top)}
        for path, module, parent in [("", top, None), *walk(top)]:
            if parent is not None and not self._join(root, module, parent, path, members):
                continue
            for name, weight in self._own_weights(module, adopt):
                named.setdefault(weight, []).append((f"{path}.{name}".lstrip("."), self.node(module).id))
        for weight in self._every:
            weight.replaced = weight.replaced or (weight.model == root.id and weight.engine is None)
        for weight, entries in named.items():
            names, owners = zip(*entries, strict=True)
            weight.model, weight.names, weight.owners, weight.replaced = root.id, names, owners, False
            if weight.layout is not WHOLE and root.sharded_as is None:
                root.sharded_as = next(self._order)
            namesakes = self._namesakes.setdefault((root.id, names[0]), [])
            if weight.id not in namesakes:
                namesakes.append(weight.id)
        return True

    def _own_weights(self, module: Any, adopt: bool) -> Iterator[tuple[str, Weight]]:
        flattened = self.node(module).flattened
        yield from flattened.items()
        for name, tensor in own_parameters(module):
            is_due = name not in flattened and "Uninitialized" not in type(tensor).__name__
            if is_due and (adopt or self.weights.get(tensor)):
                yield name, self.weight(tensor)

    def _join(self, root: Root, module: Any, parent: Any, path: str, members: set[int]) -> bool:
        """Make a module part of a model, unless another model has it."""
        if id(module) in members:
            return True
        held_by = self.parent(module)
        if id(parent) not in members:
            return False
        if held_by is not None and id(held_by) not in members and self.top(held_by) is not root.module():
            return False
        node = self.node(module)
        if node.root is not None and node.root.module() is module and node.root in self._roots:
            self._roots.remove(node.root)
        node.parent, node.root, node.scanned = weakref.ref(parent), root, True
        members.add(id(module))
        self._define_module(node, Module(root.id, path, _class_name(module), self.node(parent).id))
        return True

    def _define_module(self, node: Node, record: Module) -> None:
        known = self._recorder.catalog.modules
        number = ModuleId(len(known)) if node.id == NO_MODULE else node.id
        if known[number : number + 1] != [record]:
            self._recorder.define(Definition(id=number, module=record))
        if node.id != number:
            node.id, self.numbered[number] = number, node

    def relabel(self) -> None:
        """A variable is rebound only after its new model has been built, and so after that was labelled."""
        if any(root.variable for root in self._roots):
            with self._recorder.lock:
                self._label()

    def _label(self) -> None:
        """Sharded models count first: a plain one that only some ranks have must not shift them."""
        ordered = sorted(self._roots, key=lambda root: (root.sharded_as is None, root.sharded_as or 0))
        namesakes = Counter(root.class_name for root in ordered if root.sharded_as is not None)
        seen: Counter[str] = Counter()
        labels: set[str] = set()
        rivals = [root for root in ordered if namesakes[root.class_name] > 1 and root.sharded_as is not None]
        bound = {root: variable for root in rivals if (variable := _variable(root.module()))}
        for root in ordered:
            seen[root.class_name] += 1
            label = root.key = root.class_name + (f" #{seen[root.class_name]}" if seen[root.class_name] > 1 else "")
            if root in rivals:
                superseded = root.variable in bound.values()
                root.variable = bound.get(root, f"{EARLIER}{root.variable}" if superseded else root.variable)
                if root.variable and f"{root.class_name} ({root.variable})" not in labels:
                    label = f"{root.class_name} ({root.variable})"
            labels.add(label)
            if self._recorder.catalog.models[root.id].label != label:
                self._recorder.define(Definition(id=root.id, model=Model(label)))
        keys = {root.id: root.key for root in ordered}
        for weight in self._every:
            if weight.model in keys and weight.names:
                earlier = self._namesakes[weight.model, weight.names[0]].index(weight.id)
                weight.key = f"{keys[weight.model]}:{weight.names[0]}{'+' * earlier}"
            self.define_weight(weight)

    def define_weight(self, weight: Weight) -> None:
        known, alive = self._recorder.catalog.parameters[weight.id], weight.tensor is not None
        record = weight.describe() if alive else structs.replace(known, key=weight.key, replaced=weight.replaced)
        if known != record:
            self._recorder.define(Definition(id=weight.id, parameter=record))
        if alive and self._shards.get(weight.id) != (shard := weight.shard()):
            self._shards[weight.id] = shard
            self._recorder.define(Definition(shard=shard))

    def all_weights(self) -> list[Weight]:
        return [weight for weight in self._every if weight.tensor is not None]


def _variable(model: Any) -> str:
    """The name by which the user's code knows a model, or the engine around it."""
    frame: Any = sys._getframe()
    scopes = []
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            # Before 3.13, reading a function's locals keeps them alive for longer than it would.
            scopes += [frame.f_locals, frame.f_globals] if sys.version_info >= (3, 13) else [frame.f_globals]
        frame = frame.f_back
    if model is not None:
        for scope in scopes or [vars(sys.modules["__main__"])]:
            for name, value in list(scope.items()):
                wraps = _is_wrapper(value) and any(child is model for _, child in children(value))
                if (value is model or wraps) and not name.startswith("_") and name != "self":
                    return str(name)
    return ""
