// Draws what each kind of row holds: phases, calls, collectives, resident bytes and the states of weights.

import type { Rank } from "../model/rank";
import { OPEN_END, type Spans } from "../model/spans";
import { type DisplayState, displayStateOf } from "../model/text/displayState";
import { moduleName, phaseText } from "../model/text/formatting";
import type { Trace } from "../model/trace";
import type { TreeNode } from "../model/tree";
import type { Call, Change, Collective, Phase, StageChange } from "../trace/schema";
import type { Fill, Painter } from "./painter";
import type { Colour } from "./palette";
import { type Row, soleWeightOf } from "./rows";

const WAITING: Fill = { colour: "wait-wash", hatch: { colour: "wait", slant: 0 } };
const STUCK: Fill = { colour: "error-wash", hatch: { colour: "error", slant: 0 } };
const FILLS: Partial<Record<DisplayState, Fill>> = {
  gathered: { colour: "gathered" },
  whole: { colour: "gathered-wash" },
  "in flight": { colour: "flight-wash", hatch: { colour: "flight", slant: 1 } },
  prefetching: { colour: "prefetch-wash", hatch: { colour: "prefetch", slant: -1 } },
};
const PHASES: Phase[] = ["setup", "forward", "backward", "optimizer"];
const STAGE_COLOURS = new Map<string, Colour>([
  ["build", "setup"],
  ["train", "gathered-wash"],
  ["evaluate", "prefetch-wash"],
  ["save", "flight-wash"],
]);

const SHORT_PHASE_NAMES = new Map(Object.entries({ forward: "fwd", backward: "bwd", optimizer: "opt" }));

type Visit = (start: number, left: number, right: number, open: boolean) => void;

function eachSpan({ scale }: Painter, rank: Rank, { starts, ends }: Spans, visit: Visit): void {
  scale.forEachVisible(rank, starts, 2, (index, left) =>
    visit(starts[index], left, scale.pixelOf(rank, ends[index]), ends[index] === OPEN_END),
  );
}

/** Spans that each last until the next begins. */
function eachInterval({ scale }: Painter, rank: Rank, starts: number[], visit: Visit): void {
  scale.forEachVisible(rank, starts, 2, (index, left) =>
    visit(starts[index], left, scale.pixelOf(rank, starts[index + 1] ?? OPEN_END), false),
  );
}

/** Leaves a hairline between neighbours that are wide enough to spare it. */
function withGap(left: number, right: number): number {
  return right - left > 4 ? right - 1 : right;
}

export function drawPhases(painter: Painter, rank: Rank, top: number, height: number, captions: boolean): void {
  const draw: Visit = (start, left, right) => {
    const { step, phase } = rank.stepAt(start);
    const colour: Colour = PHASES.includes(phase) ? phase : "between";
    painter.box(colour, left, withGap(left, right), top, height);
    if (!captions) return;
    const choices = SHORT_PHASE_NAMES.has(phase)
      ? [`step ${step} · ${phase}`, phase, SHORT_PHASE_NAMES.get(phase) as string]
      : [phaseText(phase)];
    painter.caption(() => choices, colour === "between" ? "soft" : "text", left, right, top + height / 2);
  };
  if (rank.count && rank.phases[0] !== 0) {
    draw(0, painter.scale.pixelOf(rank, 0), painter.scale.pixelOf(rank, rank.phases[0] ?? OPEN_END), false);
  }
  eachInterval(painter, rank, rank.phases, draw);
}

function drawStages(painter: Painter, trace: Trace, { rank, y, height }: Row): void {
  eachInterval(painter, rank, rank.stages, (start, left, right) => {
    const { stage } = rank.detail<StageChange>(start);
    painter.box(STAGE_COLOURS.get(stage) ?? "between", left, withGap(left, right), y, height - 3);
    const choices = trace.resumesAt(rank, start) ? ["save, and resume from here", "save, resume", stage] : [stage];
    painter.caption(() => [...choices, stage.replace("evaluate", "eval")], "text", left, right, y + height / 2 - 1);
  });
}

function drawCalls(
  painter: Painter,
  trace: Trace,
  rank: Rank,
  spans: Spans,
  top: number,
  height: number,
  named: boolean,
): void {
  eachSpan(painter, rank, spans, (start, left, right) => {
    const { backward } = rank.detail<Call>(start);
    painter.box(backward ? "backward-call" : "forward-call", left, withGap(left, right), top, height);
    const choices = () => {
      if (!named) return [backward ? "backward" : "forward"];
      const parts = moduleName(trace.document, rank.events.subject[start]).split(".");
      return parts.map((_, at) => `${backward ? "‹ " : ""}${parts.slice(at).join(".")}`);
    };
    painter.caption(choices, "text", left, right, top + height / 2);
  });
}

function drawCollectives(painter: Painter, { rank, y, height }: Row): void {
  painter.scale.forEachVisible(rank, rank.collectives, 2, (_, left) =>
    painter.box("soft", left, left + 1, y + 3, height - 6),
  );
  eachSpan(painter, rank, rank.waits, (start, left, right, open) => {
    painter.box(open ? STUCK : WAITING, left, right, y + 3, height - 6);
    const { operation } = rank.detail<Collective>(start);
    const choices = open
      ? [`still waiting in ${operation}`, "still waiting", "stuck"]
      : [`waits in ${operation}`, "waits"];
    painter.caption(
      () => choices,
      open ? "error" : "text",
      left + 4,
      right,
      y + height / 2,
      open ? "error-wash" : "wait-wash",
    );
  });
}

function drawStates(painter: Painter, trace: Trace, { rank, y, height, selected }: Row, weight: number): void {
  const middle = y + height / 2;
  eachInterval(painter, rank, rank.changesOf(weight), (start, left, right) => {
    const change = rank.detail<Change>(start);
    const displayState = displayStateOf(trace.document.parameters[weight], change);
    const fill = FILLS[displayState];
    if (!fill) {
      if (right - left >= 1) painter.box("faint", left, right, middle - 1, 2);
      if (selected) painter.caption(() => [displayState], "soft", left + 6, right, middle, "picked");
      return;
    }
    painter.box(fill, left, right, y + 3, height - 6);
    if (fill.hatch) return;
    const choices =
      displayState === "whole" || change.cause === "none"
        ? [displayState]
        : [`gathered · ${change.cause}`, displayState];
    painter.caption(() => choices, displayState === "whole" ? "soft" : "on-solid", left, right, middle);
  });
  const training = rank.training.of(weight);
  painter.scale.forEachVisible(rank, training, 4, (index, left) => {
    const isUpdate = rank.detail(training[index]).type === "Update";
    painter.marker(isUpdate ? "circle" : "triangle", isUpdate ? "accent" : "soft", left, middle, 3.5);
  });
  const uses = rank.usesOf(weight);
  painter.scale.forEachVisible(rank, uses, 6, (_, left) => painter.marker("diamond", "text", left, middle, 3.5));
}

function drawNode(painter: Painter, trace: Trace, row: Row, node: TreeNode): void {
  const { rank, y, height } = row;
  const weight = soleWeightOf(trace, row);
  if (weight >= 0) {
    drawStates(painter, trace, row, weight);
  } else if (row.open) {
    const spans = rank.callsOf(node.module);
    if (spans) drawCalls(painter, trace, rank, spans, y + 3, height - 6, false);
  } else {
    const weights = trace.tree.weightsOf(node);
    painter.box("line", 0, painter.scale.width, y + height - 4, 1);
    painter.area(
      rank,
      rank.gathered(node.key, () => weights),
      weights.length,
      y + 3,
      height - 6,
      true,
    );
  }
}

export function drawTrack(painter: Painter, trace: Trace, row: Row): void {
  const { rank, y, height } = row;
  if (row.kind === "head") {
    painter.font(600);
    drawPhases(painter, rank, y + 4, height - 7, true);
    painter.font();
  } else if (row.kind === "stages") drawStages(painter, trace, row);
  else if (row.kind === "calls") drawCalls(painter, trace, rank, rank.calls[row.depth], y, height - 1, true);
  else if (row.kind === "collectives") drawCollectives(painter, row);
  else if (row.node) drawNode(painter, trace, row, row.node);
  else painter.area(rank, rank.resident, rank.resident.peak, y + 3, height - 5);
}
