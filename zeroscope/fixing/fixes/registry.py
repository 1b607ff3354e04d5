"""The fixes for each kind of finding, likeliest and smallest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from zeroscope.analysis.explain.transformers import is_in_loader
from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.fault import Fault
from zeroscope.fixing.fixes import (
    calls,
    engines,
    fsdp,
    gathers,
    gradients,
    modules,
    order,
    ranks,
    sizes,
    state_dicts,
    writes,
)
from zeroscope.fixing.review import review
from zeroscope.trace.causes import FindingCause

Fix = Callable[[Fault], Edit]
"""It raises `Unfit` where it does not apply."""

_SIZES: tuple[Fix, ...] = (sizes.read_true_size,)
_GATHERS: tuple[Fix, ...] = (
    state_dicts.load_one_at_a_time,
    gathers.gather_state_dict_items,
    state_dicts.fill_state_dict,
    gathers.gather_named_weights,
    gathers.gather_touched_module,
    gathers.gather_module,
)
_READS: tuple[Fix, ...] = (calls.call_module, modules.register_external, *_GATHERS)
FIXES: dict[str, tuple[Fix, ...]] = {
    "unguarded-read": (calls.register_method, *_READS, fsdp.take_full_tensor, fsdp.summon_unit),
    "lucky-use": (*_SIZES, *_READS),
    "placeholder-shape": (*_SIZES, *_GATHERS),
    "lost-write": (
        writes.name_modifier,
        writes.write_before_initialize,
        writes.set_master_copy,
        modules.keep_in_buffer,
        *_GATHERS,
        fsdp.summon_unit,
    ),
    "empty-save": (state_dicts.save_full_tensors, *_GATHERS),
    "no-engine": (engines.initialize_model,),
    "released-before-backward": (modules.return_named_tuple,),
    "replaced-parameter": (order.build_optimizer_last, order.swap_before_initialize),
    "never-trained": (calls.step_engine, order.reshard_before_optimizer),
    "rank-divergence": (ranks.generate_in_step, ranks.call_on_every_rank),
    "replica-mismatch": (calls.call_wrapper,),
    "wrong-gradient": (gradients.ask_for_gradient, gradients.clip_in_wrapper, gradients.clip_in_engine),
}
_IN_LIBRARY = "the fault is inside Transformers, while it builds the model, so no gather can go around your line"
_NEW_PARAMETERS = "the call replaces the weight, so the layer has to be built and gathered before it"


def edits_for(fault: Fault) -> Iterator[Edit | str]:
    """Each edit that may mend it, and the reason of each fix that has one for not applying."""
    if is_in_loader(fault.finding):
        yield _IN_LIBRARY
        return
    if fault.finding.cause is FindingCause.REPARAMETRIZED_WHILE_PARTITIONED:
        yield _NEW_PARAMETERS
        return
    made = []
    for fix in FIXES.get(fault.finding.kind, ()):
        try:
            edit = fix(fault)
            review(fault.context, edit)
        except Unfit as unfit:
            yield from filter(None, [str(unfit)])
            continue
        if edit.texts and edit.texts not in made:
            made.append(edit.texts)
            yield edit
