"""Faults inside Transformers' loader, where the usual advice to gather around the user's line cannot work."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Use
from zeroscope.trace.verdict import Advice, Finding, Severity

_LOADERS = ("from_pretrained", "from_config", "_from_config")
BUILD_FIRST = Advice(
    "Load the model before the `HfDeepSpeedConfig`, `Accelerator` or `TrainingArguments` is made. "
    "`deepspeed.initialize` then partitions the finished model."
)
_HARMLESS = Advice("Nothing in this run followed from it, so leave it as it is.")


def _in_loader(context: Context, stack: int, use: Use) -> bool:
    """The model does not exist yet at the user's line, so no gather can go around that line."""
    frames = context.frames(stack)
    below = frames[max((index for index, frame in enumerate(frames) if frame.user), default=0) :]
    loading = any(frame.name in _LOADERS and frame.is_in("transformers") for frame in below)
    if dict(context.about.versions).get("transformers", "").startswith("4."):
        return loading  # its gathers are elsewhere, and its initialisers miss them
    return loading and any(
        frame.is_in("transformers.integrations.deepspeed") for frame in (*below, *context.frames(use.gathered_stack))
    )


def is_in_loader(finding: Finding) -> bool:
    return finding.cause is FindingCause.TRANSFORMERS_LOADER or any(
        frame.name in ("_init_weights", "_initialize_weights") and frame.is_in("transformers")
        for frame in finding.stack
    )


def reword(context: Context, draft: Draft) -> Draft:
    first = draft.evidence.first
    if not isinstance(first.detail, Use) or not context.weight(first).capabilities.has_placeholders:
        return draft
    if _in_loader(context, first.stack, first.detail):
        why = because(FindingCause.TRANSFORMERS_LOADER)
        advice = _HARMLESS if draft.finding.severity is Severity.NOTE else BUILD_FIRST
        draft.finding = structs.replace(draft.finding, cause=why.cause, why=why.text, advice=(advice,))
    return draft
