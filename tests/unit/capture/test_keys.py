"""Which unused keys of a load were meant for the weights that it missed."""

import pytest

from zeroscope.capture.unwritten.keys import renaming


@pytest.mark.parametrize(
    ("key", "name", "by_wrappers"),
    [
        ("module._orig_mod.fc.weight", "fc.weight", True),
        ("blocks.0._orig_mod.fc.weight", "blocks.0.fc.weight", True),
        ("fc.weight", "base_model.model.fc.base_layer.weight", True),
        ("fc.lora_A.weight", "fc.lora_A.default.weight", True),
        ("student.net.fc.weight", "fc.weight", False),
        ("submodule.fc.weight", "fc.weight", False),
        ("model.fc.weight", "net.fc.weight", False),
    ],
)
def test_a_key_is_paired_with_its_weight(key, name, by_wrappers):
    assert renaming({key: (2, 3)}, {name: (2, 3), "other.bias": (2,)}) == ({key: name}, by_wrappers)


def test_another_shape_or_another_attribute_is_no_pair():
    assert not renaming({"module.fc.weight": (2, 3), "fc.scale": (4, 3)}, {"fc.weight": (4, 3)}).pairs
