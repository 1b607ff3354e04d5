"""Has `generate` stop after a few tokens."""

from __future__ import annotations

import zlib
from types import ModuleType
from typing import Any, Final

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.rehearsal.notes import NoteWriter
from zeroscope.trace.rehearsal import GENERATED_TOKENS

MOST_TOKENS: Final = 8
_SPREAD: Final = 4


def install(patches: Patches, notes: NoteWriter, has_values: bool) -> None:
    def cutting(original: Function) -> Function:
        def prepare_length(*args: Any, **kwargs: Any) -> Any:
            config, given = original(*args, **kwargs), kwargs.get("input_ids_length")
            if given is None or config.max_length - given <= MOST_TOKENS:
                return config
            tokens = notes.cut(GENERATED_TOKENS, config.max_length - given, MOST_TOKENS)
            # Random weights never say that a text is over. Trained ones do, at a point that depends on the prompt.
            if has_values and config.eos_token_id is not None and (config.min_length or 0) < config.max_length:
                tokens -= zlib.crc32(repr(kwargs["inputs_tensor"].flatten()[-64:].tolist()).encode()) % _SPREAD
            config.max_length, config.min_length = given + tokens, min(config.min_length or 0, given + tokens)
            config.max_new_tokens = config.max_new_tokens and tokens
            config.min_new_tokens = config.min_new_tokens and min(config.min_new_tokens, tokens)
            return config

        return prepare_length

    def patch(module: ModuleType) -> None:
        patches.wrap(module.GenerationMixin, "_prepare_generated_length", cutting, optional=True)

    patches.when_imported("transformers.generation.utils", patch)
