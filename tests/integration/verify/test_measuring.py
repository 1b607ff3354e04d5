"""The twin's measurements and its broadcast. They need torch, and no ranks."""

import math
from types import SimpleNamespace

import pytest
import torch

from zeroscope.simulate.twin.unsharded import broadcasting
from zeroscope.simulate.twin.values import measuring
from zeroscope.simulate.twin.values.saving import float_tensors


def normal(seed, count=200_000):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def test_a_distance_separates_the_factor_from_the_noise():
    twin = normal(0)
    distance = measuring.distance(1.05 * twin + 0.01 * normal(1), twin)
    assert distance.factor == pytest.approx(1.05, abs=1e-3)
    assert distance.residual / distance.size == pytest.approx(0.01, rel=0.02)
    assert distance.effective_count == pytest.approx(len(twin) / 3, rel=0.05)


def test_only_the_same_nan_or_infinity_is_equal():
    values = torch.tensor([math.nan, math.inf, -math.inf, 1])
    assert measuring.errors(values, values).tolist() == [0] * 4
    assert measuring.errors(values, values.roll(1)).tolist() == [math.inf] * 4


def test_one_element_in_the_last_chunk_is_found():
    sharded = normal(0)
    sharded[-1] += 1
    assert measuring.beyond(sharded, normal(0), lambda chunk: 0.5).nonzero().tolist() == [[len(sharded) - 1]]


def test_a_larger_rate_shows_in_bf16_and_stochastic_rounding_does_not():
    before, direction = (normal(0) / 20).bfloat16(), normal(1).sign()
    after = [(before + 2e-4 * rate * direction).bfloat16() for rate in (1, 1.25)]
    assert measuring.update_factor(after[1], after[0], before) > 1.1
    jittered = [(before + 2e-4 * (direction + normal(seed))).bfloat16() for seed in (2, 3)]
    assert measuring.update_factor(*jittered, before) == 1


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (normal(1), True),
        (2 * normal(1), False),
        (normal(1) + 0.2, False),
        (1.01 * normal(0), False),
        (0 * normal(1), False),
    ],
)
def test_independent_draws_of_one_distribution(other, expected):
    assert measuring.are_independent_draws(normal(0), other) is expected


def test_saved_tensors_are_found_in_any_container():
    class Settings(dict):
        pass

    one = torch.ones(1)
    value = {"a": [one, (one.numpy(), "text")], "b": Settings(c=one, count=one.long()), "m": torch.nn.Linear(1, 1)}
    assert list(float_tensors(value)) == ["a.0", "a.1.0", "b.c", "m.weight", "m.bias"]


def test_a_weight_on_the_host_is_broadcast_from_a_device_that_the_backend_has(monkeypatch):
    """The meta device plays the GPU of a group that has NCCL alone."""

    class Sent(Exception):
        pass

    def send(values, *_):
        raise Sent(values.device.type)

    monkeypatch.setattr(broadcasting.dist, "broadcast", send)
    monkeypatch.setattr(broadcasting.dist, "get_global_rank", lambda group, rank: rank)
    for devices, expected in ((["meta"], "meta"), (["meta", "cpu"], "cpu")):
        with pytest.raises(Sent, match=expected):
            broadcasting.broadcast(torch.ones(2), SimpleNamespace(_device_types=list(map(torch.device, devices))))
