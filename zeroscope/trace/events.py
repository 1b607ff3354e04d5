"""What happens in a rank. An event is five integers; the rest of it is a shared, interned detail."""

from __future__ import annotations

from enum import IntEnum, StrEnum
from typing import NamedTuple

from zeroscope.trace.catalog import (
    NO_MODULE,
    NO_PARAMETER,
    NO_STACK,
    GroupId,
    ModuleId,
    OpenEnum,
    ParameterId,
    Record,
    Shape,
    StackId,
)
from zeroscope.trace.data import Digest, SampleIndex, Source, Split
from zeroscope.trace.memory import Part, Parts, Reserved


class Kind(IntEnum):
    """Each kind fixes the meaning of an event's `subject` and the type of its detail."""

    STATE = 1
    """A weight (subject) changes state: `Change`. Before its first, it does not exist."""
    ENTER = 2
    """A module (subject) starts its forward or backward: `Call`."""
    EXIT = 3
    """It ends: `Call`. Forward calls nest. Backward calls overlap, and some have no end."""
    PHASE = 4
    """A training step (subject, from 0) enters a phase: `PhaseChange`."""
    COLLECTIVE = 5
    """A collective (subject: its number in its group) is about to be issued: `Collective`."""
    WAIT = 6
    """The rank blocks on that collective: the same subject and detail, but for a time-out of the wait's own."""
    DONE = 7
    """The wait is over."""
    USE = 8
    """A weight (subject) is touched in a way that a rule may care about: `Use`."""
    FACT = 9
    """Anything rarer; the detail's type tells what. The subject is a weight or -1."""


class Detail(Record, frozen=True, tag=True):
    """The part of an event that many events share."""


class State(StrEnum):
    PARTITIONED = "partitioned"
    IN_FLIGHT = "in flight"
    GATHERED = "gathered"


class Cause(StrEnum):
    """Why a weight changed state."""

    NONE = "none"
    CREATED = "creation"
    ZERO_INIT = "zero.Init"
    INITIALIZE = "deepspeed.initialize"
    FULLY_SHARD = "fully_shard"
    FSDP1 = "FullyShardedDataParallel"
    SUMMON = "summon_full_params"
    PARALLELIZE = "parallelize_module"
    FORWARD = "forward hook"
    BACKWARD = "backward hook"
    PREFETCH = "prefetch"
    CONTEXT = "GatheredParameters"
    EXTERNAL = "external parameter"
    STEP = "optimizer step"
    CHECKPOINT = "checkpoint"
    MANUAL = "explicit call"
    REPAIR = "--keep-going"


class Change(Detail, frozen=True):
    state: State
    cause: Cause
    module: ModuleId = NO_MODULE
    """The module whose hook did it."""


class Call(Detail, frozen=True):
    shapes: tuple[Shape, ...] = ()
    """Of the tensors among the inputs (on entry) or the outputs (on exit)."""
    backward: bool = False
    raised: bool = False


class Phase(StrEnum):
    SETUP = "setup"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    BETWEEN = "between"


class PhaseChange(Detail, frozen=True):
    phase: Phase


REPAIR_GROUP = "--keep-going"
"""The name of the group in which ranks agree on a repair. No process group is behind it."""


class Purpose(OpenEnum):
    """What a library issues a collective for. In the group of `--keep-going` it is the operator to be repaired."""

    UNKNOWN = ""
    CREATION = "creation"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    ORDER_CHECK = "order check"
    UNIT_CHECK = "unit check"
    """FSDP1 asks whether every rank is about to gather the same unit."""
    LIGHT = "light"
    """Not known: it was issued inside a `LightCall`."""


class Collective(Detail, frozen=True):
    group: GroupId
    operation: str
    """`all_gather`, `reduce_scatter`, `all_reduce`, `broadcast`, `barrier`, `send`, ..."""
    numel: int = 0
    """Elements that this rank puts in; -1 where ranks may rightly differ."""
    dtype: str = ""
    nbytes: int = 0
    """The size of the whole: what a gather yields, what a reduction takes."""
    root: int = -1
    parameters: tuple[ParameterId, ...] = ()
    """The weights that it carries, or whose gradients it carries."""
    module: ModuleId = NO_MODULE
    purpose: Purpose = Purpose.UNKNOWN
    handling: str = ""
    """The class of the exception that the rank was handling."""
    timeout: float = 0.0
    """Seconds after which a wait for it raises; 0 where none is known to."""
    own_timeout: bool = False
    """That time-out was given to this call or this wait, and not to the group."""
    raised: bool = False
    """At the end of a wait: an exception ended it."""


class Access(StrEnum):
    READ = "read"
    WRITE = "write"
    SHAPE = "shape"
    ASK = "ask"
    """`ds_shape` or `ds_numel` was read: the reader knows about placeholders."""
    SAVE = "save"
    COPY = "copy"
    BACKWARD = "backward"
    """Autograd is about to run a node that saved the weight. The stack is the forward's."""
    MIX = "mix"
    """A DTensor met a plain tensor in one operator."""


class Guard(StrEnum):
    """What promised that the weight would be whole."""

    NONE = "none"
    HOOK = "hook"
    CONTEXT = "context"
    MANUAL = "manual"


class Route(StrEnum):
    """How the tensor that was touched relates to the weight."""

    DIRECT = "direct"
    ALIAS = "alias"
    """`.data`, `.detach()`, a `state_dict()` value or a view, of the weight as it is now."""
    EMPTY_ALIAS = "empty alias"
    """The same, taken from the placeholder: it stays empty when the weight is gathered."""
    EMPTY_COPY = "empty copy"
    RELEASED_ALIAS = "released alias"
    """An alias of an earlier gather. The values are still the weight's."""
    STALE_ALIAS = "stale alias"
    """An alias of an earlier gather, and the weight has changed since or the memory is freed."""

    def is_empty(self, state: State) -> bool:
        """Whether a tensor reached this way lacks the values of a weight in that state."""
        if self is Route.DIRECT:
            return state is not State.GATHERED
        return self in (Route.EMPTY_ALIAS, Route.EMPTY_COPY)


class Reading(StrEnum):
    """What the reader of a size or of `ds_status` does with it."""

    UNKNOWN = ""
    TAKEN = "taken"
    """It computes with it, or hands it to code that may."""
    PAIRED = "paired"
    """It compares it with `ds_shape` or `ds_numel`, or puts one of them in its place."""
    TESTED = "tested"
    """It only tests whether the weight is here, and acts on the answer."""
    SHOWN = "shown"
    """It only prints it as it is, or drops it."""


KEPT_COPIES = ("clone", "deepcopy", "Parameter")
"""As `Use.copied_by`: the copy is made to be kept, unlike a cast on the way to a computation."""


class Mixed(StrEnum):
    """As the operator of a `MIX`: what the DTensor or the plain tensor was to the weight."""

    WEIGHT = "mix"
    ACTIVATION = "activation"
    GRADIENT = "gradient"
    CHECKPOINT = "load_state_dict"


OPTIMIZER_STATE = "optimizer state"
"""The operator of a save of what an optimizer keeps for the weight."""
BY_POINTER = "safetensors"
"""The operator of a save that raised, as it reads a tensor's memory and a DTensor has none of its own."""
STALE_GATHER = "forward"
"""The operator of a read by a forward that found the weight still gathered, with values that its shard has lost."""
FOREIGN_STEP = "optimizer.step"
"""The operator of a write by an optimizer that is not the engine's."""


class Excuse(OpenEnum):
    """What the program later did with the result of a use, which shows that it took a shard for a shard."""

    NONE = ""
    COMBINED = "combined"
    """The result went into a collective, such as `all_reduce`."""
    FITTED = "fitted"
    """The size went into a tensor that then met the shard."""
    COMPARED = "compared"
    """The line also took the size of another shard of the same weight."""
    ASSERTED = "asserted"
    """It stands in an `assert` that held."""


class Use(Detail, frozen=True):
    access: Access
    operator: str
    state: State
    guard: Guard = Guard.NONE
    route: Route = Route.DIRECT
    seen: Shape = ()
    """The shape of the tensor that was touched."""
    operands: tuple[Shape, ...] = ()
    module: ModuleId = NO_MODULE
    """The innermost module that was running."""
    phase: Phase = Phase.BETWEEN
    engine: bool = False
    """An engine's hooks are on the weight's module."""
    engine_forward: bool = False
    """That engine's forward was running."""
    needs_grad: bool = False
    whole: bool = False
    """A write replaces every element."""
    shared: bool = False
    """The gathered weight and its shard are the same memory, as on one rank."""
    gathered_by: Cause = Cause.NONE
    gathered_stack: StackId = NO_STACK
    released_by: Cause = Cause.NONE
    released_stack: StackId = NO_STACK
    origin_stack: StackId = NO_STACK
    """Where the alias or copy was made; for `BACKWARD`, where backward was called."""
    opaque: str = ""
    """For `BACKWARD`: the class of a module's output that hid its tensors from the hooks."""
    allowed: bool = False
    repaired: bool = False
    interrupted: bool = False
    """A `GatheredParameters` block is open, and something inside it released the weight."""
    reading: Reading = Reading.UNKNOWN
    reaches: tuple[int, ...] = ()
    """The lines of the innermost frame's file that compute with what a placeholder gave."""
    copied_by: str = ""
    """The operator that made the copy which was touched, such as `clone` or `float`."""
    named_by: ModuleId = NO_MODULE
    """The owner through which the line reached a tied weight."""
    method: str = ""
    """For `MIX`: the method by which the weight's FSDP2 unit was entered without being called."""
    excuse: Excuse = Excuse.NONE
    taken_stack: StackId = NO_STACK
    """For a copy of an alias, such as `.cpu()` of a `state_dict()`'s value: where that alias was made."""


class Resaved(Detail, frozen=True):
    """Each file that the save at this stack has filled with placeholders now holds whole tensors instead."""


class GatherContext(Detail, frozen=True):
    """A `GatheredParameters` or `summon_full_params` block starts or ends."""

    parameters: tuple[ParameterId, ...]
    entering: bool
    modifier_rank: int | None = None
    """As a rank of the whole run."""
    raised: bool = False
    """An exception ends it."""
    by: Cause = Cause.CONTEXT
    """With `summon_full_params`, each rank can store only the elements that it keeps."""


class Fate(StrEnum):
    KEPT = "kept"
    """Released, and copied into the shard."""
    DROPPED = "dropped"
    """Released, and not copied."""
    USED = "used"
    """Computed with or saved while it was still gathered."""
    REGATHERED = "gathered again"
    OVERWRITTEN = "overwritten"
    """The optimizer is about to put its own, different master copy in the shard."""
    LOADED = "loaded"
    """A checkpoint replaced the shard."""


class WriteFate(Detail, frozen=True):
    """What became of a weight (subject) after this rank wrote to it."""

    fate: Fate
    cause: Cause = Cause.NONE


class EngineName(OpenEnum):
    DEEPSPEED = "DeepSpeed"
    FSDP1 = "FSDP1"
    FSDP2 = "FSDP2"
    DDP = "DDP"
    TENSOR_PARALLEL = "tensor parallel"


class Engine(Detail, frozen=True):
    """A system took charge of a model. `config` is its effective configuration, as JSON."""

    name: EngineName
    module: ModuleId
    stage: int = -1
    config: str = "{}"


PARTITIONING = "partitioning"
"""As `Replacement.by`: the weight had shared its memory with the one that `attribute` names."""
SET_ON_WRAPPER = "set on the wrapper"
"""As `Replacement.by`: the new module was set on FSDP1's wrapper, and the model inside kept the old one (subject)."""


TO_EMPTY = "to_empty"
"""As `Replacement.by`: `to_empty` untied the weight from the parameter that `attribute` names."""


class Replacement(Detail, frozen=True):
    """A module's slot has a new weight (subject) while `holder` has the old one."""

    module: ModuleId
    attribute: str
    holder: str
    holder_stack: StackId = NO_STACK
    by: str = ""
    """`fully_shard` or `parallelize_module` when one of them made the swap."""
    untied: bool = False
    allowed: bool = False
    added: bool = False
    """The slot itself is new."""


class Reason(OpenEnum):
    NEVER_RELEASED = "never released"
    OUTSIDE_UNITS = "outside every unit"
    OUTSIDE_MODEL = "outside the model"
    ONE_UNIT = "one unit"
    """Every weight of a model of several blocks is gathered at once."""
    LOADED_EARLY = "loaded before ZeRO-3 was asked for"
    """`from_pretrained`, at the stack, loaded them whole. They were partitioned later."""
    ASKED_FOR = "asked for"
    """The fact is the request alone, and names no weight."""


class Unsharded(Detail, frozen=True):
    """Weights that are whole on this rank although a sharding system was asked for."""

    parameters: tuple[ParameterId, ...]
    reason: Reason
    system: str = ""
    """`DeepSpeed` or `FSDP`, for a request."""
    by: str = ""
    """The setting that made the request."""


class Replica(Detail, frozen=True):
    """This rank's copy of a replicated weight (subject). The stack is where it got its shape."""

    group: GroupId
    shape: Shape
    step: int = -1
    digest: str = ""
    """A hash of the values after `step` optimizer steps; empty when only the shape is told."""
    unreduced: bool = False
    """The system averages no gradient of this weight, as it was frozen at the time or is outside the model."""


class BeforeSharding(Detail, frozen=True):
    """This rank's values of a weight (subject) as it is cut. The stack is where they were loaded, if they were."""

    group: GroupId
    digest: str


class LoadedValues(Detail, frozen=True):
    """This rank's values of the weights of one model, at the first forward after a load. The stack is the load's."""

    parameters: tuple[ParameterId, ...]
    digests: tuple[str, ...]
    changed: tuple[ParameterId, ...]
    """Those that differ from what they were before this step's first load."""
    events_ago: int = 0
    """The distance to the load."""
    allowed: bool = False


class Gradients(Detail, frozen=True):
    """A backward pass has given these weights gradients."""

    parameters: tuple[ParameterId, ...]


class Update(Detail, frozen=True):
    """An optimizer step has applied these weights' gradients."""

    parameters: tuple[ParameterId, ...]
    skipped: bool = False
    """The gradients overflowed, so the step only lowered the loss scale."""


class StepSize(Detail, frozen=True):
    """An optimizer's learning rates in a step, and what the step did, if that was measured."""

    optimizer: int
    """Its number, in the order of the optimizers' first steps."""
    step: int
    rates: tuple[float, ...]
    """One for each parameter group."""
    size: float = -1.0
    """The norm of the change over that of the weights, on this rank; -1 if it was not measured."""
    driven: int = 0
    """The values in a 16-bit float that had a gradient and a rate, as estimated from a sample."""
    changed: int = 0
    """Those of them that changed."""


class Movement(Detail, frozen=True):
    """What a measured step did to a sample of this rank's part of each weight, or of the weight's master copy."""

    optimizer: int
    class_name: str
    dtype: str
    """Of the tensors that were stepped."""
    moved: tuple[ParameterId, ...] = ()
    idle: tuple[ParameterId, ...] = ()
    """Unchanged, with a gradient or a rate of zero."""
    stuck: tuple[ParameterId, ...] = ()
    """Unchanged, although they had both."""
    plain: bool = False
    """The optimizer is known to carry no rounding error over to later steps, and not to round at random."""
    cast_stack: StackId = NO_STACK
    allowed: bool = False


class Caster(OpenEnum):
    """What cast a buffer."""

    UNKNOWN = ""
    MODULE = "module"
    """`Module.to`, `half` or the like."""
    FSDP1 = "FSDP1"
    ENGINE = "engine"
    """`deepspeed.initialize`, in the releases that cast the whole model."""
    ENGINE_SETTING = "engine's setting"
    ZERO_INIT = "zero.Init"


class Harm(OpenEnum):
    """How the rounding of a buffer came to matter."""

    FREQUENCIES = "frequencies"
    """Its ordered values were multiplied by another tensor's, and the products taken as angles."""
    ANGLES = "angles"
    WHOLE_NUMBERS = "whole numbers"
    CANCELLATION = "cancellation"
    """A difference, such as `1 - x`, left little but the rounding error."""
    IMAGINARY = "imaginary"
    COUNT_STOPPED = "count stopped"
    COUNT_WILL_STOP = "count will stop"


class Rounded(Detail, frozen=True):
    """A buffer in a 16-bit float was used in a way that needs more digits. The stack is the cast's."""

    module: ModuleId
    """Its model."""
    name: str
    """Empty for a tensor that no module held."""
    dtype: str
    by: Caster
    harm: Harm
    operator: str = ""
    use_stack: StackId = NO_STACK
    error: float = 0.0
    """The largest: relative for frequencies and after a cancellation, otherwise absolute."""
    allowed: bool = False


class CutGradient(Detail, frozen=True):
    """Backward got to the result of a collective whose input needs a gradient. The stack is the collective's."""

    group: GroupId
    operation: str
    use_stack: StackId
    """The operator that took the result on its way to the loss."""
    reduction: str = ""
    """`sum`, `avg`, `max` or `min`."""
    digest: str = ""
    """For a collective in place: a hash of the result's gradient."""
    raised: bool = False
    """The result was the loss itself, and backward refused it. With no `use_stack`, gloo refused the input."""
    allowed: bool = False


class ReadyTwice(Detail, frozen=True):
    """DDP has raised, as a weight's gradient was ready a second time. The stack is the traceback."""

    module: ModuleId
    parameters: tuple[ParameterId, ...] = ()
    reentrant: bool = False
    """A reentrant checkpoint, which runs a backward of its own, may hold the weight."""
    checkpoint_stack: StackId = NO_STACK
    checkpoints: int = 0
    """Those in this step that are known to hold it."""
    earlier_backward: bool = False
    """Another backward has run since the wrapper's last forward."""


class HiddenAttribute(Detail, frozen=True):
    """A wrapper has raised for an attribute that the model inside it has. The stack is the traceback."""

    module: ModuleId
    attribute: str
    wrapper: str


class InputDtype(Detail, frozen=True):
    """A layer has raised, and its input has another dtype than its weights. The stack is the traceback."""

    module: ModuleId
    given: str
    weights: str
    from_caller: bool = False
    """The model itself was called with a tensor of that dtype."""
    cast_stack: StackId = NO_STACK


class UnlikeWeights(Detail, frozen=True):
    """FSDP has refused a unit whose weights differ in dtype. The stack is the traceback."""

    module: ModuleId
    parameters: tuple[ParameterId, ...]
    """Those of the rarer sort."""
    odd: str
    usual: str
    by_training: bool = False
    """They differ in being frozen, and not in dtype."""


class SchedulerStep(Detail, frozen=True):
    """A scheduler of the learning rate is first moved by an engine's step, or first by anything else."""

    by_engine: bool = False
    allowed: bool = False


class SyncedLog(Detail, frozen=True):
    """Lightning is first given a metric to reduce over the ranks."""

    name: str


class RunningBuffer(Detail, frozen=True):
    """A buffer accumulates something over batches, and the loss depends on it. The stack is where it is updated."""

    module: ModuleId
    name: str
    digest: str
    """Of its values when forward used them."""
    use_stack: StackId = NO_STACK
    allowed: bool = False


class Intent(OpenEnum):
    """What code means to do with a gradient."""

    NONE = ""
    TEST = "test"
    """It only asks whether there is one."""
    READ = "read"
    MEASURE = "measure"
    """It takes a norm, a sum or the like."""
    EDIT = "edit"
    CLIP = "clip"
    CLEAR = "clear"
    AVERAGE = "average"
    STEP = "step"


class Gradient(OpenEnum):
    """What had become of a gradient when code asked for it."""

    WHOLE = "whole"
    MOVED = "moved"
    """It is in the optimizer's partitions, and `.grad` is None."""
    CONSUMED = "consumed"
    """A step has applied and cleared it."""
    UNREDUCED = "not reduced"
    PART = "part"
    COPY = "copy"
    """The step takes a sum that the optimizer keeps, and not `.grad`."""
    SCALED = "scaled"
    """It is still multiplied by the loss scale."""
    KEPT = "kept"
    """It was meant to be gone, and a step applied it."""
    ACCUMULATED = "accumulated"
    """It holds earlier micro-batches of the coming update."""


class GradientUse(Detail, frozen=True):
    """Code asked for the gradient of a weight (subject), or for those of `parameters`."""

    intent: Intent
    state: Gradient
    operator: str = ""
    """The helper or accessor that was called. Empty for `.grad` itself."""
    parameters: tuple[ParameterId, ...] = ()
    step_stack: StackId = NO_STACK
    """The step that consumed or applied it."""
    backward_stack: StackId = NO_STACK
    """Another engine's backward, which made it."""
    allowed: bool = False
    limit: float = -1.0
    """The norm that it was to be clipped to."""
    result_used: bool = False
    """The caller keeps the norm that clipping returns."""


class Obstacle(OpenEnum):
    """What keeps a weight from being updated."""

    FROZEN = "frozen"
    """It was frozen when the optimizer took its weights."""
    TEMPORARY = "temporary"
    """The optimizer holds a tensor that stood in for it."""
    OTHER_TENSORS = "other tensors"
    NO_GRADIENTS = "no gradients"
    CLIENT_STEPPED = "client stepped"
    """The program stepped the optimizer that it had given to an engine."""
    NO_STEP = "no step"
    NO_BOUNDARY = "no boundary"
    """The engine's step was never called often enough to end an accumulation."""


class Untrained(Detail, frozen=True):
    """Weights that are meant to train, and that this step could not update."""

    parameters: tuple[ParameterId, ...]
    obstacle: Obstacle
    optimizer: str = ""
    built_stack: StackId = NO_STACK
    """Where the optimizer or the engine took its weights."""
    allowed: bool = False


class FlatStep(Detail, frozen=True):
    """An optimizer treated a flat partition of these weights as one weight."""

    parameters: tuple[ParameterId, ...]
    optimizer: str
    operator: str
    by_shape: bool = False
    """It looked for a matrix. Otherwise it took a norm or a mean."""
    allowed: bool = False


class Inputs(Detail, frozen=True):
    """A model is called with gradients enabled, on tensors that no other call with gradients has made."""

    turn: int
    """The number of backward passes before it."""
    digests: tuple[Digest, ...]
    shape: Shape = ()
    """It and the next three are of the first tensor."""
    rows: tuple[Digest, ...] = ()
    """Of its first samples."""
    view: bool = False
    """It is a part of a larger tensor."""
    patterned: bool = False
    """Its values are clearly neither normal nor uniform, as those of a made-up batch are."""
    allowed: bool = False


class Draw(Detail, frozen=True):
    """A function such as `torch.randn` was called between two backward passes, with gradients enabled."""

    turn: int
    operator: str
    digest: Digest
    shape: Shape
    like: bool = False
    """It took its shape from a tensor."""
    inside: bool = False
    """A module was running, or the tensor that it took its shape from was a module's output."""
    allowed: bool = False


class Epoch(Detail, frozen=True):
    """A pass over a data loader, during which a model trained. The stack is where it began.

    A long one is recorded after its first samples, and again at its end.
    """

    number: int
    """It counts a rank's passes over all loaders."""
    source: Source
    sampler: int = 0
    """The same for a rank's passes with one sampler, within one program or cell."""
    splits: tuple[Split, ...] = ()
    """Outermost first."""
    shuffled: bool = False
    replacement: bool = False
    workers: int = 0
    batch_size: int = 1
    indices: tuple[SampleIndex, ...] = ()
    """The first ones. Those of a `Subset` are given as its parent's."""
    batches: tuple[tuple[Digest, ...], ...] = ()
    """The tensors of each of the first batches."""
    fetched: int = 0
    backwards: int = 0
    """The backward passes from its first batch to its latest."""
    ended: bool = False
    """The loader ran out."""
    weights: int = 0
    """How many the rank knew at its end. It grows when a program builds a new model to train on the same data."""
    sampler_stack: StackId = NO_STACK
    """Where the innermost sampler was made, or first given to a loader."""
    loader_stack: StackId = NO_STACK
    allowed: bool = False


class Bypass(Detail, frozen=True):
    """A model was called for training without the wrapper that averages its gradients."""

    module: ModuleId


class Plan(Detail, frozen=True):
    """A tensor-parallel plan was applied to a module."""

    module: ModuleId
    matched: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()


FROM_PRETRAINED = "from_pretrained"
"""As `Unwritten.by`: Transformers made the memory, for a tensor that it had not loaded."""
COMPILED = "compiled code"
"""As `Unwritten.operator`: a compiled graph took the tensor, and did not write to it."""


class Missed(OpenEnum):
    """Why a load passed over a weight or a buffer."""

    UNKNOWN = ""
    NO_KEY = "no key"


class Unwritten(Detail, frozen=True):
    """A weight (subject) or a buffer was used before anything wrote to it. The stack is where it got its memory."""

    module: ModuleId
    """Its model."""
    name: str
    by: str
    """What gave it the memory."""
    operator: str = ""
    """What read it. Empty when only its gradient shows that it was used."""
    use_stack: StackId = NO_STACK
    buffer: bool = False
    saved: bool = True
    """It is a part of the state dict."""
    partly: bool = False
    """Some of this rank's part was written."""
    twin: str = ""
    """The name that it was tied to until it got the memory."""
    loader: str = ""
    load_stack: StackId = NO_STACK
    missed: Missed = Missed.UNKNOWN
    stray_key: str = ""
    """A key that the load left unused, and that differs from its own by a prefix."""
    integer: bool = False
    allowed: bool = False


class Load(Detail, frozen=True):
    """A state dict was loaded into a model that had memory with no values."""

    module: ModuleId
    by: str


class UnmatchedKeys(Detail, frozen=True):
    """A lenient load passed over weights, and nothing had written them by the next forward."""

    module: ModuleId
    parameters: tuple[ParameterId, ...]
    """Those that the `renamed` keys would have loaded. With none of these, all that are missing."""
    by: str
    matched: int
    unused: int
    renamed: int = 0
    """The unused keys that one change of name pairs with a missing weight of their shape."""
    key: str = ""
    name: str = ""
    """One such pair. With none, any unused key and any missing name."""
    by_wrappers: bool = False
    """That change only adds or drops levels that wrappers put into names."""
    nested: str = ""
    """An unused key whose value is a state dict for these weights."""
    direct: bool = False
    """The user's own line made the call."""
    allowed: bool = False


class Lost(OpenEnum):
    """How a resume lost a part of an optimizer."""

    NOT_ASKED_FOR = "not asked for"
    """The dict had no state for the load to fill."""
    COPY = "copy"
    """The state was read into tensors that are not the optimizer's."""
    SETTINGS = "settings"
    """Numbers in `param_groups` were read into the dict only."""


class Unrestored(Detail, frozen=True):
    """An optimizer steps without something that its checkpoint has. The stack is the load's."""

    optimizer: str
    parameters: tuple[ParameterId, ...]
    lost: Lost
    names: tuple[str, ...] = ()
    """Of the states or settings."""
    step_stack: StackId = NO_STACK
    allowed: bool = False


class Held(StrEnum):
    """The emptiest value that an expression held when it raised."""

    UNKNOWN = ""
    NOTHING_EMPTY = "nothing empty"
    ZERO = "zero"
    EMPTY_TENSOR = "empty tensor"


class Raised(Detail, frozen=True):
    """An exception ended the program. The stack is its traceback."""

    type_name: str
    message: str
    module: ModuleId = NO_MODULE
    """The innermost module that it passed through."""
    in_collective: bool = False
    """It came out of a collective, so its cause may be on another rank."""
    out_of_memory: bool = False
    needs_gpu: str = ""
    """What the program needed and CPU ranks, or a dry run, could not give it, if that is why it ended."""
    operator: str = ""
    """The function or operator that the innermost frame was running."""
    held: Held = Held.UNKNOWN
    stopped_by_trial: str = ""
    """What a trial held back or could not do, if that may be why the program ended."""

    @property
    def is_limit(self) -> bool:
        """The cause may lie in how zeroscope ran the program, so it is not the program's crash."""
        return bool(self.needs_gpu or self.stopped_by_trial)


class GpuRule(OpenEnum):
    """What CUDA or NCCL asks of a program, and the CPU and gloo do not."""

    ONE_DEVICE = "one device"
    """An operator's tensors are all on the host, or all on the GPU."""
    ONE_GPU = "one GPU"
    NUMPY = "NumPy on the host"
    COLLECTIVE_ON_GPU = "collective on the GPU"
    HOST_BACKEND = "a backend for the host"
    WEIGHTS_ON_GPU = "weights on the GPU"
    OWN_GPU = "a GPU for each rank"
    CONTIGUOUS = "contiguous"
    BATCHED = "crossing sends are batched"
    AUTOCAST = "safe to autocast"
    ATTENTION_KERNEL = "an attention kernel is allowed"


class Holder(OpenEnum):
    """What a tensor's name names."""

    NONE = ""
    WEIGHT = "weight"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"
    VARIABLE = "variable"


class Refusal(Detail, frozen=True):
    """The stand-in for CUDA raises what a GPU would. The rest is about the tensor at fault, if there is one."""

    rule: GpuRule
    message: str
    operator: str
    name: str = ""
    holder: Holder = Holder.NONE
    shape: Shape = ()
    device: str = ""
    origin_stack: StackId = NO_STACK
    """The call that made it, or moved it to that device."""
    other_device: str = ""
    """Of the operand that it met."""
    other_stack: StackId = NO_STACK


LENGTH = "length "
"""At the start of a `Variable.value`: the rest is the length of a sequence, a tensor or a loader."""
HIDDEN_TEXT = "text "
"""At the start of a `Variable.value`: the rest is a short hash of a string."""


class Variable(Record, frozen=True):
    """One that a branch or a loop of the program tests."""

    depth: int
    """Of its frame among the user's, from the outermost."""
    name: str
    value: str
    """Empty if it has no plain value any more."""


class Snapshot(Record, frozen=True):
    """The tested variables at an earlier event of the same rank."""

    events_ago: int
    lines: tuple[int, ...]
    """Of the user's frames, outermost first."""
    changes: tuple[Variable, ...] = ()
    """Since the snapshot before it in the same detail."""


class Stall(Detail, frozen=True):
    """The rank has recorded nothing for a while. The stack is where its main thread stands.

    It is repeated while that lasts, at intervals that grow to a twentieth of the time so far.
    """

    snapshots: tuple[Snapshot, ...] = ()
    """The latest of those that no earlier event has."""


class LightCall(Detail, frozen=True):
    """The first call in this step of whose inside only the collectives were recorded."""


class Sighting(Detail, frozen=True):
    """Where a rank stood, as seen from outside. The stack is its main thread's, if that is known."""

    module_class: str = ""
    """The class of the innermost module that was being called or gathered."""
    seconds: float = 0.0
    """For how long it was sampled; 0 for a single look."""
    moved: bool = False
    """The samples differed."""
    ran: bool = False
    """Its main thread ran between the samples, if only to poll."""
    stopped: bool = False
    """A signal or a debugger has stopped its process."""


class Checksum(Detail, frozen=True):
    """The size of a module's output, or of a weight (subject) as that module saw it."""

    module: ModuleId
    norm: float
    projection: float
    """The dot product with a fixed vector of signs, which tells a permutation apart."""
    dtype: str
    finite: bool = True
    gradient: bool = False
    """It is of the weight's gradient, as the optimizer got it."""
    part: int = -1
    """Where this rank's part of that gradient starts in the flattened whole; -1 if it has all."""


class Memory(Detail, frozen=True):
    """Bytes that this rank keeps for a model at the end of an optimizer step."""

    module: ModuleId
    parameters: int
    gradients: int
    master: int
    optimizer: int
    buffers: int = 0
    """The buckets that gradients are reduced in."""


class OrderDropped(Detail, frozen=True):
    """ZeRO-3 threw away the order that it prefetches by, as `module` ran out of turn."""

    module: ModuleId = NO_MODULE


class Sample(Record, frozen=True):
    """A dry run's memory at one moment."""

    time: int
    """Microseconds since the run began."""
    phase: Phase
    device: Parts
    host: Parts
    in_layers: int = 0
    """The device's activations that repeated layers made in forward, and did not hand on."""


class Footprint(Detail, frozen=True):
    """A dry run's memory through a step, or a part of one. Each sample is the highest of those around it."""

    step: int
    samples: tuple[Sample, ...]
    layers: int = 0
    """The number of repeated layers that ran."""
    reserved: Reserved | None = None
    """None where only tensors were counted."""
    step_growth: int = 0
    """In a rehearsal: bytes that each of the latest steps has kept."""
    call_growth: int = 0
    """The same for the calls of a model in an evaluation."""


class Rows(Detail, frozen=True):
    """What a dry run found of a data loader's rows. If it read all and they vary, the longest went into a batch."""

    were_all_read: bool
    vary: bool
    most_tokens: int = 0
    """What the trainer's configuration allows in a row; 0 if that is not known."""


class Peak(Detail, frozen=True):
    """The device held more in this step than in any before. The stack is that of the allocation which made it so."""

    step: int
    sample: Sample
    module: ModuleId = NO_MODULE
    request: int = 0
    """The bytes of that allocation."""
    fails: bool = False
    """In place of the highest, it is the first allocation that `--gpu-memory` has no room for."""


class LargeTensors(Detail, frozen=True):
    """Like tensors that the device held at the last `Peak`. The stack is where one was made."""

    part: Part
    count: int
    nbytes: int
    """Of each."""
    shape: Shape = ()
    dtype: str = ""
    module: ModuleId = NO_MODULE


class Answer(StrEnum):
    """What a dry run made up."""

    VALUE = "value"
    CHOICE = "choice"
    """The places of the largest or the drawn, spread evenly."""
    SIZE = "size"
    """The size of a result that depends on values."""


class Asked(Detail, frozen=True):
    """Code needed values that a dry run does not have. It is recorded once for each stack."""

    operator: str
    answer: Answer


class Halt(StrEnum):
    ASKED = "asked"
    REPEATS = "steps repeat"
    CALLS = "calls repeat"
    """A model was called many times with no backward."""
    NO_WAY_OUT = "no way out"
    """A rehearsal has seen enough of a loop that it cannot leave."""


class Halted(Detail, frozen=True):
    """zeroscope ends the program, after `count` steps or calls."""

    why: Halt
    count: int
    growth: int = 0
    """Bytes that each of the last steps left on the device, beyond what the one before did."""


class JobStage(StrEnum):
    BUILD = "build"
    TRAIN = "train"
    EVALUATE = "evaluate"
    SAVE = "save"
    RESUME = "resume"
    """That is another run, so no event has it."""
    EXPORT = "export"
    """All the code after training."""


class StageChange(Detail, frozen=True):
    """Recorded where zeroscope shortens or ends the program. A stage lasts until the next begins."""

    stage: JobStage


ANY_SOURCE = "a receive from any rank: sends and receives were not matched"
FSDP1 = "the weights that FSDP1 flattens, and their uses"
"""What the traces of releases that did not watch FSDP1 name as not seen."""


class Gap(OpenEnum):
    """Why a rank's later events are incomplete."""

    NONE = ""
    FAULT = "fault"
    """Capture raised an exception of its own, and went on."""
    FULL = "full"
    """The stream can grow no more. It still gets the uses and facts of steps that hold a new one."""


class Blind(Detail, frozen=True):
    """Something ran that capture cannot see into."""

    what: str
    child: bool = False
    """It is another process, which the rank started."""
    command: str = ""
    """That process's program and arguments, as `zeroscope run` takes them."""
    gap: Gap = Gap.NONE
    """With one, `what` is its cause."""
    missed_patch: bool = False
    """A library lacks a name that capture or the unsharded twin patches."""


class Unrepaired(Detail, frozen=True):
    """`--keep-going` met a use that it could not repair."""

    why: str
    parameter: ParameterId = NO_PARAMETER


class Skipped(Detail, frozen=True):
    """Steps that were checked and then left out of the file."""

    first_step: int
    last_step: int
    events: int
    iterations: int = 0
    """Where only a part of one step is left out: the number of forward calls, or else of collectives, in it."""


OS_EXIT = "os._exit"
SYSTEM_EXIT = "SystemExit"


class Finished(Detail, frozen=True):
    """The program ended on this rank, in whatever way Python could see."""

    by: str = ""
    """`os._exit`, or `SystemExit` with status 0, where the program exited by itself. The stack is then that call's."""
    snapshots: tuple[Snapshot, ...] = ()
    """As in `Stall`."""


AnyDetail = (
    Change
    | Call
    | PhaseChange
    | Collective
    | Use
    | Resaved
    | GatherContext
    | WriteFate
    | Engine
    | Replacement
    | Unsharded
    | Replica
    | BeforeSharding
    | LoadedValues
    | Gradients
    | Update
    | StepSize
    | Movement
    | Rounded
    | CutGradient
    | ReadyTwice
    | HiddenAttribute
    | InputDtype
    | UnlikeWeights
    | SchedulerStep
    | SyncedLog
    | RunningBuffer
    | GradientUse
    | Untrained
    | FlatStep
    | Inputs
    | Draw
    | Epoch
    | Bypass
    | Plan
    | Unwritten
    | Load
    | UnmatchedKeys
    | Unrestored
    | Raised
    | Refusal
    | Stall
    | LightCall
    | Sighting
    | Checksum
    | Memory
    | OrderDropped
    | Footprint
    | Rows
    | Peak
    | LargeTensors
    | Asked
    | Halted
    | StageChange
    | Blind
    | Unrepaired
    | Skipped
    | Finished
)

PARAMETER_KINDS = (Kind.STATE, Kind.USE, Kind.FACT)
MODULE_KINDS = (Kind.ENTER, Kind.EXIT)


class Event(NamedTuple):
    """One row of a rank's events, with its detail looked up."""

    rank: int
    position: int
    """Its index among the rank's events."""
    time: int
    """Microseconds since the run began."""
    kind: Kind
    subject: int
    detail: AnyDetail
    stack: StackId
    step: int
