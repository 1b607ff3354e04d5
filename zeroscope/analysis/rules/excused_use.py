"""No finding: a use of one rank's shard is right where the program goes on to treat the result as a shard's."""

from __future__ import annotations

from zeroscope.analysis.rules.base import Rule
from zeroscope.trace.events import AnyDetail, Event, Excuse, Use

_ACCEPTED = (Excuse.COMBINED, Excuse.FITTED, Excuse.COMPARED, Excuse.ASSERTED)


class ExcusedUse(Rule):
    """It keeps such a use from the other rules. It reports nothing, so it has no `doc`."""

    takes = (Use,)

    def minds_order(self, detail: AnyDetail) -> bool:
        return False

    def see(self, event: Event) -> bool:
        return isinstance(event.detail, Use) and event.detail.excuse in _ACCEPTED
