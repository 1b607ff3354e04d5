from types import SimpleNamespace

import pytest

from zeroscope.launch.supervisor.progress import Progress, status
from zeroscope.trace.catalog import Frame

SCRIPT = Frame("train.py", 1, "<module>", True)
IMPORT = Frame("<frozen importlib._bootstrap>", 1176, "_find_and_load", False)
LIBRARY = Frame("site-packages/torch/__init__.py", 9, "<module>", False)
HELPER = Frame("data.py", 4, "<module>", True)


def delays(stack, seconds):
    stream = SimpleNamespace(catalog=SimpleNamespace(stack=lambda _: stack))
    return status([Progress(0, stream, moved=0.0)], seconds).delays


def test_importing_a_library_is_reported_only_after_a_minute():
    assert delays([SCRIPT, IMPORT, LIBRARY], 30) == ()
    assert delays([SCRIPT, IMPORT, LIBRARY], 61)[0].startswith("rank 0: busy at train.py, line 1 > ")


@pytest.mark.parametrize("stack", [[SCRIPT], [SCRIPT, LIBRARY], [SCRIPT, IMPORT, HELPER, LIBRARY]])
def test_any_other_delay_is_reported_after_two_seconds(stack):
    assert delays(stack, 1) == ()
    assert delays(stack, 3)[0].startswith("rank 0: busy at train.py, line 1")
