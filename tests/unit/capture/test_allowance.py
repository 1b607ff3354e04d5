"""The rounding allowance, against sums that NumPy really rounds."""

import math

import numpy as np
import pytest

from zeroscope.simulate.twin.values.allowance import FLOAT32_ROUNDOFF, Allowance, Distance

BF16, FP16 = 2.0**-8, 2.0**-11
ROUNDOFFS = [BF16, FP16, FLOAT32_ROUNDOFF]


def rounded(values, roundoff):
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa / roundoff) * roundoff, exponent)


def summed(terms, roundoff):
    total = 0
    for term in terms:
        total = rounded(total + term, roundoff)
    return total


def gradients(roundoff, ranks, passes, count, seed, signal=0.0):
    """The same terms as ZeRO adds them, over the ranks first, and as the twin does, over the passes first."""
    random = np.random.default_rng(seed)
    terms = rounded(random.normal(size=(passes, ranks, count)) + signal * random.normal(size=count), roundoff)
    sharded = summed([summed(ranks_terms, roundoff) for ranks_terms in terms], roundoff)
    return sharded, summed([summed(terms[:, rank], roundoff) for rank in range(ranks)], roundoff)


def differs(sharded, twin, roundoff, ranks, passes):
    allowance = Allowance(ranks)
    allowance.computes_with(roundoff)
    size = np.linalg.norm(twin)
    distance = Distance(np.linalg.norm(sharded - twin), size, sharded @ twin / size**2, size**4 / np.sum(twin**4))
    allowed = allowance.gradient_error(size, len(twin), math.sqrt(ranks * passes), passes)
    return distance.error > allowed or allowance.is_common_factor(distance, allowed, FLOAT32_ROUNDOFF, passes)


@pytest.mark.parametrize("roundoff", ROUNDOFFS)
@pytest.mark.parametrize(("ranks", "passes"), [(2, 2), (3, 8), (8, 32), (2, 256)])
@pytest.mark.parametrize("count", [1, 5, 2000])
@pytest.mark.parametrize("signal", [0, 10])
def test_another_order_of_sums_is_rounding(roundoff, ranks, passes, count, signal):
    pairs = (gradients(roundoff, ranks, passes, count, seed, signal) for seed in range(5))
    assert not any(differs(*pair, roundoff, ranks, passes) for pair in pairs if pair[1].any())


@pytest.mark.parametrize(
    ("roundoff", "factor"), [(BF16, 1.06), (BF16, 1.015), (BF16, 0.985), (FP16, 1.002), (FLOAT32_ROUNDOFF, 1.00001)]
)
def test_a_common_factor_is_not(roundoff, factor):
    sharded, twin = gradients(roundoff, 2, 8, 2000, 0)
    assert differs(sharded * factor, twin, roundoff, 2, 8)


def test_noise_of_the_same_size_as_such_a_factor_is():
    sharded, twin = gradients(BF16, 2, 8, 2000, 0)
    noise = np.random.default_rng(1).choice([-1, 1], len(twin))
    assert not differs(sharded * (1 + 0.03 * noise), twin, BF16, 2, 8)
    assert differs(sharded * (1 + 0.1 * noise), twin, BF16, 2, 8)


def test_a_scalar_that_was_rounded_once_is():
    _, twin = gradients(BF16, 2, 1, 2000, 0)
    assert not differs(twin * (1 + BF16), twin, BF16, 2, 1)


def test_a_gradient_whose_terms_cancel_goes_by_the_others():
    allowance = Allowance(2)
    allowance.computes_with(BF16)
    assert allowance.gradient_error(0, 16, typical=1, passes=1) == pytest.approx(allowance.relative(2))
    assert allowance.gradient_error(0, 16, typical=0, passes=1) == 0


def test_the_coarsest_dtype_and_the_longest_sum_count():
    allowance = Allowance(2)
    allowance.computes_with(FLOAT32_ROUNDOFF, 10_000)
    assert allowance.relative() == pytest.approx(4 * 101 * FLOAT32_ROUNDOFF)
    allowance.computes_with(BF16)
    allowance.computes_with(FLOAT32_ROUNDOFF, 4)
    assert allowance.relative() == pytest.approx(4 * (BF16 + 100 * FLOAT32_ROUNDOFF))


def test_an_error_of_the_outputs_widens_it_for_that_step_alone():
    allowance = Allowance(2)
    allowance.computes_with(BF16)
    before, scaled = allowance.relative(), Distance(error=0.03, size=1, factor=1.03, effective_count=1000)
    allowance.saw_output_error(0.005)
    assert allowance.relative() == pytest.approx(before + 0.04)
    assert not allowance.is_common_factor(scaled, 0.06, FLOAT32_ROUNDOFF, 1)
    allowance.end_step()
    assert allowance.relative() == before and allowance.is_common_factor(scaled, 0.06, FLOAT32_ROUNDOFF, 1)
