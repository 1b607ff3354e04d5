"""Hands `--local_rank` to a program that declares it, as the `deepspeed` launcher does."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Sequence
from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Function, Patches

_SPELLINGS = ("--local_rank", "--local-rank")


def _completed(words: Sequence[str] | None, declared: Container[str]) -> Any:
    """Add `--local_rank` if the parser declares it. Any other list than `sys.argv[1:]` is left alone."""
    option = next((spelling for spelling in _SPELLINGS if spelling in declared), None)
    if option is None or (words is not None and list(words) != sys.argv[1:]):
        return words
    given = any(word.partition("=")[0] in _SPELLINGS for word in sys.argv[1:])
    return words if given else [f"{option}={os.environ.get('LOCAL_RANK', 0)}", *sys.argv[1:]]


def supply_local_rank(patches: Patches) -> None:
    def for_argparse(original: Function) -> Function:
        def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
            return original(parser, _completed(args, parser._option_string_actions), namespace)

        return parse_known_args

    def for_click(original: Function) -> Function:
        def parse_args(command: Any, ctx: Any, args: Any) -> Any:
            return original(
                command, ctx, _completed(args, [name for parameter in command.params for name in parameter.opts])
            )

        return parse_args

    def patch_argparse(module: ModuleType) -> None:
        patches.wrap(module.ArgumentParser, "parse_known_args", for_argparse)

    patches.when_imported("argparse", patch_argparse)
    patches.when_imported("click.core", lambda module: patches.wrap(module.Command, "parse_args", for_click, True))
