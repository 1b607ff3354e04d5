"""The rules, in the order in which they are offered an event. The first whose `see` returns true keeps it."""

from __future__ import annotations

from zeroscope.analysis.rules.base import KindDoc, Rule
from zeroscope.analysis.rules.crash import Crash
from zeroscope.analysis.rules.device_mismatch import DeviceMismatch
from zeroscope.analysis.rules.empty_save import EmptySave
from zeroscope.analysis.rules.excused_use import ExcusedUse
from zeroscope.analysis.rules.layout_mismatch import LayoutMismatch
from zeroscope.analysis.rules.lost_precision import LostPrecision
from zeroscope.analysis.rules.lost_write import LostWrite
from zeroscope.analysis.rules.lucky_use import LuckyUse
from zeroscope.analysis.rules.needless_gather import NeedlessGather
from zeroscope.analysis.rules.never_trained import NeverTrained
from zeroscope.analysis.rules.no_engine import NoEngine
from zeroscope.analysis.rules.not_sharded import NotSharded
from zeroscope.analysis.rules.out_of_memory import OutOfMemory
from zeroscope.analysis.rules.placeholder_shape import PlaceholderShape
from zeroscope.analysis.rules.rank_divergence import RankDivergence
from zeroscope.analysis.rules.released_before_backward import ReleasedBeforeBackward
from zeroscope.analysis.rules.replaced_parameter import ReplacedParameter
from zeroscope.analysis.rules.replica_mismatch import ReplicaMismatch
from zeroscope.analysis.rules.resume_mismatch import ResumeMismatch
from zeroscope.analysis.rules.stale_alias import StaleAlias
from zeroscope.analysis.rules.unguarded_read import UnguardedRead
from zeroscope.analysis.rules.uninitialized import Uninitialized
from zeroscope.analysis.rules.unsharded_mismatch import UnshardedMismatch
from zeroscope.analysis.rules.world_size_mismatch import WorldSizeMismatch
from zeroscope.analysis.rules.wrong_data import WrongData
from zeroscope.analysis.rules.wrong_gradient import WrongGradient

RULES: tuple[type[Rule], ...] = (
    ExcusedUse,  # takes the uses that are no fault
    # A use of a placeholder goes to the rule with the most particular cause.
    NoEngine,  # takes every use in a model that has no hooks, whatever the operator
    ReleasedBeforeBackward,  # takes reads in backward, and the sizes that checkpointing compares
    StaleAlias,
    EmptySave,  # takes reads of a kept copy, which are blamed on the copy
    UnguardedRead,  # the reads that are left, and an operator that met an ungathered DTensor
    LostWrite,  # takes writes, and the sizes that an initialiser reads and then gives up on
    PlaceholderShape,  # the sizes that are left
    LuckyUse,  # uses of a weight that was whole
    # Of the rest only LayoutMismatch takes a use: the mixed operators that UnguardedRead has left.
    NeverTrained,  # looks at the swaps that the next one takes
    ReplacedParameter,
    Uninitialized,  # takes only facts of its own
    NotSharded,
    LayoutMismatch,
    ReplicaMismatch,  # looks at the unfinished averaging that the next one takes
    WrongGradient,
    WrongData,  # takes only facts of its own
    LostPrecision,  # takes only facts of its own
    NeedlessGather,  # takes only facts of its own
    DeviceMismatch,  # takes no event
    OutOfMemory,  # takes no event
    RankDivergence,
    UnshardedMismatch,  # takes no event: it reads the outcome of the comparison
    WorldSizeMismatch,  # reads that outcome too
    ResumeMismatch,  # takes no event either
    Crash,
)

_MOST_COMMON_FIRST: tuple[type[Rule], ...] = (UnguardedRead, NoEngine, LostWrite, PlaceholderShape, EmptySave, *RULES)
KINDS: dict[str, KindDoc] = {rule.doc.name: rule.doc for rule in _MOST_COMMON_FIRST if rule is not ExcusedUse}
