"""`--redact`: a run made anew from a list of what stays. Text in a field that is not listed here goes."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable
from enum import Enum
from typing import Any, Final, TypeVar

from msgspec import Struct, structs

from zeroscope.trace import events
from zeroscope.trace.catalog import Frame, Group, Model, Module, Parameter, Shard
from zeroscope.trace.outside import Outside
from zeroscope.trace.rehearsal import Cut, Rehearsal, ResumeDifference, ShrunkModel
from zeroscope.trace.run import About, Catalog, Exit, Rank, Run
from zeroscope.trace.verdict import Advice, Finding, Label, Place, Verdict
from zeroscope.trace.verification import Difference, Verification

T = TypeVar("T")

REDACTED: Final = "Source and output were removed from this trace."
REMOVED: Final = "<removed>"
_TEXT_THAT_STAYS: Final[dict[type, set[str]]] = {
    About: {"device", "ignore", "versions"},
    Difference: {"model", "module", "name"},
    Verification: {"against"},
    Finding: {"kind", "model", "parameters"},
    Rehearsal: {"limit"},
    Cut: {"what"},
    ShrunkModel: {"class_name"},
    ResumeDifference: {"subject", "went_on", "resumed", "model", "names"},
    Exit: {"signal"},
    Model: {"label"},
    Module: {"path", "class_name"},
    Parameter: {"key", "names", "dtype", "offload", "placement"},
    Shard: {"device"},
    Group: {"name"},
    events.Collective: {"operation", "dtype", "purpose", "handling"},
    events.Use: {"operator", "opaque", "copied_by", "method"},
    events.Engine: {"name"},
    events.Replacement: {"attribute", "holder", "by"},
    events.Unsharded: {"reason", "system", "by"},
    events.Replica: {"digest"},
    events.BeforeSharding: {"digest"},
    events.InputDtype: {"given", "weights"},
    events.UnlikeWeights: {"odd", "usual"},
    events.RunningBuffer: {"name", "digest"},
    events.Draw: {"operator"},
    events.LoadedValues: {"digests"},
    events.Plan: {"matched", "unmatched"},
    events.Raised: {"type_name", "operator"},
    events.Sighting: {"module_class"},
    Outside: {"ended_by"},
    events.Checksum: {"dtype"},
    events.LargeTensors: {"dtype"},
    events.Asked: {"operator"},
    events.Finished: {"by"},
    events.Unwritten: {"name", "by", "operator", "twin", "loader", "stray_key"},
    events.Load: {"by"},
    events.UnmatchedKeys: {"by", "key", "name", "nested"},
    events.Unrestored: {"optimizer", "names"},
    events.GradientUse: {"operator"},
    events.Movement: {"class_name", "dtype"},
    events.Rounded: {"name", "dtype", "operator"},
    events.CutGradient: {"operation", "reduction", "digest"},
    events.HiddenAttribute: {"attribute", "wrapper"},
    events.Untrained: {"optimizer"},
    events.FlatStep: {"optimizer", "operator"},
}
"""Names from the model, from torch and from zeroscope. Numbers and the members of our own enums stay too."""
_OWN_SENTENCES: Final[dict[type, set[str]]] = {
    events.Blind: {"what"},
    events.Unrepaired: {"why"},
    events.Raised: {"needs_gpu"},
}
"""zeroscope's own words on what it could not see or do. They stay as far as any exception that they quote."""
_QUOTED_ERROR: Final = re.compile(r"(?<=Error):.*|(?<=Exception):.*", re.DOTALL)
_REMARKS: Final = (
    "The CPU stood in for CUDA",
    "CPU shim:",
    "The ranks ran on the CPU",
    "The clocks of",
    "Some machines shared no",
    "Not guarded on this system",
)
_SECTIONS: Final = re.compile(
    r"zero_\w+|train_(?:micro_)?batch_size\w*|gradient_\w+|fp16|bf16|bfloat16|amp|torch_autocast|optimizer|scheduler"
    r"|activation_checkpointing|data_types|communication_data_type|prescale_gradients|sparse_gradients|pipeline"
    r"|tensor_parallel|hybrid_engine|compile|aio|steps_per_print|wall_clock_breakdown"
)
"""The parts of DeepSpeed's configuration that bear on training."""
_SETTING_WORDS: Final = re.compile(
    r"auto|none|cpu|nvme|(?:torch\.)?(?:b?float|fp|bf)(?:16|32|64)|(?:onebit|zeroone|fused|cpu|mu)?(?:adamw?|lamb|sgd)"
    r"|lion|adagrad|muon|warmup(?:decay|cosine)?lr|onecycle|lrrangetest",
    re.IGNORECASE,
)


def _setting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _setting(item) for key, item in value.items() if re.fullmatch(r"[a-z][a-z0-9_]{0,63}", key)}
    if isinstance(value, list):
        return list(map(_setting, value))
    return REMOVED if isinstance(value, str) and not _SETTING_WORDS.fullmatch(value) else value


def _configuration(engine: events.Engine) -> str:
    """DeepSpeed's is the user's own dictionary. The others are a few settings that capture picks."""
    given = json.loads(engine.config)
    if isinstance(given, dict) and engine.name == events.EngineName.DEEPSPEED:
        given = {key: value for key, value in given.items() if _SECTIONS.fullmatch(key)}
    return json.dumps(_setting(given))


def _frame(frame: Frame) -> Frame:
    installed = not frame.user and frame.file.startswith(("site-packages/", "dist-packages/", "lib/python3"))
    file = frame.file if installed else frame.file.rpartition("/")[2]
    return Frame(file, frame.line, frame.function, frame.user, module="" if frame.user else frame.module)


def _field(record: Struct, name: str) -> Any:
    value = getattr(record, name)
    if name in _TEXT_THAT_STAYS.get(type(record), ()):
        return value
    if name in _OWN_SENTENCES.get(type(record), ()):
        return _QUOTED_ERROR.sub("", value)
    return _configuration(record) if isinstance(record, events.Engine) and name == "config" else _kept(value)


def _kept(value: T) -> T:
    result: Any = value
    if isinstance(value, Frame):
        result = _frame(value)
    elif isinstance(value, Struct):
        result = type(value)(**{name: _field(value, name) for name in value.__struct_fields__})
    elif isinstance(value, tuple | list):
        result = type(value)(map(_kept, value))
    elif isinstance(value, str):
        result = value if isinstance(value, Enum) or not value else REMOVED
    elif not (value is None or isinstance(value, int | float)):
        raise TypeError(f"redaction has no rule for a {type(value).__name__}")
    return result  # type: ignore[no-any-return]


def _run(run: Run) -> Run:
    tables = run.catalog
    remarks = (*(remark for remark in run.about.remarks if remark.startswith(_REMARKS)), REDACTED)
    catalog = Catalog(
        frames=_kept(tables.frames),
        stacks=tables.stacks,
        details=_kept(tables.details),
        models=_kept(tables.models),
        modules=_kept(tables.modules),
        parameters=_kept(tables.parameters),
        groups=_kept(tables.groups),
    )
    ranks = [Rank(rank.rank, rank.rows, _kept(rank.shards), _kept(rank.exit), _kept(rank.fault)) for rank in run.ranks]
    return Run(structs.replace(_kept(run.about), command="", remarks=remarks, patch=None), catalog, ranks)


def _identity(finding: Finding) -> Hashable:
    """Only the source shows the branch at which ranks parted, so a finding with sides is known by those."""
    site, moments = _kept(finding.site), tuple(side.moment for side in finding.sides)
    return finding.kind, finding.model, finding.parameters, moments or site


def _led_to(run: Run, place: Place) -> Place:
    """Only an exception's message links some findings to it, so the link is taken from the whole run."""
    text = place.text if re.fullmatch(r"SIG[A-Z]+|lost connections on ranks? [\d, -]+", place.text) else "a failure"
    if place.moment is not None and isinstance(
        raised := run.event(*structs.astuple(place.moment)).detail, events.Raised
    ):
        text = raised.type_name
    return Place(Label.LED_TO, text, _kept(place.frame), place.moment)


def _finding(run: Run, finding: Finding, told: Finding | None) -> Finding:
    """The facts of a finding, in the words of `told`: the same finding, made from the redacted run."""
    from zeroscope.analysis.rules.registry import KINDS

    if told is None:
        title = KINDS[finding.kind].summary if finding.kind in KINDS else finding.kind
        told = Finding(finding.kind, finding.severity, title, finding.ranks)
    places = [place for place in told.places if place.label != Label.LED_TO]
    places += [_led_to(run, place) for place in finding.places if place.label == Label.LED_TO]
    return structs.replace(
        _kept(finding),
        kind=finding.kind,
        model=finding.model,
        parameters=finding.parameters,
        title=told.title,
        label=told.label,
        why=told.why,
        places=tuple(places),
        sides=told.sides,
        advice=tuple(Advice(advice.text) for advice in told.advice),
    )


def redacted(run: Run, verdict: Verdict) -> tuple[Run, Verdict]:
    """A sentence can quote any part of a run, so each is written again from what has stayed."""
    from zeroscope.analysis.analyze import analyze

    bare = _run(run)
    again = analyze(bare)
    told: dict[Hashable, list[Finding]] = {}
    for finding in (*again.findings, *again.ignored):
        told.setdefault(_identity(finding), []).append(finding)
    retold = {key: iter(alike) for key, alike in told.items()}
    findings, ignored = (
        tuple(_finding(bare, finding, next(retold.get(_identity(finding), iter(())), None)) for finding in group)
        for group in (verdict.findings, verdict.ignored)
    )
    unseen = again.unseen
    if len(unseen) < len(verdict.unseen):
        unseen += ("More was not seen, which only the report without `--redact` tells.",)
    return bare, structs.replace(
        again, analyser=verdict.analyser, findings=findings, ignored=ignored, unseen=unseen,
        failed=verdict.failed, checked=verdict.checked,
    )  # fmt: skip
