"""Names `--rehearse` where a plain run has crashed for want of its model's weights, or of memory for them."""

from __future__ import annotations

import re

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.verdict import Advice, Finding

_NO_WEIGHTS = re.compile(r"pytorch_model\.bin|\.safetensors|No space left")
_REHEARSE = Advice(
    "To check this job on this machine, add `--rehearse`. It builds a small model from the configuration alone, and "
    "runs a few steps, the evaluation, the save and the resume. `--dry` checks it at full size, with no values."
)


def with_hint(context: Context, crash: Finding) -> Finding:
    about = context.about
    if about.rehearsal or about.dry or about.outside or not crash.ranks:
        return crash
    lacks_memory = crash.cause in (FindingCause.OUT_OF_MEMORY, FindingCause.KILLED) and about.device == "cpu"
    _, raised = context.raised.get(crash.ranks[0], (None, None))
    is_loading = any(frame.name == "from_pretrained" and frame.is_in("transformers") for frame in crash.stack)
    lacks_weights = raised is not None and is_loading and _NO_WEIGHTS.search(raised.message)
    if lacks_weights or (lacks_memory and not crash.step):
        return structs.replace(crash, advice=(_REHEARSE, *crash.advice))
    return crash
