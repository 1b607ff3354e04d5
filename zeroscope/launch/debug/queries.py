"""What a rank can be asked while it is paused, waiting or idle. Each question is a method of `Queries`."""

from __future__ import annotations

import io
import linecache
import os
import pickle
import reprlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from zeroscope.capture import peek
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.session import Capture
from zeroscope.launch.debug.holding import Holding, holding
from zeroscope.launch.debug.pulled import AsArrays, Pulled, is_module, pulled
from zeroscope.launch.program.pickled import unpack
from zeroscope.launch.program.targets import received
from zeroscope.origins import is_users
from zeroscope.privacy.shortening import CONTEXT, shorten
from zeroscope.trace.catalog import Frame, Parameter
from zeroscope.trace.events import Kind

Frames = list[tuple[types.FrameType, int]]
"""Outermost first, each with its line."""
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


class _Summary(reprlib.Repr):
    def __init__(self, capture: Capture, length: int) -> None:
        super().__init__()
        self._length, self.maxother = length, sys.maxsize
        self.maxlist = self.maxtuple = self.maxdict = self.maxset = length // 20
        self.maxlevel = 3
        self._weights = {id(weight.tensor): weight for weight in capture.weights()}

    def repr1(self, x: Any, level: int) -> str:
        if peek.is_tensor(x):
            text = peek.describe(x, self._weights.get(id(x)))
            return text if level == self.maxlevel else f"<{text}>"
        if is_module(x):
            return f"<{type(x).__name__} module>"
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        return super().repr1(x, level)

    def repr_str(self, x: str, level: int) -> str:
        return shorten(repr(x[: self._length + CONTEXT]), self._length)

    def repr_instance(self, x: Any, level: int) -> str:
        return shorten(super().repr_instance(x, level), self._length)

    def text(self, value: object) -> str:
        try:
            return self.repr(value)
        except Exception as error:
            return f"<{type(value).__name__} that cannot be shown: {error}>"


class Queries:
    def __init__(self, capture: Capture, frames: Callable[[], Frames]) -> None:
        self._capture, self._frames = capture, frames
        self._thread = threading.local()
        self._listening = False

    def stack(self) -> tuple[Frame, ...]:
        found = []
        for frame, line in self._frames():
            file, user = frame.f_code.co_filename, is_users(frame.f_code.co_filename)
            name = file.removeprefix(os.getcwd() + os.sep) if user else file
            found.append(Frame(name, line, frame.f_code.co_qualname, user, linecache.getline(file, line).rstrip()))
        return tuple(found)

    def _scopes(self, index: int | None) -> list[types.FrameType]:
        """The chosen frame, or the user's frames with the innermost last."""
        frames = [frame for frame, _ in self._frames()]
        if index is not None and not -len(frames) <= index < len(frames):
            raise IndexError(f"the stack has {len(frames)} frames, so there is no frame {index}")
        return (
            [frames[index]] if index is not None else [entry for entry in frames if is_users(entry.f_code.co_filename)]
        )

    def variables(self, index: int | None) -> dict[str, str]:
        scopes, summary = self._scopes(index), _Summary(self._capture, 120)
        names = dict(scopes[-1].f_locals if scopes else vars(sys.modules["__main__"]))
        shown = [name for name, value in names.items() if not issubclass(type(value), _DEFINITIONS)]
        own = [name for name in shown[:200] if name not in ("_", ".0") and not name.startswith("__")]
        return {name: summary.text(names[name]) for name in own}

    def _namespace(self, index: int | None) -> dict[str, Any]:
        """One copy of all scopes: comprehensions then see the locals, and nothing is bound in the program."""
        scopes = self._scopes(index)
        namespace = dict(vars(sys.modules["__main__"]))
        for frame in scopes:
            namespace |= frame.f_globals
        for frame in scopes:
            namespace |= frame.f_locals
        return namespace

    def names(self, index: int | None) -> set[str]:
        return set(self._namespace(index))

    def session_names(self) -> tuple[set[str], set[str]]:
        """The variables that cells have bound, and those that are still as the notebook sent them."""
        namespace = dict(vars(sys.modules["__main__"]))
        for name in [name for name, value in received.items() if name not in namespace or namespace[name] is not value]:
            del received[name]
        return namespace.keys() - received.keys(), set(received)

    def _evaluate(self, expression: str, index: int | None, definitions: bytes = b"") -> Any:
        """`definitions` are the notebook's imports, functions and classes that the expression needs."""
        namespace = self._namespace(index)
        namespace.update(unpack(definitions, namespace))
        return eval(compile(expression.strip(), "<expression>", "eval", dont_inherit=True), namespace)

    def show(self, expression: str, index: int | None, definitions: bytes) -> str:
        return _Summary(self._capture, 2000).text(self._evaluate(expression, index, definitions))

    def pinned(self, expression: str, index: int | None, definitions: bytes) -> tuple[str, bool]:
        """As `show`, in one line, and whether it called a module or started a collective."""
        if not self._listening:
            self._listening = True
            self._capture.recorder.listen(lambda _: setattr(self._thread, "acted", True), (Kind.ENTER, Kind.COLLECTIVE))
        try:
            text = _Summary(self._capture, 200).text(self._evaluate(expression, index, definitions))
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
        return text, hasattr(self._thread, "acted")

    def value(self, expression: str, index: int | None, definitions: bytes) -> bytes:
        """The pickled value, or its description if it cannot be pickled."""
        value, file = self._evaluate(expression, index, definitions), io.BytesIO()
        try:
            AsArrays(file).dump(value)
        except Exception:
            return pickle.dumps(_Summary(self._capture, 2000).text(value))
        return file.getvalue()

    def whole_value(self, expression: str, index: int | None, definitions: bytes) -> Pulled | str:
        """The error's text if this rank lacks a name in it."""
        try:
            value = self._evaluate(expression, index, definitions)
        except NameError as error:
            return f"NameError: {error}"
        return pulled(value, self._capture)

    def weights(self) -> list[tuple[str, Parameter]]:
        """Every live weight, with its model's label."""
        models = self._capture.recorder.catalog.models
        alive = [weight.describe() for weight in self._capture.weights() if weight.tensor is not None]
        return [
            (models[parameter.model].label if parameter.model < len(models) else "", parameter) for parameter in alive
        ]

    def _weight(self, key: str) -> Weight | None:
        alive = (weight for weight in self._capture.weights() if weight.tensor is not None)
        return next((weight for weight in alive if weight.key == key), None)

    def piece(
        self, key: str, part: str, selection: peek.Selection, summarised: peek.Selection | None
    ) -> peek.Piece | peek.Absence:
        weight = self._weight(key)
        return peek.Absence.NOT_KEPT if weight is None else peek.piece(weight, part, selection, summarised)

    def holding(self, key: str) -> Holding | None:
        weight = self._weight(key)
        return None if weight is None else holding(self._capture.context, weight)
