"""Small runs and streams built by hand, for tests that need no process."""

from pathlib import Path

import numpy as np
from msgspec import structs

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
from zeroscope.trace.streams.stream import VERSION, Definition, Header, StreamWriter, pack_row, stream_path
from zeroscope.trace.verdict import Advice, Finding, Moment, Place, Severity, Verdict

SOURCE = """\
class Quantizer(nn.Module):
    def nearest(self, z):
        distance = (self.embedding.weight ** 2).sum(dim=1)
        return distance.argmin()

engine = deepspeed.initialize(model=model)
"""
SITE = Frame("train.py", 3, "nearest", True, SOURCE.split("\n")[2], 20, 46)
SETUP = Frame("train.py", 6, "<module>", True, SOURCE.split("\n")[5], 9, 42)
LIBRARY = Frame("/env/lib/python3.11/site-packages/torch/_tensor.py", 39, "wrapped")
CONFIG = '{"zero_optimization": {"stage": 3}}'


def one_step(step: int, faulty: bool = False) -> list[tuple]:
    """(kind, subject, detail, stack) of a step that gathers, uses and releases the one weight."""
    gather = Collective(0, "all_gather", 16384, "float32", 131072, parameters=(0,), module=1, purpose="weights")
    read = Use(Access.READ, "pow", State.PARTITIONED, seen=(0,), engine=True)
    return [
        (Kind.PHASE, step, PhaseChange(Phase.FORWARD), -1),
        (Kind.ENTER, 0, Call(((4,),)), -1),
        (Kind.STATE, 0, Change(State.IN_FLIGHT, Cause.FORWARD, 1), -1),
        *((kind, step, gather, -1) for kind in (Kind.COLLECTIVE, Kind.WAIT, Kind.DONE)),
        (Kind.STATE, 0, Change(State.GATHERED, Cause.FORWARD, 1), -1),
        (Kind.ENTER, 1, Call(((4,),)), -1),
        (Kind.EXIT, 1, Call(((4, 64),)), -1),
        (Kind.STATE, 0, Change(State.PARTITIONED, Cause.FORWARD, 1), -1),
        (Kind.EXIT, 0, Call(((),)), -1),
        (Kind.PHASE, step, PhaseChange(Phase.OPTIMIZER), -1),
        (Kind.PHASE, step + 1, PhaseChange(Phase.BETWEEN), -1),
        *([(Kind.USE, 0, read, 1)] if faulty else []),
    ]


def make_run(steps: int = 2, faulty=(0,), ranks: int = 2, config: str = CONFIG, extra=None) -> Run:
    """Ranks that train one partitioned weight, and read it unguarded after the `faulty` steps."""
    script = [
        (Kind.STATE, 0, Change(State.PARTITIONED, Cause.INITIALIZE), 0),
        (Kind.FACT, -1, Engine("DeepSpeed", 0, 3, config), 0),
    ]
    for step in range(steps):
        script += [*one_step(step, step in faulty), *(extra(step) if extra else ())]
    script.append((Kind.FACT, -1, Finished(), -1))
    details = {detail: number for number, detail in enumerate(dict.fromkeys(event[2] for event in script))}
    rows = [(100 * at, subject, details[one], stack, kind) for at, (kind, subject, one, stack) in enumerate(script)]
    weight = Parameter("embedding", 0, ("embedding.weight",), (1,), (512, 64), "float32", 4, System.ZERO3, ranks)
    catalog = Catalog(
        frames=[SETUP, SITE, LIBRARY],
        stacks=[Stack((0,)), Stack((1, 2), 0)],
        details=list(details),
        models=[Model("Quantizer")],
        modules=[Module(0, "", "Quantizer"), Module(0, "embedding", "Embedding", 0)],
        parameters=[weight],
        groups=[Group("world", tuple(range(ranks)))],
        sources={"train.py": SOURCE},
    )
    size = weight.numel // ranks
    members = [
        Rank(rank, np.array(rows, ROW), (Shard(0, (size,), rank * size, (rank + 1) * size),)) for rank in range(ranks)
    ]
    versions = (("torch", "2.13.0"), ("deepspeed", "0.20.3"))
    about = About("job", ranks, Ending.FINISHED, "zeroscope run -n 2 train.py", "cpu", 1.7e9, 1.5, versions=versions)
    return Run(about, catalog, members, (Line(tuple(range(ranks)), "loss 4.9"),))


FINDING = Finding(
    "unguarded-read",
    Severity.ERROR,
    "`embedding.weight` was used while partitioned",
    (0, 1),
    "Quantizer",
    ("embedding.weight",),
    SITE,
    (SETUP, SITE, LIBRARY),
    "saw shape [0]; the weight is [512, 64]",
    "`nearest()` was called outside the engine's forward",
    (Place("partitioned", "by `deepspeed.initialize`", SETUP, Moment(0, 0)), Place("last gathered", "never")),
    advice=(Advice("gather it, on every rank:", "with deepspeed.zero.GatheredParameters(self.embedding.weight):"),),
    count=2,
    moments=(Moment(0, 15), Moment(1, 15)),
    parameter_ids=(0,),
)
VERDICT = Verdict("0.1.0", (FINDING,), watched=("1 partitioned weight on 2 ranks.",), failed=True)


def write_stream(folder: Path, run: Run, rank: int, meeting="", skew=0.0, rate=1.0, events=None, **header) -> Path:
    """A rank's stream, as it would be had the rank's clock been `skew` seconds ahead and run at `rate`."""
    folder.mkdir(parents=True, exist_ok=True)
    writer, tables, own = StreamWriter(stream_path(folder, rank)), run.catalog, run.rank(rank)
    about = structs.replace(run.about, started=run.about.started + skew)
    lines = [Definition(header=Header(VERSION, rank, about, int(about.started * 1e9), **header))]
    lines += [Definition(meeting=meeting)] if meeting else []
    lines += [Definition(source=source) for source in tables.sources.items()]
    for name in ("frame", "stack", "group"):
        lines += [Definition(**{name: one}) for one in getattr(tables, f"{name}s")]
    for name in ("model", "module", "parameter"):
        lines += [Definition(id=at, **{name: one}) for at, one in enumerate(getattr(tables, f"{name}s"))]
    lines += [Definition(detail=detail) for detail in tables.details]
    for line in (*lines, *(Definition(shard=shard) for shard in own.shards)):
        writer.define(line)
    for time, *rest in own.rows[:events].tolist():
        writer.write(pack_row(int(time * 1000 * rate), *rest))
    writer.close()
    return stream_path(folder, rank)
