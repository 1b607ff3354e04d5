"""Systems that run unharmed but that capture cannot see into. It records that they ran."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from zeroscope import capture, origins, patching, privacy, syntax, trace
from zeroscope.capture.context import Context
from zeroscope.capture.model import early_loads, loaded_values
from zeroscope.capture.process import tested_variables
from zeroscope.capture.unwritten import unmatched
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import skip_in_dynamo

_AT_FORWARD = (tested_variables, loaded_values, early_loads, unmatched)
_SELF_CONTAINED = tuple(module.__name__ for module in (origins, privacy, syntax, trace, *_AT_FORWARD))
"""These never call the program, so Dynamo can also leave out all that they call, such as `pathlib`."""
NOT_COMPILED = {capture.__name__, patching.__name__, *_SELF_CONTAINED}
"""The modules and packages that watch the program. A stand-in, which computes for it, is compiled with it."""
_SYSTEMS = (
    (
        "torch.distributed.pipelining.stage",
        "_PipelineStageBase",
        "__init__",
        "the pipeline's schedule; its sends and receives were matched",
    ),
    (
        "torch._dynamo.output_graph",
        "OutputGraph",
        "call_user_compiler",
        "module calls, uses of weights and collectives inside compiled regions",
    ),
)


def watch_for_unsupported_systems(context: Context) -> None:
    for module_name, class_name, method, what in _SYSTEMS:

        def make(original: Function, what: str = what) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                context.not_seen(what)
                return original(*args, **kwargs)

            return call

        def patch(module: ModuleType, class_name: str = class_name, method: str = method, make: Any = make) -> None:
            owner = getattr(module, class_name, None)
            context.wrap_if_there(owner or module, method if owner else class_name, make, f"whether `{class_name}` ran")

        context.patches.when_imported(module_name, patch)


def keep_out_of_compiler() -> None:
    """Between a compiled function's graphs, Dynamo would try to compile every frame of capture's."""
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(NOT_COMPILED)):
            classes = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
            for member in [member for scope in (module, *classes) for member in vars(scope).values()]:
                function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
                if getattr(function, "__module__", None) == name and hasattr(function, "__code__"):
                    skip_in_dynamo(function.__code__, name.startswith(_SELF_CONTAINED))
