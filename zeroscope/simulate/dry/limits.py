"""Tells an exception that comes of the dry run from one that the program would raise on the cluster."""

from __future__ import annotations

import dis
import traceback
from collections.abc import Collection
from types import CodeType

from zeroscope.origins import is_ours, is_users

_VALUE = "a value that this line depends on"
_OTHER_RANKS = "what the other ranks would send"
_OTHER_FILES = "the files that the other ranks would write"
_COMPARE_VALUES = ("torch.testing", "numpy.testing", "unittest.case")


class CannotSimulate(RuntimeError):
    """A dry run cannot go on from here. The message is the name of what it lacks."""


def missing_for(error: BaseException, given_invented_values: Collection[CodeType]) -> str:
    """What the dry run lacks, if that may be why the program ended."""
    if isinstance(error, CannotSimulate):
        return str(error)
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return ""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code.co_name == "_tensor_to_object" for frame in frames):
        return _OTHER_RANKS
    if any(frame.f_code.co_filename.endswith("zero_to_fp32.py") for frame in frames):
        return _OTHER_FILES
    code, module = last.tb_frame.f_code, last.tb_frame.f_globals.get("__name__", "")
    if module.startswith(_COMPARE_VALUES):
        return _VALUE if given_invented_values else ""
    is_deliberate = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS" and not is_ours(code.co_filename)
    if is_deliberate or isinstance(error, ArithmeticError):
        by_program = is_users(code.co_filename) and any(
            is_users(function.co_filename) for function in given_invented_values
        )
        return _VALUE if by_program or code in given_invented_values else ""
    return ""
