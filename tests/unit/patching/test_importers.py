import sys
from types import ModuleType

import pytest

from zeroscope.patching.importers import Importers


@pytest.mark.parametrize("name", ["safe_get_full_grad", "not_in_the_index"])
def test_importers_are_found_before_and_after_the_index_and_in_a_new_main(monkeypatch, name):
    function, importers = object(), Importers()

    def add(module_name, value):
        monkeypatch.setitem(sys.modules, module_name, module := ModuleType(module_name))
        setattr(module, name, value)

    add("early", function)
    add("namesake", object())
    importers.index()
    add("late", function)
    add("__main__", function)
    assert sorted(module.__name__ for module in importers.of(name, function)) == ["__main__", "early", "late"]
