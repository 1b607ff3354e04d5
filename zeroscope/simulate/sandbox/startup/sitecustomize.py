"""Puts each Python child of a trial's rank into the sandbox. Python imports it from `PYTHONPATH` as it starts."""

import contextlib
import importlib
import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _HERE]

# A child that cannot import zeroscope, such as an older Python, is still confined by the kernel.
with contextlib.suppress(ImportError, SyntaxError, KeyError):
    sys.path.insert(0, os.path.abspath(os.path.join(_HERE, *[os.pardir] * 4)))
    try:
        importlib.import_module("zeroscope")
    finally:
        del sys.path[0]
    importlib.import_module("zeroscope.simulate.sandbox.install").enter_as_child()

_this_module = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # the one that this file hides
except ModuleNotFoundError:
    sys.modules[__name__] = _this_module
