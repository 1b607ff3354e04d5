"""Tells an event in a plain sentence, from templates that a trace carries so that the viewer can do the same.

A template is `conditions|text`, and the first whose conditions all hold is used. Conditions are `field=value` or
`field!=value`, joined by `&`. The text holds `{field}` or `{field:format}`. The fields are the detail's own, and
`kind`, `type`, `rank`, `step` and `subject`; for an event about a weight, also `size`, `shards`, `shape` and `system`,
and for its gathers `gathered_size`, `joined_shards` and `gathered_shards`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any, Final

from msgspec import structs

from zeroscope.formatting import bytes_text, counted, names_text, ranks_text, shape_text
from zeroscope.trace.events import PARAMETER_KINDS, Event
from zeroscope.trace.run import Catalog, Run

_WEIGHT = "`{subject:weight}`"
_GATHERED = f"{_WEIGHT}, {{gathered_size:bytes}} from {{joined_shards:shards}},"
_GATHERS = f"gathers {_GATHERED}"
_ASKS = f"starts to gather {_GATHERED}"
_RELEASES = f"releases {_WEIGHT}, keeping only its own shard,"
_PLACEHOLDER = "while it is {state}: it sees shape {seen:shape}, and the weight is {shape:shape}"
_REASONS: Final = {
    "forward hook&module!=-1": "because the forward of `{module:module}` is about to run",
    "forward hook": "because its forward is about to run",
    "backward hook&module!=-1": "because the backward of `{module:module}` is about to run",
    "backward hook": "because its backward is about to run",
    "prefetch": "ahead of time, because it expects to need it soon (a prefetch)",
    "GatheredParameters": "because a `GatheredParameters` block asks for it",
    "summon_full_params": "because a `summon_full_params` block asks for it",
    "external parameter": "because a module other than its owner uses it",
    "optimizer step": "at the end of the optimizer step",
    "checkpoint": "for a checkpoint",
    "--keep-going": "so that `--keep-going` can repair an unguarded use",
    "explicit call": "because the program asks for it",
}

_TEXTS: Final[dict[str, dict[str, str]]] = {
    "Change": {
        "cause=creation&state=partitioned": f"has {_WEIGHT}, {{shape:shape}}, as one of {{shards:shards}}",
        "cause=creation": f"has {_WEIGHT}, {{shape:shape}}, whole",
        "state=partitioned&cause=forward hook": f"{_RELEASES} because the forward that needed it is over",
        "state=partitioned&cause=backward hook": f"{_RELEASES} because the backward that needed it is over",
        "state=partitioned&cause=GatheredParameters": f"{_RELEASES} because a `GatheredParameters` block ends",
        "state=partitioned&cause=optimizer step": f"{_RELEASES} as the engine does with all weights before a step",
        "state=partitioned&cause=parallelize_module&gathered_shards!=1": f"cuts {_WEIGHT} into "
        "{gathered_shards:shards} and keeps one, in `parallelize_module`",
        **{
            f"state=partitioned&cause={cause}": f"cuts {_WEIGHT} into {{shards:shards}} and keeps one, in `{cause}`"
            for cause in (
                "zero.Init",
                "deepspeed.initialize",
                "fully_shard",
                "FullyShardedDataParallel",
                "parallelize_module",
            )
        },
        "state=partitioned": _RELEASES.rstrip(","),
        **{f"state=in flight&cause={cause}": f"{_ASKS} {reason}" for cause, reason in _REASONS.items()},
        "state=in flight": _ASKS.rstrip(","),
        "system=plain": f"has {_WEIGHT}, {{shape:shape}}, whole",
        "system=replicated": f"has a whole copy of {_WEIGHT}, {{shape:shape}}",
        **{f"cause={cause}": f"{_GATHERS} {reason}" for cause, reason in _REASONS.items()},
        "": _GATHERS.rstrip(","),
    },
    "Call": {
        "kind=ENTER&backward=true": "starts the backward of `{subject:module}`",
        "kind=ENTER&shapes!=": "starts the forward of `{subject:module}` on {shapes:shapes}",
        "kind=ENTER": "starts the forward of `{subject:module}`",
        "raised=true": "leaves `{subject:module}` with an exception",
        "backward=true": "ends the backward of `{subject:module}`",
        "shapes!=": "ends the forward of `{subject:module}`, which gives {shapes:shapes}",
        "": "ends the forward of `{subject:module}`",
    },
    "PhaseChange": {
        "phase=setup": "sets up",
        "phase=between": "returns to the program's own code, in step {step}",
        "phase=optimizer": "starts the optimizer's update of step {step}",
        "": "starts the {phase} pass of step {step}",
    },
    "Collective": {
        "kind=WAIT&parameters!=": "waits for the other ranks in the `{operation}` of {parameters:weights}",
        "kind=WAIT": "waits in `{operation}` until all of {group:group} have joined",
        "kind=DONE&raised=true": "stops waiting: the `{operation}` has raised an exception",
        "kind=DONE": "stops waiting: the `{operation}` is complete",
        "purpose=gradients&parameters!=": "issues `{operation}` of the gradients of {parameters:weights}, "
        "{nbytes:bytes}, among {group:group}",
        "purpose=unit check": "issues `{operation}` to check that all of {group:group} gather the same unit next",
        "parameters!=": "issues `{operation}` of {parameters:weights}, {nbytes:bytes}, among {group:group}",
        "purpose!=": "issues `{operation}` ({purpose}) among {group:group}",
        "nbytes!=0": "issues `{operation}` of {nbytes:bytes} among {group:group}",
        "": "issues `{operation}` among {group:group}",
    },
    "Use": {
        "access=ask": f"asks for the full size of {_WEIGHT} with `{{operator}}`",
        "access=mix": f"mixes the sharded {_WEIGHT} with a plain tensor in `{{operator}}`",
        "access=backward": f"needs {_WEIGHT} for backward, and it is {{state}}",
        "access=shape&state!=gathered": f"takes `{{operator}}` of {_WEIGHT} {_PLACEHOLDER}",
        "access=shape": f"takes `{{operator}}` of {_WEIGHT} and sees {{seen:shape}}",
        **{
            f"access={access}{condition}": f"{verb} {_WEIGHT}{' with `{operator}`' * (access != 'save')}{rest}"
            for access, verb in (("read", "reads"), ("write", "writes to"), ("save", "saves"), ("copy", "copies"))
            for condition, rest in (
                ("&system=fsdp1&route=empty alias", " through a tensor of shape {seen:shape}, made from its shard"),
                ("&route=empty alias", " through a view of its empty placeholder, of shape {seen:shape}"),
                ("&route=empty copy", " through a copy of its empty placeholder, of shape {seen:shape}"),
                ("&route=released alias", " through a view that is left over from an earlier gather"),
                ("&route=stale alias", " through a view from an earlier gather, which is out of date"),
                ("&state!=gathered", f" {_PLACEHOLDER}"),
                ("&guard=none", " while it is whole, although nothing gathered it for this use"),
                ("", " while it is gathered"),
            )
        },
    },
    "Resaved": {"": "finds whole weights in the file that it had saved placeholders to"},
    "GatherContext": {
        "by=summon_full_params&entering=false": "leaves the `summon_full_params` block of {parameters:weights}",
        "by=summon_full_params": "enters a `summon_full_params` block of {parameters:weights}",
        "entering=false": "leaves the `GatheredParameters` block of {parameters:weights}",
        "modifier_rank=null": "enters a read-only `GatheredParameters` block of {parameters:weights}",
        "": "enters a `GatheredParameters` block of {parameters:weights} that keeps what rank {modifier_rank} writes",
    },
    "WriteFate": {
        "fate=kept": f"keeps its write to {_WEIGHT}: it is copied into the shard",
        "fate=dropped": f"drops its write to {_WEIGHT}: it is not copied into the shard",
        "fate=overwritten": f"is about to overwrite its write to {_WEIGHT} with the optimizer's master copy",
        "fate=loaded": f"replaces its write to {_WEIGHT} from a checkpoint",
        "fate=used": f"uses what it wrote to {_WEIGHT}, which is still gathered",
        "": f"gathers {_WEIGHT} again after writing to it",
    },
    "Engine": {
        "stage!=-1": "hands `{module:module}` to {name}, ZeRO stage {stage}",
        "": "hands `{module:module}` to {name}",
    },
    "Replacement": {
        "added=true": "adds `{attribute}` to `{module:module}` after {holder} took its weights",
        "": "replaces `{attribute}` of `{module:module}` while {holder} holds the old weight",
    },
    "Unsharded": {"": "holds {parameters:weights} whole ({reason})"},
    "Replica": {"": f"has its own copy of {_WEIGHT}, of shape {{shape:shape}}"},
    "BeforeSharding": {"": f"records the hash that its own {_WEIGHT} had before it was cut"},
    "LoadedValues": {"": "records the hashes of {parameters:weights}, which it has loaded"},
    "Gradients": {"": "has new gradients for {parameters:weights}"},
    "Update": {
        "skipped=true": "skips the update of {parameters:weights}, as their gradients overflowed",
        "": "updates {parameters:weights} from their gradients",
    },
    "StepSize": {"": "records an optimizer's learning rate"},
    "Movement": {
        "stuck!=": "measures the step, which left {stuck:weights} unchanged in {dtype}",
        "": "measures the step, which moved {moved:weights}",
    },
    "Rounded": {
        "name=": "computes with a tensor that was rounded to {dtype}",
        "": "finds that `{name}` needs more digits than {dtype} has",
    },
    "CutGradient": {"": "gets to the result of `{operation}` in backward, and that collective carries no gradient"},
    "ReadyTwice": {"": "gives DDP a second gradient for a weight of `{module:module}`"},
    "InputDtype": {"": "gives a {given} input to `{module:module}`, whose weights are {weights}"},
    "UnlikeWeights": {"": "has {parameters:weights} ({odd}) in one FSDP unit with others ({usual})"},
    "SchedulerStep": {"": "moves a scheduler of the learning rate"},
    "SyncedLog": {"": "logs `{name}`, which Lightning is to reduce over the ranks"},
    "RunningBuffer": {"": "records the hash of `{name}`, a buffer that it updates from its batches"},
    "HiddenAttribute": {"": "asks `{wrapper}` for `{attribute}`, which only the model inside it has"},
    "GradientUse": {
        "intent=step&state=kept": "applies gradients of {parameters:weights} that another engine's backward left",
        "intent=step&state=not reduced": "gives {parameters:weights} no gradient, so DDP cannot finish averaging",
        "intent=step": "steps after several backward passes that the engine counted as one micro-batch",
        "state=kept": "clears the gradients of {parameters:weights}, and the optimizer keeps them",
        "state=accumulated": f"clears the gradient of {_WEIGHT} in the middle of an accumulation",
        "subject=-1": "takes this rank's share of a sum over gradients",
        "state=whole": f"gets the gradient of {_WEIGHT} with `{{operator}}`",
        "state=moved": f"finds no `.grad` on {_WEIGHT}: the gradient is in the optimizer's partitions",
        "state=consumed": f"asks for the gradient of {_WEIGHT}, which the step has consumed",
        "state=part": f"takes this rank's part of the gradient of {_WEIGHT} for the whole",
        "": f"asks for the gradient of {_WEIGHT}, and finds it {{state}}",
    },
    "Untrained": {"": "cannot update {parameters:weights}"},
    "FlatStep": {"": "lets `{optimizer}` take `{operator}` of a flat partition of {parameters:weights}"},
    "Inputs": {"": "takes digests of a model's inputs, to compare them across ranks"},
    "Draw": {"": "draws random values of shape {shape:shape} with `{operator}`"},
    "Epoch": {
        "ended=true": "has trained on all {fetched:number} batches of a data loader",
        "": "has trained on a data loader up to batch {fetched:number}",
    },
    "Bypass": {"": "calls `{module:module}` without the wrapper that averages its gradients"},
    "Plan": {"": "applies a tensor-parallel plan to `{module:module}`"},
    "Unwritten": {
        "operator=": "has a gradient for `{name}`, which nothing wrote after `{by}`",
        "operator=compiled code": "gives compiled code `{name}`, which nothing wrote after `{by}`",
        "": "reads `{name}` with `{operator}`, and finds values that nothing wrote after `{by}`",
    },
    "Load": {"": "loads values into `{module:module}` with `{by}`"},
    "UnmatchedKeys": {"": "has loaded nothing into {parameters:weights} with `{by}`, as no key matched them"},
    "Unrestored": {"": "steps `{optimizer}` without a part of what its checkpoint has for it"},
    "Raised": {"": "raises `{type_name}`: {message}"},
    "Sighting": {"moved=true": "is seen from outside, and is getting on", "": "is seen here from outside"},
    "LightCall": {"": "runs a light step: only the collectives inside forward and backward are recorded"},
    "Stall": {"": "has recorded nothing for a while"},
    "Checksum": {
        "gradient=true": f"takes a checksum of the gradient of {_WEIGHT}",
        "subject!=-1": f"takes a checksum of {_WEIGHT}",
        "": "takes a checksum of the output of `{module:module}`",
    },
    "Memory": {
        "buffers!=0": "keeps {parameters:bytes} of weights, {gradients:bytes} of gradients, {master:bytes} of master "
        "copies, {optimizer:bytes} of optimizer state and {buffers:bytes} of buckets for `{module:module}`",
        "": "keeps {parameters:bytes} of weights, {gradients:bytes} of gradients, {master:bytes} of master copies "
        "and {optimizer:bytes} of optimizer state for `{module:module}`",
    },
    "OrderDropped": {"": "throws its prefetch order away, as `{module:module}` runs in another order than recorded"},
    "Footprint": {"": "has its memory counted up to here"},
    "Peak": {
        "fails=true": "has no room for {request:bytes} in this step",
        "": "needs more memory in this step than in any before",
    },
    "LargeTensors": {"": "held {count:number} tensors of {nbytes:bytes} at that moment, among its {part}"},
    "Asked": {"": "gets a made-up {answer} from `{operator}`, as a dry run has no values"},
    "Rows": {"": "looks for the longest rows of a data set"},
    "Refusal": {"": "is refused `{operator}`, as it would be on a GPU"},
    "Halted": {"": "is ended here, as zeroscope has seen enough"},
    "StageChange": {"": "begins the job's stage `{stage}`"},
    "Blind": {"": "runs something that cannot be watched: {what}"},
    "Unrepaired": {"": "cannot go on: {why}"},
    "Skipped": {
        "iterations!=0": "runs {iterations:number} more iterations, whose {events:number} events are left out here",
        "": "runs steps {first_step} to {last_step}, whose {events:number} events are left out here",
    },
    "Finished": {"by!=": "exits through `{by}`", "": "reaches the end of the program"},
}
_FALLBACK: Final = "|rank {rank} records an event of type {type}"
_CAUSE: Final = re.compile(r"&cause=([^&]*)")
_FIELD: Final = re.compile(r"\{(\w+)(?::(\w+))?\}")


@cache
def _templates(type_name: str) -> tuple[str, ...]:
    return tuple(
        f"type={type_name}{'&' if conditions else ''}{conditions}|rank {{rank}} {text}"
        for conditions, text in _TEXTS.get(type_name, {}).items()
    )


def sentences(run: Run) -> tuple[str, ...]:
    """The templates for the types and causes of event that this run has, and for a gap that a report may cut in it."""
    present = {type(detail).__name__ for detail in run.catalog.details} | {"Skipped"}
    causes = {getattr(detail, "cause", None) for detail in run.catalog.details}
    templates = (template for name in _TEXTS if name in present for template in _templates(name))
    return (
        *(template for template in templates if causes.issuperset(_CAUSE.findall(template.partition("|")[0]))),
        _FALLBACK,
    )


def tell(run: Run, event: Event) -> str:
    """One sentence, with code in `backticks`."""
    catalog = run.catalog
    fields: dict[str, Any] = {}
    if event.kind in PARAMETER_KINDS and event.subject >= 0:
        weight = catalog.parameters[event.subject]
        fields.update(size=weight.nbytes, shards=weight.shards, shape=weight.shape, system=weight.system)
        left = max(weight.gathered_shards, 1)
        fields.update(gathered_size=weight.nbytes // left, gathered_shards=left, joined_shards=weight.shards // left)
    fields.update(structs.asdict(event.detail))
    name = type(event.detail).__name__
    fields.update(kind=event.kind.name, type=name, rank=event.rank, step=event.step, subject=event.subject)
    parts = (template.partition("|") for template in (*_templates(name), _FALLBACK))
    text = next(text for conditions, _, text in parts if _holds(conditions, fields))
    return _FIELD.sub(lambda found: _FORMATS[found[2]](catalog, fields.get(found[1])), text)


def _plain(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return ",".join(f"[{item}]" for item in value) if isinstance(value, tuple) else str(value)


def _holds(conditions: str, fields: dict[str, Any]) -> bool:
    for condition in filter(None, conditions.split("&")):
        name, _, value = condition.partition("=")
        if (_plain(fields.get(name.rstrip("!"))) == value) == name.endswith("!"):
            return False
    return True


_FORMATS: Final[dict[str | None, Callable[[Catalog, Any], str]]] = {
    None: lambda _, value: _plain(value),
    "number": lambda _, count: f"{count:,}",
    "bytes": lambda _, count: bytes_text(count),
    "shards": lambda _, count: counted(count or 1, "shard"),
    "shape": lambda _, shape: shape_text(shape or ()),
    "shapes": lambda _, shapes: ", ".join(map(shape_text, shapes)),
    "group": lambda catalog, group: ranks_text(catalog.groups[group].ranks) if group >= 0 else "the ranks",
    "module": lambda catalog, module: catalog.module_name(module) if module >= 0 else "a module",
    "weight": lambda catalog, weight: catalog.parameters[weight].name if weight >= 0 else "a weight",
    "weights": lambda catalog, weights: (
        names_text([f"`{catalog.parameters[weight].name}`" for weight in weights]) or "no weights"
    ),
}
