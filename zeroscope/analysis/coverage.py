"""Says what was watched and what was not, so that an unchecked part is never taken for a clean one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.analysis.data import coverage as data
from zeroscope.analysis.explain import divergence
from zeroscope.analysis.gaps import first_gaps
from zeroscope.analysis.memory import unseen as dry
from zeroscope.analysis.outside import coverage as outside
from zeroscope.analysis.ranks import light
from zeroscope.analysis.rehearsal.stages import halt_sentences
from zeroscope.analysis.systems.registry import PROVIDERS
from zeroscope.formatting import bytes_text, counted, ranks_text
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Blind, Collective, Engine, EngineName, Gap, Kind, Movement, Replica, Skipped, Update
from zeroscope.trace.run import Ending, Rank, Run

_INSTEAD = {
    "quantised": "load the model and the optimizer unquantised",
    "a custom kernel": "switch to its plain PyTorch version",
    "an inference engine": "generate with the model itself, as with `use_vllm=False`",
    "a part of CUDA": "try `--emulate-cuda`, or leave that call out",
}


def steps_of(rank: Rank) -> int:
    return int(rank.rows["subject"][rank.positions(Kind.PHASE)].max(initial=0))


def _is_sharded(run: Run) -> bool:
    return any(weight.capabilities.shards for weight in run.catalog.parameters)


def checked(run: Run) -> bool:
    """Whether anything happened that a clean report would vouch for."""
    if run.about.outside:
        return bool(run.ranks)
    was_cut_short = run.about.ending in (Ending.INTERRUPTED, Ending.TIMEOUT)
    return any(map(steps_of, run.ranks)) or (_is_sharded(run) and not was_cut_short)


def _engine_text(engine: Engine) -> str:
    return f"ZeRO stage {engine.stage}" if engine.stage >= 0 else engine.name


def watched(context: Context, run: Run) -> Iterator[str]:
    if run.about.outside:
        yield outside.watched(run)
        return
    weights = [weight for weight in run.catalog.parameters if not weight.replaced]
    counts = Counter((weight.model, weight.system) for weight in weights)
    sizes: Counter[tuple[int, System]] = Counter()
    for weight in weights:
        sizes[weight.model, weight.system] += weight.nbytes
    for model in list(dict.fromkeys(model for model, _ in counts))[:8]:
        parts = [
            f"{counted(count, 'weight')} ({bytes_text(sizes[owner, system])}) {PROVIDERS[system].described}"
            for (owner, system), count in counts.items()
            if owner == model
        ]
        found = context.engine_of(model)
        under = ""
        systems = [system.capabilities for owner, system in counts if owner == model]
        if found and any(system.manages and not system.shards for system in systems):
            under = f" under {_engine_text(found[1])}"
        yield f"{run.catalog.models[model].label}: {', '.join(parts)}{under}."
    if run.ranks:
        rank = run.ranks[0]
        steps, collectives = steps_of(rank), len(rank.positions(Kind.COLLECTIVE))
        compared = f"{counted(collectives, 'collective')} compared across {counted(len(run.ranks), 'rank')}"
        compared = compared if len(run.ranks) > 1 else "one rank, so none to compare with"
        yield f"{counted(steps, 'optimizer step')} checked; {compared}."
        if steps:
            yield _training(run)
            yield from data.watched(context)


def watched_in_brief(run: Run) -> str:
    """One sentence for the end of a clean report. Of `watched` it keeps each part that limits the verdict."""
    counts = Counter(weight.system for weight in run.catalog.parameters if not weight.replaced)
    weights = [
        f"{counted(count, 'other weight' if index else 'weight')} {PROVIDERS[system].described}"
        for index, (system, count) in enumerate(counts.items())
    ]
    if not run.ranks or not weights:
        return ""
    steps = steps_of(run.ranks[0])
    parts = [", ".join([*weights, counted(steps, "step")])]
    if any(isinstance(detail, Engine) and detail.name is EngineName.TENSOR_PARALLEL for detail in run.catalog.details):
        parts.append("with tensor parallelism")
    if run.about.world_size == 1:
        parts.append("with one rank, faults between ranks cannot show")
    if steps and not _updates(run):
        parts.append("gradients and updates were not recorded")
    elif steps:
        sentence, all_updated = _updated_weights(run)
        if not all_updated:
            parts.append(f"only {sentence}")
        if run.about.verification is None and run.about.dry is None:
            parts.append("`--verify` checks the values too")
    return "; ".join(parts)


def _updates(run: Run) -> list[Update]:
    return [detail for detail in run.catalog.details if isinstance(detail, Update)]


def _updated_weights(run: Run) -> tuple[str, bool]:
    """`4 of 6 trainable weights got an update`, and whether all did."""
    updates, weights = _updates(run), run.catalog.parameters
    updated = {number for update in updates if not update.skipped for number in update.parameters}
    models = {weights[number].model for update in updates for number in update.parameters}
    trainable = {
        number
        for number, weight in enumerate(weights)
        if weight.trainable and not weight.replaced and weight.model in models
    }
    movements = [detail for detail in run.catalog.details if isinstance(detail, Movement)]
    unmoved = updated & {number for movement in movements for number in (*movement.idle, *movement.stuck)}
    unmoved -= {number for movement in movements for number in movement.moved}
    sentence = f"{len(updated - unmoved):,} of {counted(len(trainable | updated), 'trainable weight')} got an update"
    if unmoved:
        sentence += f" ({len(unmoved):,} did not move in any step that was measured)"
    if all(update.skipped for update in updates):
        sentence += ", as every step overflowed and was skipped"
    return sentence, trainable <= updated and not unmoved


def _training(run: Run) -> str:
    if not _updates(run):
        return "Gradients and updates were not recorded."
    compared = {detail.step for detail in run.catalog.details if isinstance(detail, Replica) and detail.digest}
    parts = [_updated_weights(run)[0]]
    has_values = run.about.verification is not None and run.about.verification.outcome != "inconclusive"
    parts.append(f"what the program does with gradients was checked{'' if has_values else ', but not their values'}")
    parts += [f"replicas were compared {counted(len(compared), 'time')}"] if compared else []
    return f"{'; '.join(parts)}."


def unseen(context: Context, run: Run) -> Iterator[str]:
    if run.about.outside:
        yield from outside.unseen(run)
        return
    about, details = run.about, run.catalog.details
    present = {rank.rank for rank in run.ranks}
    yield from _gaps(context, run)
    yield from light.unseen(run)
    yield from _limits(context)
    yield from halt_sentences(context, run)
    for site in about.rehearsal.passed_over if about.rehearsal else ():
        yield f"The assertion at {site.place}. It failed on the shortened data, and the rehearsal went on."
    if about.dry:
        yield from dry.sentences(context)
    yield from data.unseen(context)
    yield from _children(run)
    if missing := [rank for rank in range(about.processes) if rank not in present]:
        yield f"There is no record of {ranks_text(missing)}."
    if about.ending is Ending.INTERRUPTED:
        when = "" if checked(run) else " before its first optimizer step"
        yield f"The run was interrupted{when}; this is the report so far."
    elif about.ending is Ending.TIMEOUT:
        places = "".join(f" {text[0].upper()}{text[1:]}." for text in _last_places(context, "stood"))
        yield f"The rest of the program: `--timeout` ended the run before it had finished.{places}"
    elif about.ending is Ending.UNKNOWN:
        yield from (f"The record of {text}: still running, or killed." for text in _last_places(context, "ends"))
    if not _is_sharded(run):
        engines = dict.fromkeys(_engine_text(engine) for _, engine in context.engines)
        uses = f" (this program uses {' and '.join(engines)})" if engines else ""
        when = " before the program failed" if about.ending is Ending.FAILED and not engines else ""
        yield f"No weight was partitioned{when}{uses}, so the checks on sharded weights did not apply."
    blind = [detail for detail in details if isinstance(detail, Blind) and not detail.child and not detail.gap]
    for what in dict.fromkeys(detail.what for detail in blind):
        yield f"Not seen: {what}."
    if about.keep_going and any(map(context.was_repaired, details)):
        yield "This run was repaired: `--keep-going` gathered weights that the program did not, so its results differ."
    skipped = {code: detail for code, detail in enumerate(details) if isinstance(detail, Skipped)}
    if gaps := {(gap.first_step, gap.last_step) for gap in skipped.values() if not gap.iterations}:
        steps = np.concatenate([np.arange(first, last + 1, dtype=np.int32) for first, last in gaps])
        if whole := int(np.count_nonzero(~light.is_incomplete(run, steps))):
            yield _left_out(whole, "steady step")
    if loops := {code: gap.iterations for code, gap in skipped.items() if gap.iterations}:
        facts = (rank.rows["detail"][rank.positions(Kind.FACT)].tolist() for rank in run.ranks)
        yield _left_out(max((sum(loops.get(code, 0) for code in own) for own in facts), default=0), "steady iteration")


def _left_out(count: int, noun: str) -> str:
    return f"{counted(count, noun)} {'was' if count == 1 else 'were'} checked and then left out of this trace."


def _gaps(context: Context, run: Run) -> Iterator[str]:
    if stops := first_gaps(run, Gap.FULL):
        first = min(stops.values(), key=lambda event: event.time)
        yield (
            f"Recording stopped on {ranks_text(stops)} in step {first.step:,}: {getattr(first.detail, 'what', '')}. "
            "After that, ranks were not compared, and uses of weights were checked only while a small reserve lasted. "
            "Give it more room: `zeroscope run` writes under `TMPDIR`, and `zeroscope record` under `-o`."
        )
    if faults := first_gaps(run, Gap.FAULT):
        first = min(faults.values(), key=lambda event: event.time)
        site, what = context.site(first.stack), getattr(first.detail, "what", "")
        place = f" at {site.place}" if site else ""
        yield (
            f"On {ranks_text(faults)}, from step {first.step:,} on, only uses of empty weights were checked. "
            f"zeroscope itself failed{place} ({what}), and the program went on unharmed. Please report this, with the "
            "trace."
        )


def _limits(context: Context) -> Iterator[str]:
    stops = [(raised, context.site(event.stack)) for event, raised in context.at_limit.values()]
    for raised, site in stops[:1]:
        place = f" at {site.place}," if site else ""
        if (rehearsal := context.about.rehearsal) is not None and rehearsal.limit:
            how = "stopped" if rehearsal.limit == raised.message else f"raised {raised.type_name}"
            yield f"The rest of the program. It {how}{place.removesuffix(',')}. {rehearsal.limit}"
        elif raised.stopped_by_trial:
            yield (
                f"The rest of the program. It raised {raised.type_name}{place} after this trial had held back "
                f"{raised.stopped_by_trial}. A trial (a run for `--rehearse`, `--dry`, `--verify` or `fix`) changes "
                "nothing outside itself, so that is no sign of a fault. For this check, leave that step out."
            )
    places = {(raised.needs_gpu, site) for raised, site in stops if raised.needs_gpu}
    for what, site in sorted(places, key=str)[:4]:
        instead = next((text for kind, text in _INSTEAD.items() if what.startswith(kind)), "leave it out")
        if context.about.dry:
            yield (
                f"The rest of the program. It stopped{f' at {site.place},' if site else ''} at a limit of the dry run, "
                f"which does not have {what}. That is no sign of a fault. For this check, {instead}."
            )
            continue
        yield (
            f"The rest of the program. It stopped{f' at {site.place},' if site else ''} at a limit of this machine "
            f"and not at a fault: the CPU cannot stand in for {what}. For this check, {instead}. "
            "Or run it on GPUs, with `zeroscope run` or `zeroscope record`."
        )


def _children(run: Run) -> Iterator[str]:
    """If the ranks trained too, a child process is taken for a helper, and is not mentioned."""
    if checked(run):
        return
    children = [detail for detail in run.catalog.details if isinstance(detail, Blind) and detail.child]
    for command in list(dict.fromkeys(child.command for child in children))[:4]:
        cure = f"run `zeroscope run -n {max(run.about.world_size, 2)} {command}`"
        cure = cure if command else "give `-n` the number of workers, or wrap each in `with zeroscope.record(DIR):`"
        yield f"The program started a child process, and any training in it ran unwatched. To watch it, {cure}."


def _last_places(context: Context, verb: str) -> Iterator[str]:
    """`ranks 0-1 VERB at train.py, line 9`, for the ranks that had not ended by themselves."""
    alike: dict[str, list[int]] = {}
    for rank, final_state in context.final_states.items():
        if not final_state.gone:
            event = final_state.stall or final_state.last
            site = context.site(event.stack) if event else None
            waiting = final_state.wait is not None and isinstance(final_state.wait.detail, Collective)
            action = (
                f", waiting in the {divergence.describe(context, final_state.wait)}"
                if waiting and final_state.wait
                else ""
            )
            alike.setdefault(f"{f' at {site.place}' if site else ''}{action}", []).append(rank)
    for text, ranks in list(alike.items())[:4]:
        yield f"{ranks_text(ranks)} {verb}{text or ' early on'}"
