"""A made-up ZeRO-3 run of any size, for tests and benchmarks of the viewer that start no rank."""

from __future__ import annotations

import numpy as np

from zeroscope.analysis.explain import event_text
from zeroscope.analysis.reduce.steps import compact
from zeroscope.trace.catalog import Frame, Group, Model, Module, Parameter, Shard, Stack, System
from zeroscope.trace.events import (
    Access,
    Call,
    Cause,
    Change,
    Collective,
    Engine,
    Finished,
    Kind,
    Phase,
    PhaseChange,
    State,
    Use,
)
from zeroscope.trace.run import ROW, About, Catalog, Ending, Line, Rank, Run
from zeroscope.trace.verdict import Advice, Finding, Moment, Place, Severity, Verdict

SOURCE = """engine = deepspeed.initialize(model=model, config=config)[0]
for batch in batches:
    engine.backward(engine(batch))
    engine.step()
    norm = model.blocks[-1].up.weight.norm()  # {text}
"""


def _catalog(blocks: int, ranks: int, text: str) -> Catalog:
    catalog = Catalog(models=[Model(f"Net{text}")], groups=[Group("world", tuple(range(ranks)))])
    catalog.modules += [Module(0, "", f"Net{text}"), Module(0, "blocks", "ModuleList", 0)]
    for block in range(blocks):
        parent = len(catalog.modules)
        catalog.modules.append(Module(0, f"blocks.{block}", "Block", 1))
        for name, shape in ((f"up{text}", (256, 64)), ("down", (64, 256))):
            path, owner = f"blocks.{block}.{name}", len(catalog.modules)
            catalog.modules.append(Module(0, path, "Linear", parent))
            for own, size in ((f"{path}.weight", shape), (f"{path}.bias", shape[:1])):
                catalog.parameters.append(Parameter(own, 0, (own,), (owner,), size, "float32", 4, System.ZERO3, ranks))
    catalog.sources["train.py"] = SOURCE.format(text=text)
    for number, line in enumerate(catalog.sources["train.py"].splitlines(), 1):
        catalog.frames.append(Frame("train.py", number, "<module>", True, line, *((11, 44) if number == 5 else ())))
        catalog.stacks.append(Stack((number - 1,)))
    return catalog


class _Script:
    """Writes the rows that every rank shares."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.rows, self.numbers, self.collectives = catalog, [], {}, 0

    def emit(self, kind, subject, detail, line=3):
        if self.numbers.setdefault(detail, len(self.catalog.details)) == len(self.catalog.details):
            self.catalog.details.append(detail)
        self.rows.append((0, subject, self.numbers[detail], line - 1, kind))

    def collective(self, operation, weights):
        nbytes = sum(self.catalog.parameters[weight].nbytes for weight in weights)
        for kind in (Kind.COLLECTIVE, Kind.WAIT, Kind.DONE):
            self.emit(kind, self.collectives, Collective(0, operation, nbytes // 8, "float32", nbytes, -1, weights))
        self.collectives += 1

    def linear(self, module, weights, backward):
        cause = Cause.BACKWARD if backward else Cause.FORWARD
        self.emit(Kind.ENTER, module, Call(((4, 64),), backward))
        for weight in weights:
            self.emit(Kind.STATE, weight, Change(State.IN_FLIGHT, Cause.PREFETCH if weight % 2 else cause, module))
        self.collective("all_gather", weights)
        for state in (State.GATHERED, State.PARTITIONED):
            for weight in weights:
                self.emit(Kind.STATE, weight, Change(state, cause, module))
        self.emit(Kind.EXIT, module, Call(((4, 256),), backward))

    def step(self, step, blocks):
        for phase, order in ((Phase.FORWARD, 1), (Phase.BACKWARD, -1)):
            call = Call(backward=order < 0)
            self.emit(Kind.PHASE, step, PhaseChange(phase))
            self.emit(Kind.ENTER, 0, call)
            for block in range(blocks)[::order]:
                self.emit(Kind.ENTER, 2 + 3 * block, call)
                for half in (0, 1)[::order]:
                    first = 4 * block + 2 * half
                    self.linear(3 + 3 * block + half, (first, first + 1), order < 0)
                self.emit(Kind.EXIT, 2 + 3 * block, call)
            self.emit(Kind.EXIT, 0, call)
        self.emit(Kind.PHASE, step, PhaseChange(Phase.OPTIMIZER), 4)
        self.collective("all_reduce", ())
        self.emit(Kind.PHASE, step, PhaseChange(Phase.BETWEEN), 4)


def _findings(catalog: Catalog, rows, uses: list[int], ranks: int, text: str) -> tuple[Finding, ...]:
    found = []
    for at, kind, severity in zip(uses, ("unguarded-read", "lucky-use"), Severity, strict=False):
        index, site = rows[at][1], catalog.frames[4]
        name = catalog.parameters[index].name
        released = max(one for one in range(at) if rows[one][4] == Kind.STATE and rows[one][1] == index)
        found.append(
            Finding(
                kind, severity, f"`{name}` was used while partitioned", tuple(range(ranks)), "Net", (name,), site,
                (site,), f"saw shape [0]{text}", f"No hook ran for `{name}`.{text}",
                (
                    Place("released", f"by the backward hook{text}", catalog.frames[2], Moment(0, released)),
                    Place("last gathered", "for backward", catalog.frames[2], Moment(0, released - 2)),
                ),
                advice=(Advice(f"Gather it first.{text}", f"with GatheredParameters(weight):  # {text}"),),
                moments=tuple(Moment(rank, at) for rank in range(ranks)), parameter_ids=(index,),
            )
        )  # fmt: skip
    return tuple(found)


def synthetic(
    ranks: int = 2, blocks: int = 6, steps: int = 3, *, faulty: bool = True, odd: tuple[int, ...] = (), text: str = ""
) -> tuple[Run, Verdict]:
    """Each block has 4 weights and 48 events a step. Each `odd` rank leaves out another event; `text` is put in
    every place that holds a user's words."""
    catalog = _catalog(blocks, ranks, text)
    script, uses = _Script(catalog), []
    for weight in range(len(catalog.parameters)):
        script.emit(Kind.STATE, weight, Change(State.PARTITIONED, Cause.INITIALIZE), 1)
    script.emit(Kind.FACT, -1, Engine("DeepSpeed", 0, 3, '{"zero_optimization": {"stage": 3}}'), 1)
    for step in range(steps):
        script.step(step, blocks)
        for weight in (4 * blocks - 4, 2) if faulty and step == steps // 2 else ():
            uses.append(len(script.rows))
            script.emit(Kind.USE, weight, Use(Access.READ, f"norm{text}", State.PARTITIONED, seen=(0,)), 5)
    script.emit(Kind.FACT, -1, Finished(), 0)
    shared, random, made = np.array(script.rows, ROW), np.random.default_rng(0), []
    pace = np.cumsum(random.integers(20, 200, len(shared)) + (shared["kind"] == Kind.DONE) * 400)
    for rank in range(ranks):
        rows = shared.copy()
        rows["time"] = pace + random.integers(0, 20, len(rows))
        if rank in odd:
            rows = np.delete(rows, np.flatnonzero(rows["kind"] == Kind.EXIT)[-2 - rank])
        pieces = [weight.numel // ranks for weight in catalog.parameters]
        shards = tuple(Shard(one, (size,), rank * size, (rank + 1) * size) for one, size in enumerate(pieces))
        made.append(Rank(rank, rows, shards))
    about = About("made-up", ranks, Ending.FINISHED, f"zeroscope run train.py{text}", seconds=float(pace[-1]) / 1e6)
    run = Run(about, catalog, made, (Line(tuple(range(ranks)), f"loss 4.2{text}"),))
    findings = _findings(catalog, script.rows, uses, ranks, text)
    watched = (f"{len(catalog.parameters)} weights were watched for unguarded use.{text}",)
    return run, Verdict("0", findings, watched=watched, failed=faulty, sentences=event_text.sentences(run))


def shortened() -> tuple[Run, Verdict]:
    """A clean run of 60 steps, as a file holds a long one: without its steady steps."""
    return compact(*synthetic(blocks=2, steps=60, faulty=False), long=5000)
