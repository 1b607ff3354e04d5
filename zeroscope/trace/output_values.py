"""Hides the values of printed arrays in the ranks' output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import structs

from zeroscope.privacy.array_values import hide_values
from zeroscope.trace.run import Line


class OutputValues:
    """Follows each rank's arrays through output in which the ranks' lines alternate."""

    def __init__(self) -> None:
        self._depths: dict[tuple[int, bool], int] = {}

    @property
    def is_inside_array(self) -> bool:
        return bool(self._depths)

    def hide(self, lines: Iterable[Line], final: bool = True) -> Iterator[Line]:
        """A line that is not `final` will come again."""
        depths = self._depths if final else dict(self._depths)
        for line in lines:
            before = max((depths.pop((rank, line.error), 0) for rank in line.ranks), default=0) if depths else 0
            text, depth = hide_values(line.text, before, line.error)
            depths.update({(rank, line.error): depth for rank in line.ranks} if depth else {})
            yield line if text == line.text else structs.replace(line, text=text)
