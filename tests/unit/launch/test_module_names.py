"""The launcher holds some module names as text, where a stale one would fail in silence or only inside a child."""

import re
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from zeroscope import launch
from zeroscope.launch import preload


def exists(name):
    """Unlike `importlib.util.find_spec`, this imports no parent package."""
    folders = None if not name.startswith("zeroscope") else [str(Path(launch.__file__).parents[2])]
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return True


def test_a_stale_name_is_noticed():
    assert not exists("zeroscope.launch.emulation") and not exists("zeroscope.launch.preload.main")


@pytest.mark.parametrize("name", preload._ALWAYS)
def test_a_preloaded_module_exists(name):
    assert exists(name)


def test_the_modules_that_new_interpreters_start_with_exist():
    source = "".join(path.read_text() for path in Path(launch.__file__).parent.rglob("*.py"))
    roles = re.findall(r'spawn\(\s*"([\w.]+)"(?: if \w+ else "([\w.]+)")?', source)
    names = {name for pair in roles for name in pair if name}
    assert len(names) == 4 and [name for name in names if not exists(f"zeroscope.launch.{name}")] == []
