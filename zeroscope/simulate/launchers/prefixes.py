"""What a launch line has before its program: `NAME=value` words, and commands such as `srun` that only start it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from zeroscope.errors import LaunchError

_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_PLAIN = ("env", "nohup", "time")
_SCHEDULERS = ("srun", "mpirun", "mpiexec")
_PROGRAMS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|trl|env|.*\.py")
_NAMING = ("-J", "--job-name", "-p", "--partition", "-A", "--account")
"""Options whose value may well be the name of a library."""


def _past_options(scheduler: str, words: list[str]) -> list[str]:
    """Skip the scheduler's options. They choose machines, and zeroscope's `-n` replaces them."""
    for index, (previous, word) in enumerate(zip(["", *words], words, strict=False)):
        name = Path(word).name
        if name in ("bash", "sh", "zsh") or word.endswith(".sh"):
            break
        is_value = word.startswith("-") or previous in _NAMING
        if not is_value and (_PROGRAMS.fullmatch(name) or previous in ("", "--") or re.match(r"--[\w-]+=", previous)):
            return words[index:]
    raise LaunchError(f"no Python program follows `{scheduler}`; give the command that it starts, without a shell")


def split_prefixes(line: Sequence[str]) -> tuple[list[str], list[str]]:
    """The line's `NAME=value` words, and its words from the program on."""
    variables, words = [], list(line)
    while words and not os.path.isfile(words[0]):
        if _VARIABLE.match(words[0]):
            variables.append(words.pop(0))
        elif words[0] in _PLAIN:
            del words[0]
        elif words[0] in _SCHEDULERS:
            words = _past_options(words[0], words[1:])
        else:
            break
    return variables, words
