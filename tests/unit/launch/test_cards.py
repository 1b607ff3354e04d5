"""`--gpu-memory` as a card."""

import pytest

from zeroscope.errors import LaunchError
from zeroscope.launch.cards import card_for
from zeroscope.launch.options import Options


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        ("80GB", 79.1),
        ("h100", 79.1),
        ("NVIDIA A100-SXM4-40GB", 39.39),
        ("4090", 23.64),
        ("20 gb", 19.7),
        ("L40S", 44.4),
    ],
)
def test_a_card_has_what_torch_sees_on_it(text, gib):
    assert card_for(text).nbytes / 2**30 == pytest.approx(gib)


@pytest.mark.parametrize("size", ["80GiB", "79.5GB", "1GB", 4090])
def test_any_other_size_is_taken_as_given(size):
    assert card_for(size) is None


def test_an_unknown_card_is_refused_with_the_known_ones():
    with pytest.raises(LaunchError, match=r"'H900'.*H200"):
        Options(dry=True, gpu_memory="H900")
