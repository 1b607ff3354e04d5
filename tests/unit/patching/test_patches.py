"""Patches stack in the declared order, and none is skipped in silence."""

import importlib
import sys
from types import ModuleType

import pytest

from zeroscope.patching import patches as patches_module
from zeroscope.patching import releases
from zeroscope.patching.imports import IMPORT_HOOK
from zeroscope.patching.layers import Layer
from zeroscope.patching.misses import Misses
from zeroscope.patching.patches import Patches


@pytest.fixture
def misses(monkeypatch):
    monkeypatch.setattr(patches_module, "MISSES", misses := Misses())
    return misses


@pytest.fixture
def kit(monkeypatch):
    monkeypatch.setitem(sys.modules, "kit", kit := ModuleType("kit"))
    kit.__version__, kit.present = "2.1.0+cpu", lambda: "original"
    return kit


@pytest.fixture
def importable(tmp_path, monkeypatch):
    (tmp_path / "late_kit.py").write_text("def calls():\n    return []\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "late_kit"
    sys.modules.pop("late_kit", None)


def patched(_):
    return lambda: "patched"


def test_layers_stack_in_their_order_whichever_asks_first(importable):
    all_patches = [Patches(layer) for layer in (Layer.TWIN, Layer.STAND_IN, Layer.CAPTURE)]
    for patches in all_patches:

        def patch(module, patches=patches):
            patches.wrap(module, "calls", lambda original: lambda: [patches.layer, *original()])

        patches.when_imported(importable, patch)
    assert sys.meta_path.count(IMPORT_HOOK) == 1
    assert importlib.import_module(importable).calls() == [Layer.TWIN, Layer.CAPTURE, Layer.STAND_IN]
    assert importable not in IMPORT_HOOK.awaited()
    for patches in all_patches:
        patches.undo()


def test_undoing_one_set_of_patches_leaves_the_others_waiting(importable):
    undone, kept, called = Patches(), Patches(), []
    undone.when_imported(importable, lambda _: called.append("undone"))
    kept.when_imported(importable, lambda _: called.append("kept"))
    undone.undo()
    importlib.import_module(importable)
    kept.undo()
    assert called == ["kept"]


def test_a_miss_is_recorded_and_told_to_a_later_listener(kit, misses):
    assert not Patches(Layer.TWIN).wrap(kit, "gone", patched, optional=True)
    Patches().replace(kit, "renamed", 1)
    told = []
    misses.listen(told.append)
    assert [(miss.layer, miss.reason) for miss in told] == [
        (Layer.TWIN, "kit 2.1.0+cpu has no `kit.gone`"),
        (Layer.STAND_IN, "kit 2.1.0+cpu has no `kit.renamed`"),
    ]
    assert not hasattr(kit, "renamed")


def test_one_of_several_owners_and_names_is_enough(kit, misses):
    Patches().wrap_found([ModuleType("kit.other"), kit], ["old_name", "present"], patched)
    assert kit.present() == "patched" and misses.recorded == []
    Patches().wrap_found([kit, ModuleType("kit.other")], ["old_name", "new_name"], patched)
    assert [miss.name for miss in misses.recorded] == ["kit.old_name"]


@pytest.mark.parametrize(
    ("version", "missed"), [("1.9", False), ("2.0.0", True), ("2.5.1", True), ("3.0", False), ("unknown", True)]
)
def test_a_name_is_missed_only_in_the_releases_that_had_it(kit, misses, monkeypatch, version, missed):
    monkeypatch.setitem(releases._ADDED_IN, "kit", {"kit.gone": (2,)})
    monkeypatch.setitem(releases._LAST_SEEN_IN, "kit", {"kit.gone": (2, 5, 1)})
    kit.__version__ = version
    Patches().wrap(kit, "gone", patched, optional=True)
    assert bool(misses.recorded) == missed


def test_a_wrapped_classmethod_still_gets_the_subclass():
    class Base:
        @classmethod
        def load(cls):
            return cls.__name__

    class Derived(Base):
        pass

    (patches := Patches()).wrap(Base, "load", lambda original: lambda cls: f"patched {original(cls)}")
    assert Derived.load() == "patched Derived"
    patches.undo()
    assert Derived.load() == "Derived"


def test_a_module_that_its_package_lacks_is_a_miss(misses, kit, tmp_path):
    (tmp_path / "present.py").touch()
    kit.__path__, patches = [str(tmp_path)], Patches(Layer.CAPTURE)
    for name in ("kit.present", "kit.renamed.inner"):
        patches.when_imported(name, print)
    patches.undo()
    assert [miss.reason for miss in misses.recorded] == ["kit 2.1.0+cpu has no `kit.renamed.inner`"]
