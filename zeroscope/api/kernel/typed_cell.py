"""A `%%zeroscope` cell as it was typed."""

from __future__ import annotations

from dataclasses import dataclass

from zeroscope.api.trace import Trace
from zeroscope.launch.options import Options
from zeroscope.trace.events import SYSTEM_EXIT, Kind, Raised

_ARGUMENTS_HINT = (
    "argparse ended the cell. Give a cell its arguments after `--`, as in `%%zeroscope -n 2 -- --lr 1e-3`."
)


@dataclass(frozen=True)
class TypedCell:
    name: str
    text: str
    options: Options
    arguments: tuple[str, ...]

    def hint(self, trace: Trace) -> str:
        """How to give arguments, if the cell had none and argparse refused that."""
        run = trace.run
        if self.arguments or not trace.verdict.failed:
            return ""
        for event in (event for rank in run.ranks for event in run.events(rank, rank.positions(Kind.FACT))):
            exited = isinstance(event.detail, Raised) and event.detail.type_name == SYSTEM_EXIT
            if exited and any(frame.is_in("argparse") for frame in run.catalog.stack(event.stack)):
                return _ARGUMENTS_HINT
        return ""
