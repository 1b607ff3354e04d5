"""Writes a trace in a few lines, with no torch and no process.

    job = Job(System.ZERO3, ranks=2)
    with job.gathered("head.weight", at=10, modifier_rank=0):
        job.on(1).write("head.weight", at=11)
    assert job.found() == [("lost-write", "error", ("head.weight",), (1,), 11)]

A job starts with the model `Net`, which is built at line 1 and given to its system's engine at line 2. An event goes
to every rank, or to those chosen with `on`. `at` is a line of `train.py`, a frame, or a tuple of these from the
outermost in. Other keywords are fields of the event's detail.
"""

import json
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from msgspec import structs

from zeroscope.analysis.analyze import analyze
from zeroscope.fixing.advice import with_edit
from zeroscope.trace.catalog import NO_MODULE, NO_STACK, Frame, Group, Model, Module, Parameter, Shard, Stack, System
from zeroscope.trace.checks import check_run, check_verdict
from zeroscope.trace.events import (
    Access,
    Call,
    Cause,
    Change,
    Collective,
    Engine,
    EngineName,
    Fate,
    Finished,
    GatherContext,
    Guard,
    Kind,
    Phase,
    PhaseChange,
    Raised,
    Reading,
    Route,
    Stall,
    State,
    Use,
    WriteFate,
)
from zeroscope.trace.run import ROW, About, Catalog, Ending, Exit, Rank, Run

NET = {"body.weight": (32, 16), "head.weight": (8, 32)}
_BIRTHS = {
    System.ZERO3: Cause.ZERO_INIT,
    System.FSDP1: Cause.FSDP1,
    System.FSDP2: Cause.FULLY_SHARD,
    System.DTENSOR: Cause.PARALLELIZE,
}
_PLACEMENTS = {System.FSDP2: "dp: Shard(0)", System.DTENSOR: "tp: Shard(0)"}
_ENGINES = {
    System.ZERO3: (EngineName.DEEPSPEED, 3),
    System.FSDP1: (EngineName.FSDP1, -1),
    System.FSDP2: (EngineName.FSDP2, -1),
    System.DTENSOR: (EngineName.TENSOR_PARALLEL, -1),
    System.REPLICATED: (EngineName.DDP, -1),
}


def line(number, function="<module>", file="train.py"):
    """A frame of the user's code. Its text is neutral, so that no rule can judge by its words."""
    return Frame(file, number, function, True, "result = work()", 9, 15)


def library(function, file="library/core.py", number=100):
    return Frame(f"/env/site-packages/{file}", number, function)


def places(finding):
    """The line of each of a finding's places, by its label; None for a place with no frame."""
    return {place.label: place.frame and place.frame.line for place in finding.places}


def advice(finding):
    """All of a finding's advice, with its code, as one text."""
    return "\n".join(f"{one.text}\n{one.code}" for one in finding.advice)


def briefs(findings):
    """The kind, severity, weights, ranks and line of each."""
    return [
        (finding.kind, finding.severity.value, finding.parameters, finding.ranks, finding.site and finding.site.line)
        for finding in findings
    ]


def _frames(at):
    return tuple(line(one) if isinstance(one, int) else one for one in (at if type(at) is tuple else (at,)))


def _intern(table, entry):
    if entry not in table:
        table.append(entry)
    return table.index(entry)


@dataclass
class _Process:
    """What one rank has recorded, and what capture would know there."""

    rows: list = field(default_factory=list)
    step: int = 0
    phase: Phase = Phase.BETWEEN
    weights: dict = field(default_factory=lambda: defaultdict(dict))
    """For each weight, the fields of a `Use` that follow from its changes of state."""
    written: set = field(default_factory=set)
    hooked: set = field(default_factory=set)
    """The models that have an engine."""
    issued: Counter = field(default_factory=Counter)
    exit: Exit | None = None
    fault: tuple = ()


class Ranks:
    """Adds events to some of a job's ranks."""

    def __init__(self, job, processes):
        self._job, self._processes = job, processes

    def _emit(self, process, kind, subject, detail, at):
        job = self._job
        process.rows.append((next(job.clock), subject, _intern(job.catalog.details, detail), job.stack(at), kind))

    def fact(self, detail, at=(), weight=None):
        for process in self._processes:
            self._emit(process, Kind.FACT, self._job.weight_id(weight) if weight else -1, detail, at)

    def engine(self, name, at, model="Net", stage=-1, config=None):
        module = self._job.module_id(model)
        self._job.group()
        self.fact(Engine(name, module, stage, json.dumps(config or {})), at)
        for process in self._processes:
            process.hooked.add(self._job.catalog.modules[module].model)

    def phase(self, phase, at=()):
        for process in self._processes:
            process.phase = phase
            self._emit(process, Kind.PHASE, process.step, PhaseChange(phase), at)

    def step(self, at=()):
        """One whole optimizer step."""
        self.phase(Phase.OPTIMIZER, at)
        for process in self._processes:
            process.step += 1
        self.phase(Phase.BETWEEN)

    def change(self, weight, state, cause, at, guard=Guard.NONE):
        number, stack = self._job.weight_id(weight), self._job.stack(at)
        verb = "released" if state is State.PARTITIONED else "gathered"
        for process in self._processes:
            process.weights[number] |= {"state": state, "guard": guard, f"{verb}_by": cause, f"{verb}_stack": stack}
            self._emit(process, Kind.STATE, number, Change(state, cause), at)

    def gather(self, weight, at, cause=Cause.FORWARD, guard=Guard.NONE):
        """With no guard, the weight is only resident."""
        self.change(weight, State.GATHERED, cause, at, guard)

    def release(self, weight, at, cause=Cause.FORWARD, kept=False):
        """A rank that wrote to the gathered weight also records the fate of its write."""
        number = self._job.weight_id(weight)
        for process in self._processes:
            if number in process.written:
                process.written.remove(number)
                self._emit(process, Kind.FACT, number, WriteFate(Fate.KEPT if kept else Fate.DROPPED, cause), at)
        self.change(weight, State.PARTITIONED, cause, at)

    @contextmanager
    def gathered(self, *weights, at, modifier_rank=None, raised=False):
        """A `GatheredParameters` block, without its collectives."""
        numbers = tuple(map(self._job.weight_id, weights))
        self.fact(GatherContext(numbers, True, modifier_rank), at)
        for weight in weights:
            self.gather(weight, at, Cause.CONTEXT, Guard.CONTEXT)
        yield
        self.fact(GatherContext(numbers, False, modifier_rank, raised), at)
        for weight in weights:
            self.release(weight, at, Cause.CONTEXT, kept=modifier_rank is not None)

    def fate(self, weight, fate, at=(), cause=Cause.NONE):
        self.fact(WriteFate(fate, cause), at, weight)

    def use(self, access, weight, at, operator="mul", route=Route.DIRECT, module=None, origin=(), **fields):
        """The weight's state, guard and history come from the rank's earlier events. `origin` is like `at`.

        Unless told otherwise, the line computes with what it reads, and no other line does.
        """
        job = self._job
        number = job.weight_id(weight)
        declared = job.catalog.parameters[number]
        ungathered = (0,) if declared.capabilities.has_placeholders else job.shard(number, 0).shape
        for process in self._processes:
            known = process.weights[number]
            empty = route.is_empty(known["state"])
            derived = {
                "seen": ungathered if empty else declared.shape,
                "module": job.module_id(module),
                "phase": process.phase,
                "engine": declared.model in process.hooked,
                "origin_stack": job.stack(origin),
                "copied_by": "clone" if route is Route.EMPTY_COPY else "",
            }
            if access is Access.SHAPE or operator == "ds_status":
                derived["reading"] = Reading.TAKEN if access is Access.SHAPE else Reading.TESTED
            if empty and access in (Access.SHAPE, Access.READ):
                derived["reaches"] = tuple(frame.line for frame in _frames(at)[-1:])
            self._emit(process, Kind.USE, number, Use(access, operator, route=route, **(known | derived | fields)), at)
            if access is Access.WRITE and not empty and route in (Route.DIRECT, Route.ALIAS):
                process.written.add(number)

    def read(self, weight, at, **fields):
        self.use(Access.READ, weight, at, **fields)

    def write(self, weight, at, operator="add_", **fields):
        self.use(Access.WRITE, weight, at, operator, **fields)

    def size(self, weight, at, operator="shape", **fields):
        self.use(Access.SHAPE, weight, at, operator, **fields)

    def save(self, weight, at, **fields):
        self.use(Access.SAVE, weight, at, "save", **fields)

    def _cross(self, kind, module, call, at):
        for process in self._processes:
            self._emit(process, kind, self._job.module_id(module), call, at)

    def enter(self, module, at, takes=(4, 16)):
        """A forward that has not ended."""
        self._cross(Kind.ENTER, module, Call((takes,)), at)

    def call(self, module, at, takes=(4, 16), gives=(4, 16)):
        self.enter(module, at, takes)
        self._cross(Kind.EXIT, module, Call((gives,)), at)

    def issue(self, operation, at, group=None, weights=(), module=None, numel=0, dtype="float32", **fields):
        """A collective with no wait, by default in the group of all ranks. Returns what `wait` takes."""
        job = self._job
        group = job.group() if group is None else group
        fields = {"parameters": tuple(map(job.weight_id, weights)), "nbytes": 4 * max(numel, 0)} | fields
        detail, numbers = Collective(group, operation, numel, dtype, module=job.module_id(module), **fields), {}
        for process in self._processes:
            numbers[id(process)] = process.issued[group]
            self._emit(process, Kind.COLLECTIVE, process.issued[group], detail, at)
            process.issued[group] += 1
        return numbers, detail, at

    def wait(self, ticket, ends=False):
        numbers, detail, at = ticket
        for process in self._processes:
            for kind in (Kind.WAIT, Kind.DONE) if ends else (Kind.WAIT,):
                self._emit(process, kind, numbers[id(process)], detail, at)

    def collective(self, operation, at, **fields):
        """One that is issued, waited for and over."""
        self.wait(self.issue(operation, at, **fields), ends=True)

    def block_in(self, operation, at, **fields):
        """One whose wait has not ended."""
        self.wait(self.issue(operation, at, **fields))

    def fail_wait(self, ticket):
        """A wait that has begun ends in an exception."""
        numbers, detail, at = ticket
        for process in self._processes:
            self._emit(process, Kind.DONE, numbers[id(process)], structs.replace(detail, raised=True), at)

    def stall(self, at):
        self.fact(Stall(), at)

    def exit(self, status=None, signal="", fault=(), **fields):
        """The process ends with nothing more recorded. `fault` is like `at`."""
        for process in self._processes:
            process.exit, process.fault = Exit(status, signal, **fields), _frames(fault)

    def finish(self):
        self.fact(Finished())
        self.exit(0)

    def raises(self, type_name, at, message="it failed", module=None, **fields):
        self.fact(Raised(type_name, message, self._job.module_id(module), **fields), at)
        self.fact(Finished())
        self.exit(1)


class Job(Ranks):
    """A run in the making. Further keywords are fields of `About`."""

    def __init__(self, system=System.ZERO3, ranks=2, weights=NET, engine=True, **about):
        super().__init__(self, [_Process() for _ in range(ranks)])
        self.about, self.catalog, self.clock = About("job", ranks, **about), Catalog(), count(100, 100)
        self._system, self._modules = system, {}
        self._module("Net", "")
        for name, shape in weights.items():
            self.weight(name, shape)
        if engine and system in _ENGINES:
            name, stage = _ENGINES[system]
            self.engine(name, 2, stage=stage)

    def pass_time(self, seconds):
        self.clock = count(next(self.clock) + int(seconds * 1e6), 100)

    def on(self, *ranks):
        return Ranks(self, [self._processes[rank] for rank in ranks])

    def weight(self, name, shape, system=None, model="Net", at=1, **traits):
        """Declares a weight, with its model and modules. Dotted names must be unique in the job."""
        system, owner = system or self._system, self._module(model, name.rpartition(".")[0])
        shards = self.about.world_size if system in _BIRTHS else 1
        model_id = self.catalog.modules[owner].model
        weight = Parameter(
            name,
            model_id,
            (name,),
            (owner,),
            shape,
            "float32",
            4,
            system,
            shards,
            placement=_PLACEMENTS.get(system, ""),
        )
        self.catalog.parameters.append(structs.replace(weight, **traits))
        self.change(
            name, State.PARTITIONED if system in _BIRTHS else State.GATHERED, _BIRTHS.get(system, Cause.CREATED), at
        )

    def _module(self, model, path):
        if (path or model) not in self._modules:
            parent = self._module(model, path.rpartition(".")[0]) if path else NO_MODULE
            model_id = _intern(self.catalog.models, Model(model))
            module = Module(model_id, path, "Linear" if path else model, parent)
            self._modules[path or model] = _intern(self.catalog.modules, module)
        return self._modules[path or model]

    def weight_id(self, name):
        return [weight.key for weight in self.catalog.parameters].index(name)

    def module_id(self, name):
        """By its dotted path, or by the label of the model that it is."""
        return NO_MODULE if name is None else self._modules[name]

    def stack(self, at):
        frames = tuple(_intern(self.catalog.frames, frame) for frame in _frames(at))
        return _intern(self.catalog.stacks, Stack(frames)) if frames else NO_STACK

    def group(self, name="world", ranks=None):
        return _intern(self.catalog.groups, Group(name, tuple(ranks or range(self.about.world_size))))

    def shard(self, number, rank):
        weight = self.catalog.parameters[number]
        dim = next((placement.dim for placement in weight.placements if placement.dim is not None), -1)
        size = (weight.numel if dim < 0 else weight.shape[dim]) // weight.shards
        shape = tuple(size if index == dim else side for index, side in enumerate(weight.shape))
        start = rank % weight.shards * size
        return Shard(number, (size,) if dim < 0 and weight.shards > 1 else shape, start, start + size, dim)

    def run(self, ending=None):
        """The checked run so far. It has `FAILED` if a rank ended badly, and else `FINISHED`, unless told otherwise.

        A rank that has not ended finishes in a finished run, and lives on in a paused or unknown one. In any other the
        launcher ends it.
        """
        clean = all(process.exit in (None, Exit(0)) for process in self._processes)
        ending, ranks = ending or (Ending.FINISHED if clean else Ending.FAILED), []
        for number, process in enumerate(self._processes):
            last = _Process(list(process.rows), exit=process.exit)
            if last.exit is None and ending is Ending.FINISHED:
                Ranks(self, [last]).finish()
            elif last.exit is None and ending not in (Ending.PAUSED, Ending.UNKNOWN):
                last.exit = Exit(signal="SIGKILL", by_launcher=True)
            shards = tuple(self.shard(weight, number) for weight in range(len(self.catalog.parameters)))
            ranks.append(Rank(number, np.array(last.rows, ROW), shards, last.exit, process.fault))
        run = Run(structs.replace(self.about, ending=ending), self.catalog, ranks)
        check_run(run)
        return run

    def verdict(self, ending=None):
        run = self.run(ending)
        verdict = analyze(run, with_edit)
        check_verdict(run, verdict)
        return verdict

    def found(self, ending=None):
        """The `briefs` of the findings, in the verdict's order."""
        return briefs(self.verdict(ending).findings)

    def finding(self, ending=None):
        """The one finding that the run must have."""
        findings = self.verdict(ending).findings
        assert len(findings) == 1, briefs(findings)
        return findings[0]
