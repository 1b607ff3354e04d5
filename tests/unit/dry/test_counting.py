"""How a dry run counts memory: the ledger, the storages that feed it, and the account that is written from it."""

from types import SimpleNamespace

import pytest
import torch

from zeroscope.patching.patches import Patches
from zeroscope.simulate.dry.memory.account import Account
from zeroscope.simulate.dry.memory.card import Card
from zeroscope.simulate.dry.memory.ledger import Block, Ledger
from zeroscope.simulate.dry.memory.statistics import CountedMemory
from zeroscope.simulate.dry.shapes import infer
from zeroscope.simulate.dry.storages import Content, Storages, untouched
from zeroscope.trace.events import Footprint, LargeTensors, Peak, Phase
from zeroscope.trace.memory import Dry, Part, Parts
from zeroscope.trace.run import About

aten = torch.ops.aten


class Rank:
    """A ledger and its account, with a list in place of the rank's stream."""

    def __init__(self, gpu_memory=0):
        self.facts = []
        recorder = SimpleNamespace(fact=lambda detail, stack: self.facts.append(detail), catalog=None)
        self.context = SimpleNamespace(phase=Phase.FORWARD, recorder=recorder)
        self.ledger = Ledger(self.context, Card(Dry(gpu_memory)))
        about = About("job", 2, dry=Dry(gpu_memory))
        self.account = Account(self.context, about, self.ledger, SimpleNamespace(take_stock=lambda: None))
        self.storages = Storages(self.ledger, lambda nbytes, on_host, _: Block(nbytes, on_host, Part.ACTIVATIONS))

    def allocate(self, nbytes, part=Part.ACTIVATIONS, on_host=False):
        self.ledger.allocate(block := Block(nbytes, on_host, part))
        return block

    def write(self, step, kind):
        self.facts.clear()
        self.account.write(step)
        return [fact for fact in self.facts if isinstance(fact, kind)]


def test_the_peak_is_one_moment_and_not_the_sum_of_each_parts_highest():
    rank = Rank()
    rank.allocate(100, Part.PARAMETERS)
    rank.ledger.release(rank.allocate(500))
    rank.context.phase = Phase.BACKWARD
    rank.allocate(300, Part.GRADIENTS)
    rank.ledger.release(rank.allocate(250, Part.GATHERED))
    (peak,) = rank.write(0, Peak)
    assert peak.sample.device == Parts(parameters=100, gradients=300, gathered=250)
    assert (peak.request, peak.sample.phase, rank.account.held) == (250, Phase.BACKWARD, 400)


def test_the_hosts_memory_is_counted_apart():
    rank = Rank(gpu_memory=200)
    rank.allocate(1000, Part.OPTIMIZER, on_host=True)
    rank.allocate(100, Part.PARAMETERS)
    (peak,) = rank.write(0, Peak)
    assert (peak.sample.device, peak.sample.host, peak.fails) == (Parts(parameters=100), Parts(optimizer=1000), False)


def test_a_later_label_counts_from_the_blocks_allocation():
    rank = Rank()
    block = rank.allocate(100)
    rank.ledger.release(rank.allocate(10))
    block.part = Part.OPTIMIZER
    assert rank.write(0, Peak)[0].sample.device == Parts(optimizer=100, activations=10)


def test_a_step_starts_from_what_is_alive_and_has_a_peak_only_if_it_is_higher():
    rank = Rank()
    rank.allocate(100, Part.PARAMETERS)
    peaks = []
    for step, activations in enumerate((50, 50, 60)):
        rank.ledger.release(rank.allocate(activations))
        peaks += rank.write(step, Peak)
    assert [(peak.step, peak.sample.device.total) for peak in peaks] == [(0, 150), (2, 160)]


@pytest.mark.parametrize(("gpu_memory", "failing"), [(99, [100]), (100, [20]), (120, [3]), (123, [])])
def test_the_first_allocation_that_does_not_fit_fails(gpu_memory, failing):
    rank = Rank(gpu_memory)
    for nbytes in (100, 20, 3):
        rank.allocate(nbytes)
    assert [peak.request for peak in rank.write(0, Peak) if peak.fails] == failing


def test_sampling_a_long_step_keeps_its_highest_and_its_last_moment():
    rank = Rank()
    for index in range(5000):
        rank.ledger.release(rank.allocate(999 if index == 1234 else 10))
    (footprint,) = rank.write(0, Footprint)
    totals = [sample.device.total for sample in footprint.samples]
    assert (max(totals), totals[-1]) == (999, 0) and len(totals) < 300


def test_like_tensors_at_the_peak_are_one_entry():
    rank = Rank()
    rank.ledger.release(rank.allocate(70))
    for nbytes in (50, 30, 30, 30):
        rank.allocate(nbytes)
    assert [(found.count, found.nbytes) for found in rank.write(0, LargeTensors)] == [(3, 30), (1, 50)]


def test_the_program_reads_the_same_count_across_steps():
    rank = Rank(1000)
    memory = CountedMemory(rank.ledger)
    rank.allocate(100)
    rank.ledger.release(rank.allocate(50))
    rank.account.write(0)
    rank.allocate(7, on_host=True)
    assert (memory.now(), memory.peak(), memory.free_and_total()) == (100, 150, (900, 1000))
    memory.reset()
    assert memory.peak() == 100


def test_a_storage_counts_once_until_its_last_view_is_gone():
    rank = Rank()
    rank.storages.add(tensor := torch.empty(8, 4), Content.NONE, on_host=False)
    row = tensor[0]
    assert rank.storages.of(row) is rank.storages.of(tensor)
    del tensor
    assert rank.ledger.on_device() == (128, 128)
    del row
    assert rank.ledger.on_device() == (0, 128)


def test_a_storage_that_fsdp_shrinks_is_released_and_counts_again_when_it_grows():
    rank, nbytes = Rank(), 1 << 20
    tensor = untouched((nbytes // 4,), (1,), torch.float32, nbytes)
    rank.storages.add(tensor, Content.NONE, on_host=False, is_mapped=True)
    rank.storages.follow_resizes(patches := Patches())
    try:
        for size in (0, nbytes):
            tensor.untyped_storage().resize_(size)
            assert rank.ledger.on_device()[0] == tensor.untyped_storage().size() == size
    finally:
        patches.undo()


def test_only_a_result_with_memory_of_its_own_is_new():
    left, right = torch.empty(8, 4, dtype=torch.bfloat16), torch.empty(4, 16, dtype=torch.bfloat16)
    product = infer(aten.mm.default, (left, right), {}).result
    assert (product.shape, product.nbytes, product.operand) == ((8, 16), 8 * 16 * 2, -1)
    assert infer(aten.add_.Tensor, (left, left), {}).result.operand >= 0
    row = infer(aten.select.int, (left, 0, 2), {}).result
    assert (row.operand, row.offset) == (0, 8)


def test_a_card_runs_out_where_its_free_memory_is_in_pieces():
    rank, gib = Rank(gpu_memory=5 << 30), 1 << 30
    rank.ledger.release(rank.allocate(4 * gib))
    first, _, last = rank.allocate(gib), rank.allocate(2 * gib), rank.allocate(gib)
    rank.ledger.release(first), rank.ledger.release(last)
    rank.allocate(2 * gib - 1)
    assert [(peak.request, peak.sample.device.total) for peak in rank.write(0, Peak) if peak.fails] == [
        (2 * gib - 1, 4 * gib - 1)
    ]
