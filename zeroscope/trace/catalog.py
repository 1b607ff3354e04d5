"""The things that events refer to by number: frames, stacks, models, modules, weights, groups."""

from __future__ import annotations

import math
import re
from enum import StrEnum
from typing import Any, Final, NamedTuple, NewType

from msgspec import Struct

FrameId = NewType("FrameId", int)
StackId = NewType("StackId", int)
ModelId = NewType("ModelId", int)
ModuleId = NewType("ModuleId", int)
ParameterId = NewType("ParameterId", int)
GroupId = NewType("GroupId", int)

NO_STACK: Final = StackId(-1)
NO_MODULE: Final = ModuleId(-1)
NO_PARAMETER: Final = ParameterId(-1)

Shape = tuple[int, ...]

_PLACEMENT = r"(\w{1,80})(?:\((-?\d{1,4})\))?(?:, |$)"
_UNNAMED_PLACEMENT = re.compile(f"(){_PLACEMENT}")
_NAMED_PLACEMENT = re.compile(f"(.{{0,200}}?): {_PLACEMENT}")


class Record(Struct, frozen=True, omit_defaults=True):
    """An immutable, hashable value that is stored as a JSON object."""


class OpenEnum(StrEnum):
    """Known values of a field that is stored as any string. Another release's value is kept as it is."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        member = str.__new__(cls, str(value))
        member._name_ = member._value_ = str(value)
        return member


class Frame(Record, frozen=True):
    """A place in the source. A notebook cell's file is `<cell N>`."""

    file: str
    line: int
    function: str = ""
    user: bool = False
    text: str = ""
    """The source line."""
    column: int = 0
    end_column: int = 0
    """The running expression is `text[column:end_column]`; both are 0 when that is unknown."""
    module: str = ""
    """The dotted name of a library's file, where its path does not tell it, as in an editable install."""

    @property
    def place(self) -> str:
        """`cell 4, line 18` or `train.py, line 31`."""
        if self.file.startswith("<cell ") and self.file.endswith(">"):
            return f"{self.file[1:-1]}, line {self.line}"
        return f"{self.file.rpartition('-packages/')[2]}, line {self.line}"

    @property
    def name(self) -> str:
        """The function's, without its class."""
        return self.function.rpartition(".")[2]

    def is_in(self, *modules: str) -> bool:
        """It belongs to one of these modules or packages, given by their dotted names."""
        dotted = self.module or ("" if self.user else installed_module(self.file))
        return any(dotted == module or dotted.startswith(f"{module}.") for module in modules)


def installed_module(path: str) -> str:
    """The dotted name of a file among the installed packages or in the standard library."""
    parts = path.removesuffix(".py").split("/")
    roots = [at for at, part in enumerate(parts) if part in ("site-packages", "dist-packages")]
    roots = roots or [at for at, part in enumerate(parts) if at and parts[at - 1] in ("lib", "lib64")]
    return ".".join(parts[roots[-1] + 1 :]).removesuffix(".__init__") if roots else ""


class Stack(Record, frozen=True):
    """Frames, outermost first, that continue the earlier stack `parent`."""

    frames: tuple[FrameId, ...]
    parent: StackId = NO_STACK


class System(StrEnum):
    """What decides where a weight lives."""

    PLAIN = "plain"
    ZERO3 = "zero3"
    FSDP1 = "fsdp1"
    FSDP2 = "fsdp2"
    DTENSOR = "dtensor"
    REPLICATED = "replicated"
    """DDP, ZeRO stages 0 to 2, and FSDP1's `NO_SHARD`."""
    AUTOTP = "autotp"
    EXPERTS = "experts"
    """DeepSpeed's expert parallelism: under one name, each rank of a group has another expert."""

    @property
    def capabilities(self) -> Capabilities:
        return _CAPABILITIES[self]


class Capabilities(NamedTuple):
    """What a system does with a weight. Code outside its adapter and its provider goes by these alone."""

    manages: bool = False
    """It keeps the ranks' weights in step."""
    shards: bool = False
    """A rank keeps only a part of each weight."""
    gathers: bool = False
    """Hooks make a weight whole for each use, in memory of its own, and release it again."""
    has_placeholders: bool = False
    """A released weight is an empty tensor. Without them it is this rank's shard."""
    frees_aliases: bool = False
    """A release frees the memory under every alias, and the next gather fills the same memory."""


_CAPABILITIES: Final = {
    System.PLAIN: Capabilities(),
    System.REPLICATED: Capabilities(manages=True),
    System.DTENSOR: Capabilities(manages=True, shards=True),
    System.AUTOTP: Capabilities(manages=True, shards=True),
    System.EXPERTS: Capabilities(manages=True, shards=True),
    System.FSDP1: Capabilities(manages=True, shards=True, gathers=True, frees_aliases=True),
    System.FSDP2: Capabilities(manages=True, shards=True, gathers=True, frees_aliases=True),
    System.ZERO3: Capabilities(manages=True, shards=True, gathers=True, has_placeholders=True),
}


class Model(Record, frozen=True):
    """A module with no parent. Its label is the same on every rank and unique in the run."""

    label: str


class Module(Record, frozen=True):
    model: ModelId
    path: str
    """The dotted name inside the model; empty for the model itself."""
    class_name: str
    parent: ModuleId = NO_MODULE


class Placement(NamedTuple):
    """How a DTensor lies along one dimension of its mesh."""

    mesh_dim: str
    """Empty where the mesh has no names."""
    kind: str
    dim: int | None
    """The weight's dimension that is cut."""

    def __str__(self) -> str:
        text = self.kind if self.dim is None else f"{self.kind}({self.dim})"
        return f"{self.mesh_dim}: {text}" if self.mesh_dim else text


class Parameter(Record, frozen=True):
    """One weight. What differs between ranks is in its `Shard` on each."""

    key: str
    """Equal on two ranks for the same weight."""
    model: ModelId
    names: tuple[str, ...]
    """Dotted names; more than one when the weight is tied."""
    owners: tuple[ModuleId, ...]
    """The module that holds each name."""
    shape: Shape
    dtype: str
    itemsize: int
    system: System
    shards: int = 1
    """The number of pieces that it is cut into."""
    trainable: bool = True
    persistent: bool = False
    offload: str = ""
    """`cpu` or `nvme` when the shard is kept off the compute device."""
    placement: str = ""
    """A DTensor's layout, such as `tp: Shard(0)`."""
    gathered_shards: int = 1
    """The pieces that tensor parallelism still cuts it into when FSDP2 has gathered it."""
    replaced: bool = False
    """Its model no longer has it, as when tying puts another weight in its place."""
    unit: ModuleId = NO_MODULE
    """The module whose FSDP1 wrapper has it in its flat parameter."""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else self.key

    @property
    def capabilities(self) -> Capabilities:
        return self.system.capabilities

    @property
    def placements(self) -> tuple[Placement, ...]:
        # A mesh names all its dimensions or none, and a name can hold a comma.
        found = (_NAMED_PLACEMENT if ": " in self.placement else _UNNAMED_PLACEMENT).finditer(self.placement)
        return tuple(Placement(match[1], match[2], None if match[3] is None else int(match[3])) for match in found)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize


class Shard(Record, frozen=True):
    """The part of a weight that one rank keeps: `start` to `stop` along `dim`."""

    parameter: ParameterId
    shape: Shape
    start: int
    stop: int
    dim: int = -1
    """-1 for the flattened weight, which is how ZeRO cuts."""
    padding: int = 0
    device: str = "cpu"
    offsets: Shape = ()
    """Where it starts along each dimension, if more than one is cut."""


class Group(Record, frozen=True):
    """A process group, or one direction of traffic between two ranks."""

    name: str
    ranks: tuple[int, ...]


def innermost_user_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The frame to point at: the user's own if there is one, else the innermost."""
    return next((frame for frame in reversed(frames) if frame.user), frames[-1] if frames else None)
