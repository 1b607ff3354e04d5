"""Whether the keys that a load left unused were meant for the model, and how to make them match."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import takewhile

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.advice import running_call
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.formatting import counted
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import FROM_PRETRAINED, UnmatchedKeys
from zeroscope.trace.verdict import Advice, Severity

_SAVED_FROM = {
    "module.": "Or save the model inside the wrapper: `model.module.state_dict()`.",
    "_orig_mod.": "Or save the model that was given to `torch.compile`, and not the one that it returned.",
}
_CHECK = Advice("If the load is meant to be partial, check the `missing_keys` and `unexpected_keys` that it returns.")


def _shared(levels: Sequence[str], others: Sequence[str]) -> list[str]:
    return [level for level, _ in takewhile(lambda pair: pair[0] == pair[1], zip(levels, others, strict=False))]


def _prefixes(fact: UnmatchedKeys) -> tuple[str, str]:
    """What the key and the name have before the levels that they share."""
    key, name = fact.key.split("."), fact.name.split(".")
    shared = len(_shared(key[::-1], name[::-1]))
    old, new = ("".join(f"{level}." for level in levels[: len(levels) - shared]) for levels in (key, name))
    return old, new


def severity(fact: UnmatchedKeys) -> Severity | None:
    """None for a load that may well be partial on purpose, as of a backbone under a new head."""
    if not fact.matched:
        return Severity.ERROR if fact.renamed or fact.nested else Severity.WARNING if fact.direct else None
    if fact.by_wrappers:
        return Severity.ERROR
    return Severity.WARNING if fact.renamed > fact.matched and not all(_prefixes(fact)) else None


def label(fact: UnmatchedKeys) -> str:
    if not fact.matched and not fact.unused:
        return "the state dict is empty"
    share = (
        f"{fact.unused:,} of its {fact.matched + fact.unused:,} keys" if fact.matched else counted(fact.unused, "key")
    )
    return f"{share} matched nothing" if fact.matched else f"it has {share}, and none matched"


def _state(context: Context, stack: int, fact: UnmatchedKeys) -> str:
    """How the user's line spells the state dict."""
    site = context.site(stack)
    call = running_call(context, site) if site is not None and fact.direct else None
    return call.args[0].id if call is not None and call.args and isinstance(call.args[0], ast.Name) else "state"


def _renaming(fact: UnmatchedKeys, state: str) -> tuple[Advice, ...]:
    old, new = _prefixes(fact)
    if fact.by == FROM_PRETRAINED:
        return (Advice(f"Save the model without its wrapper, or rename the file's keys, as to `{fact.name}`."),)
    if fact.by_wrappers and ".default." in fact.name and ".default." not in fact.key:
        code = f"peft.set_peft_model_state_dict(model, {state})"
        return (
            Advice("PEFT leaves the adapter's name out of the keys that it saves. Have it put the name back:", code),
        )
    if fact.by_wrappers and new.startswith("base_model.model.") and "base_model.model." not in old:
        return (Advice("Load the checkpoint into the base model, before `get_peft_model` wraps it."),)
    if fact.by_wrappers and old.startswith("base_model.model.") and "base_model.model." not in new:
        return (
            Advice(
                "This checkpoint is of a PEFT model. Wrap the model in the same way before the load, or save it after "
                "`merge_and_unload()`."
            ),
        )
    kept = _shared(old.split(".")[:-1], new.split(".")[:-1])
    start = len(".".join([*kept, ""])) if kept else 0
    if start and not new[start:]:  # a level in the middle, as each compiled block has
        renamed = f"key.replace({old[start:]!r}, '')"
    elif start and not old[start:]:
        return (Advice(f"Load the checkpoint before the model's parts are wrapped, which adds `{new[start:]}`."),)
    else:
        renamed = " + ".join(filter(None, (repr(new) * bool(new), f"key.removeprefix({old!r})" if old else "key")))
    code = f"{state} = {{{renamed}: value for key, value in {state}.items()}}"
    rename = Advice("Rename the keys before the load:", code)
    return (rename, Advice(_SAVED_FROM[old])) if old in _SAVED_FROM and not new else (rename,)


def explain(context: Context, stack: int, fact: UnmatchedKeys) -> tuple[Why, tuple[Advice, ...]]:
    state = _state(context, stack, fact)
    if fact.nested:
        why = because(FindingCause.STATE_DICT_IS_NESTED, key=fact.nested)
        return why, (Advice("Load that entry, and leave `strict=False` out:", f"{state}[{fact.nested!r}]"),)
    if fact.renamed:
        return because(FindingCause.KEYS_NAMED_OTHERWISE, key=fact.key, name=fact.name), _renaming(fact, state)
    if not fact.unused:
        advice = Advice(
            "If the keys were filtered by the model's names, compare the two: a prefix makes all of them fail."
        )
        return because(FindingCause.STATE_DICT_IS_EMPTY), (advice,)
    why = because(FindingCause.NO_KEY_MATCHES, name=fact.name)
    return why, (Advice("Load a checkpoint of this model, or rename the keys to the model's own names."), _CHECK)
