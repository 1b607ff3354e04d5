"""Finds secrets in Python source: literals that can become the value of a name such as `api_key`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from zeroscope.privacy.edits import Edit
from zeroscope.privacy.host_identity import HIDDEN
from zeroscope.privacy.names import Hint, hint, hint_within, is_secret, looks_random
from zeroscope.report.masking.fragments import Fragment
from zeroscope.syntax.tree import targets as targets_of

_LOOKUPS: Final = frozenset({"get", "getenv", "pop", "setdefault", "getattr", "config", "env"})
"""Their first argument is a name, and the rest may be the value."""
_WRAPPERS: Final = frozenset(
    {"str", "bytes", "strip", "dedent", "encode", "decode", "b64decode", "fromhex", "join"}
    | {"Secret", "SecretStr", "Field", "field", "Option"}
)
_SIGN_INS: Final = re.compile(
    r"(?:^|_)(?:login|authenticate)$|Auth$|^(?:set|save)_(?:\w+_)?(?:token|api_key|password)$"
)
_HUB_CALLS: Final = re.compile(r"from_pretrained|load_dataset|push_to_hub|_download$|Api$|Client$")
_OPENING: Final = re.compile(r"""([A-Za-z]{0,2})("{3}|'{3}|"|')""")
_Given = tuple[Hint, ast.expr]


def _text(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _name(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=key):
            return _text(key)
    return ""


def _key_hint(node: ast.AST | None) -> Hint:
    """A string is a name only where it is one word, and no sentence that ends in "password"."""
    return hint(_text(node)) if re.fullmatch(r"[\w./-]{2,80}", _text(node)) else Hint.NONE


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[_Given]:
    if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
        for element, its_value in zip(target.elts, value.elts, strict=False):
            yield from _assigned(element, its_value)
    else:
        yield hint_within(_name(getattr(target, "value", None)), _name(target)), value


def _arguments(call: ast.Call) -> Iterator[_Given]:
    function = _name(call.func)
    signs_in = bool(_SIGN_INS.search(function))
    for keyword in call.keywords:
        strength = hint(keyword.arg or "")
        if strength and (signs_in or _HUB_CALLS.search(function)):
            strength = Hint.CERTAIN
        elif keyword.arg in ("default", "const", "value"):
            strength = max(map(_key_hint, call.args), default=Hint.NONE)
        if keyword.arg == "auth" and isinstance(keyword.value, ast.Tuple) and keyword.value.elts:
            yield Hint.CERTAIN, keyword.value.elts[-1]
        else:
            yield strength, keyword.value
    if signs_in and call.args:
        yield Hint.CERTAIN, call.args[-1]
    if function in _LOOKUPS or function.startswith(("set", "put", "DEFINE_")):
        yield from ((_key_hint(name), value) for name, value in pairwise(call.args[:3]))


def _given(node: ast.AST) -> Iterator[_Given]:
    """The expressions to which this node gives a name."""
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _assigned(target, value)
        case ast.AnnAssign(value=ast.expr() as value) | ast.AugAssign(value=value) | ast.NamedExpr(value=value):
            yield from _assigned(node.target, value)
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                yield _key_hint(key), value
                if isinstance(value, ast.Dict):
                    inner = zip(value.keys, value.values, strict=True)
                    yield from ((hint_within(_text(key), _text(name)), item) for name, item in inner if _key_hint(name))
        case ast.arguments():
            positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
            for argument, default in (*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)):
                if default is not None:
                    yield hint(argument.arg), default
        case ast.Call():
            yield from _arguments(node)
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[right]):
            yield from ((hint(_name(left)), right), (hint(_name(right)), left))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            for name, value in pairwise(items):
                # A pair or a command line. In a list of names, the next is only another name.
                paired = _text(name).startswith("--") or (len(items) == 2 and not _key_hint(value))
                if paired and not _text(value).startswith("-"):
                    yield _key_hint(name) if _text(name)[:1] == "-" else min(_key_hint(name), Hint.LIKELY), value
        case ast.FunctionDef(name=name, body=[*_, ast.Return(value=ast.expr() as value)]):
            yield hint(name), value


def _parts(node: ast.expr, strength: Hint) -> Iterator[_Given]:
    """The expressions that this one's value can come from."""
    match node:
        case ast.BoolOp(values=parts) | ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Set(elts=parts):
            yield from ((strength, part) for part in parts)
        case (
            ast.IfExp(body=first, orelse=second)
            | ast.BinOp(left=first, op=ast.Add() | ast.Mod() | ast.Mult(), right=second)
        ):
            yield from ((strength, first), (strength, second))
        case ast.Dict(values=values):
            yield from ((min(strength, Hint.LIKELY), value) for value in values)
        case ast.NamedExpr(value=value) | ast.Lambda(body=value):
            yield strength, value
        case ast.Call(func=function, args=arguments, keywords=keywords):
            name = _name(function)
            if name in _LOOKUPS:
                arguments = arguments[2 if name == "getattr" else 1 :]
            # An unknown function's argument is as likely a prompt, a file or a name.
            passed = name in _LOOKUPS or (name in _WRAPPERS and name not in ("encode", "decode", "join"))
            yield from ((strength if passed else Hint.FAINT, argument) for argument in arguments)
            yield from (
                (strength if argument.arg == "default" else Hint.FAINT, argument.value) for argument in keywords
            )
            if isinstance(function, ast.Attribute) and not isinstance(function.value, ast.Name):
                yield strength, function.value


def _hide_literal(node: ast.expr, strength: Hint, fragment: Fragment, code: str) -> Iterator[Edit]:
    start, end = fragment.span(node)
    if isinstance(node, ast.JoinedStr) and not all(map(_text, node.values)):
        # What is computed stays, so the fixed parts are hidden where they are found.
        for part in map(_text, node.values):
            words = [word for word in part.split() if len(word) >= 6 and is_secret(min(strength, Hint.LIKELY), word)]
            yield from (Edit(start, start, "", word) for word in words if looks_random(word) or len(words) == 1)
        return
    value = "".join(map(_text, node.values)) if isinstance(node, ast.JoinedStr) else getattr(node, "value", None)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if type(value) is int and strength is Hint.CERTAIN and 10**4 <= value < 10**40:
        yield Edit(start, end, f'"{HIDDEN}"', str(value))
    elif isinstance(value, str) and is_secret(strength, value) and (opening := _OPENING.match(code, start)):
        breaks = "\n" * code.count("\n", start, end)
        quote = opening[2][0] * 3 if breaks else opening[2]
        yield Edit(start, end, f"{opening[1]}{quote}{HIDDEN}{breaks}{quote}", value)


def assigned_secrets(fragment: Fragment, code: str) -> Iterator[Edit]:
    """Each literal becomes another literal on as many lines, so the code still compiles."""
    pending: list[_Given] = []
    variables: dict[str, list[ast.expr]] = {}
    for node in fragment.nodes():
        pending += (given for given in _given(node) if given[0])
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            for target in targets_of(node):
                if isinstance(target, ast.Name):
                    variables.setdefault(target.id, []).append(node.value)
    seen: set[tuple[Hint, object]] = set()
    while pending:
        strength, value = pending.pop()
        if (key := (strength, value.id if isinstance(value, ast.Name) else value)) in seen:
            continue
        seen.add(key)
        if isinstance(value, ast.Constant | ast.JoinedStr):
            yield from _hide_literal(value, strength, fragment, code)
        elif isinstance(value, ast.Name):
            # A name that is bound many times holds many things.
            bound = variables.get(value.id, [])
            if strength > Hint.FAINT:
                pending += ((strength if len(bound) == 1 else Hint.FAINT, assigned) for assigned in bound)
        else:
            pending += _parts(value, strength)
