"""Joins the parts of a dry run to a rank, once the program has imported torch."""

from __future__ import annotations

import os
from collections.abc import Collection
from types import CodeType, ModuleType

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda.install import Installer
from zeroscope.simulate.dry import limits
from zeroscope.trace.run import About


class DryRun:
    def __init__(self, patches: Patches, context: Context, about: About, scratch: str, emulation: Installer) -> None:
        """`scratch` is the folder that takes the trial's writes."""
        self._patches, self._context, self._emulation = patches, context, emulation
        self._about, self._scratch = about, scratch
        self._given_invented_values: Collection[CodeType] = ()
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        patches.when_imported("torch", self._start)

    def _start(self, _: ModuleType) -> None:
        from zeroscope.simulate.dry import collectives, files, kernels
        from zeroscope.simulate.dry.libraries import deepspeed, torch_distributed, transformers
        from zeroscope.simulate.dry.longest_rows import LongestRows
        from zeroscope.simulate.dry.memory.account import Account
        from zeroscope.simulate.dry.memory.card import Card
        from zeroscope.simulate.dry.memory.ledger import Ledger
        from zeroscope.simulate.dry.memory.parts import BlockLabeller
        from zeroscope.simulate.dry.memory.statistics import CountedMemory
        from zeroscope.simulate.dry.mode import DryMode
        from zeroscope.simulate.dry.places import PlaceCounter
        from zeroscope.simulate.dry.questions import Questions
        from zeroscope.simulate.dry.stopping import Stopping
        from zeroscope.simulate.dry.storages import Storages

        context, patches, about = self._context, self._patches, self._about
        dry = about.dry
        assert dry is not None
        ledger, parts = Ledger(context, Card(dry)), BlockLabeller(context)
        storages = Storages(ledger, parts.new_block)
        questions, account = Questions(context, storages), Account(context, about, ledger, parts)
        places = self._emulation.tensors.places
        mode = DryMode(context, storages, parts, questions, places, self._emulation.kernels, dry.cpu_kernels)
        self._given_invented_values = questions.given_invented_values
        collectives.simulate_groups(patches)
        storages.follow_resizes(patches)
        parts.watch(storages, patches)
        questions.watch_direct_reads(patches)
        files.leave_holes(storages, patches)
        places.count_with(PlaceCounter(storages, patches))
        self._emulation.cuda.stand_in_for_memory(CountedMemory(ledger))
        self._emulation.show_card(dry.card, dry.capability)
        LongestRows(context, patches)
        Stopping(context, account, patches, lambda: mode.calls, None if about.rehearsal else dry.steps)
        if dry.cpu_kernels:
            self._emulation.kernels.keep_the_cpus()
        else:
            kernels.choose_as_on_gpus(patches, self._emulation.kernels)
        kernels.fuse_flex_attention(patches)
        others = files.OtherRanksFiles(patches, self._scratch, about.world_size, context.recorder.remark)
        deepspeed.install(patches, storages, parts, others.stand_in)
        transformers.install(patches, context.recorder, parts)
        torch_distributed.install(patches)
        context.at_any_end.append(lambda: account.write(context.recorder.step))
        context.patches.later(parts.stop)
        os.register_at_fork(after_in_child=lambda: setattr(mode, "is_on", False))  # a data loader's worker
        mode.__enter__()

    def missing_for(self, error: BaseException) -> str:
        return limits.missing_for(error, self._given_invented_values)
