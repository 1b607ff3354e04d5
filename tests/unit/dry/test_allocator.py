"""The replay of torch's caching allocator."""

import random

import pytest

from zeroscope.simulate.dry.memory.allocator import CachingAllocator

MIB = 1 << 20


@pytest.mark.parametrize(
    ("sizes", "reserved"),
    [([1], 2), ([1] * 4097, 4), ([MIB] * 2, 2), ([MIB + 1], 20), ([9 * MIB] * 2, 20), ([10 * MIB + 1], 12)],
)
def test_a_size_is_rounded_and_gets_a_segment_of_its_class(sizes, reserved):
    allocator = CachingAllocator()
    for key, size in enumerate(sizes):
        allocator.allocate(key, size)
    assert allocator.reserved == reserved * MIB


@pytest.mark.parametrize(("stream", "reserved"), [(None, 100), ("side", 200)])
def test_a_freed_block_is_split_and_serves_only_its_own_stream(stream, reserved):
    allocator = CachingAllocator()
    allocator.allocate("whole", 100 * MIB)
    allocator.free("whole")
    for half in range(2):
        allocator.allocate(half, 50 * MIB, stream)
    assert allocator.reserved == reserved * MIB


@pytest.mark.parametrize(("expandable", "reserved"), [(False, 300), (True, 200)])
def test_only_an_expandable_segment_grows_for_a_larger_block(expandable, reserved):
    allocator = CachingAllocator(expandable)
    for size in (100, 200):
        allocator.allocate(size, size * MIB)
        allocator.free(size)
    assert allocator.reserved == reserved * MIB


@pytest.mark.parametrize(("expandable", "fits"), [(False, False), (True, True)])
def test_a_full_card_gets_back_whole_segments_or_pages(expandable, fits):
    allocator = CachingAllocator(expandable)
    allocator.allocate("whole", 200 * MIB)
    allocator.free("whole")
    allocator.allocate("early", 100 * MIB), allocator.allocate("pin", 20 * MIB), allocator.free("early")
    assert allocator.allocate("large", 180 * MIB, capacity=250 * MIB) is fits and allocator.when_full


@pytest.mark.parametrize("expandable", [False, True])
def test_all_is_given_back_once_all_is_free(expandable):
    allocator, alive, draw = CachingAllocator(expandable), {}, random.Random(0)
    for key in range(2000):
        alive[key] = int(2 ** draw.uniform(5, 28))
        allocator.allocate(key, alive[key], draw.choice("ab"), capacity=1 << 30)
        assert allocator.reserved >= sum(alive.values())
        while len(alive) > 20:
            allocator.free(gone := draw.choice(list(alive)))
            del alive[gone]
    for key in alive:
        allocator.free(key)
    allocator.empty_cache()
    assert allocator.reserved == 0
