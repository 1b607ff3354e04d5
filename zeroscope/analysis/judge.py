"""From a run to its verdict: every rule sees the events, then the findings are linked, folded and ordered."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis import coverage, loader, narration
from zeroscope.analysis.consequences import link
from zeroscope.analysis.ignore import is_ignored
from zeroscope.analysis.kinds import RULES
from zeroscope.analysis.rule import Claim, Rule
from zeroscope.analysis.rules.crash import Crash
from zeroscope.analysis.scene import Scene
from zeroscope.trace.events import Event, Kind
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Severity, Verdict
from zeroscope.trace.version import __version__

_WEIGHT = {Severity.ERROR: 0, Severity.WARNING: 1, Severity.NOTE: 2}
_OF_ONE_LINE = ("unguarded-read", "lost-write", "placeholder-shape", "empty-save", "lucky-use", "no-engine")
"""One statement often shows several of these at once, as a merge that reads and then writes does."""


class Bench:
    """The rules of one run, or of one running rank."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.rules: list[Rule] = [rule(scene) for rule in RULES]

    def see(self, event: Event) -> None:
        self.scene.see(event)
        for rule in self.rules:
            if rule.see(event):
                return

    def claims(self) -> list[Claim]:
        return [loader.reword(self.scene, claim) for rule in self.rules for claim in rule.claims()]

    def sets_aside(self, claim: Claim) -> bool:
        names = [self.scene.catalog.parameters[weight].names for weight in claim.finding.parameter_ids]
        return claim.allowed or is_ignored(claim.finding, names, self.scene.about.ignore)


def _fold(claims: list[Claim]) -> list[Claim]:
    """Findings of one line and one model become the gravest of them, or the earliest."""
    kept: dict[object, Claim] = {}
    for claim in sorted(claims, key=lambda claim: (_WEIGHT[claim.finding.severity], claim.time)):
        finding, site = claim.finding, claim.finding.site
        shares = finding.kind in _OF_ONE_LINE and site is not None and finding.severity is not Severity.NOTE
        first = kept.setdefault((finding.model, site.file, site.line) if shares and site else id(claim), claim)
        if first is not claim:
            ours = first.finding
            first.finding = structs.replace(
                ours,
                parameters=tuple(dict.fromkeys(ours.parameters + finding.parameters)),
                parameter_ids=tuple(dict.fromkeys(ours.parameter_ids + finding.parameter_ids)),
                count=ours.count + finding.count,
                places=ours.places + tuple(place for place in finding.places if place.label == "led to")[:1],
            )
    return list(kept.values())


def _order(claim: Claim) -> tuple[int, bool, int]:
    return _WEIGHT[claim.finding.severity], claim.finding.kind == "crash", claim.time


def judge(run: Run) -> Verdict:
    scene = Scene(run.catalog, run.about, run)
    bench = Bench(scene)
    for rank in run.ranks:
        for event in run.events(rank, rank.positions(Kind.USE, Kind.FACT)):
            bench.see(event)
    claims: list[Claim] = []
    ignored: list[Claim] = []
    for claim in bench.claims():
        (ignored if bench.sets_aside(claim) else claims).append(claim)
    for claim in Crash(scene).failures(link(scene, claims) | set(scene.at_limit)):
        (ignored if bench.sets_aside(claim) else claims).append(claim)
    findings = tuple(claim.finding for claim in sorted(_fold(claims), key=_order))
    fatal = (Severity.ERROR, Severity.WARNING) if run.about.strict else (Severity.ERROR,)
    ended_well = run.about.ending in (Ending.FINISHED, Ending.PAUSED)
    checked = coverage.checked(run)
    hollow = run.about.strict and not checked and run.about.ending is Ending.FINISHED
    return Verdict(
        __version__,
        findings,
        tuple(claim.finding for claim in sorted(_fold(ignored), key=_order)),
        tuple(coverage.watched(scene, run)),
        tuple(coverage.unseen(scene, run)),
        not ended_well or hollow or any(finding.severity in fatal for finding in findings),
        narration.sentences(run),
        checked,
    )
