// Draws what each kind of row holds: phases, calls, collectives, resident bytes and the states of weights.

import { type Look, lookOf } from "../model/displayState";
import { moduleName, phaseText } from "../model/formatting";
import type { Rank } from "../model/rank";
import { OPEN, type Spans } from "../model/spans";
import type { Trace } from "../model/trace";
import type { Node } from "../model/tree";
import type { Call, Change, Collective, Phase } from "../trace/schema";
import type { Brush, Fill } from "./painter";
import type { Colour } from "./palette";
import { type Row, soleWeight } from "./rows";

const WAITING: Fill = { colour: "wait-wash", hatch: { colour: "wait", lean: 0 } };
const STUCK: Fill = { colour: "error-wash", hatch: { colour: "error", lean: 0 } };
const FILLS: Partial<Record<Look, Fill>> = {
  gathered: { colour: "gathered" },
  whole: { colour: "gathered-wash" },
  "in flight": { colour: "flight-wash", hatch: { colour: "flight", lean: 1 } },
  prefetching: { colour: "prefetch-wash", hatch: { colour: "prefetch", lean: -1 } },
};
const PHASES: Phase[] = ["setup", "forward", "backward", "optimizer"];

const SHORT = new Map(Object.entries({ forward: "fwd", backward: "bwd", optimizer: "opt" }));

type Visit = (start: number, left: number, right: number, open: boolean) => void;

function eachSpan({ scale }: Brush, rank: Rank, { starts, ends }: Spans, visit: Visit): void {
  scale.each(rank, starts, 2, (index, left) =>
    visit(starts[index], left, scale.place(rank, ends[index]), ends[index] === OPEN),
  );
}

/** Spans that each last until the next begins. */
function eachStretch({ scale }: Brush, rank: Rank, starts: number[], visit: Visit): void {
  scale.each(rank, starts, 2, (index, left) =>
    visit(starts[index], left, scale.place(rank, starts[index + 1] ?? OPEN), false),
  );
}

/** Leaves a hairline between neighbours that are wide enough to spare it. */
function parted(left: number, right: number): number {
  return right - left > 4 ? right - 1 : right;
}

export function phases(brush: Brush, rank: Rank, top: number, height: number, captions: boolean): void {
  const draw: Visit = (start, left, right) => {
    const { step, phase } = rank.stepAt(start);
    const colour: Colour = PHASES.includes(phase) ? phase : "between";
    brush.box(colour, left, parted(left, right), top, height);
    if (!captions) return;
    const choices = SHORT.has(phase)
      ? [`step ${step} · ${phase}`, phase, SHORT.get(phase) as string]
      : [phaseText(phase)];
    brush.caption(() => choices, colour === "between" ? "soft" : "text", left, right, top + height / 2);
  };
  if (rank.count && rank.phases[0] !== 0) {
    draw(0, brush.scale.place(rank, 0), brush.scale.place(rank, rank.phases[0] ?? OPEN), false);
  }
  eachStretch(brush, rank, rank.phases, draw);
}

function calls(
  brush: Brush,
  trace: Trace,
  rank: Rank,
  spans: Spans,
  top: number,
  height: number,
  named: boolean,
): void {
  eachSpan(brush, rank, spans, (start, left, right) => {
    const { backward } = rank.detail<Call>(start);
    brush.box(backward ? "backward-call" : "forward-call", left, parted(left, right), top, height);
    const choices = () => {
      if (!named) return [backward ? "backward" : "forward"];
      const parts = moduleName(trace.document, rank.events.subject[start]).split(".");
      return parts.map((_, at) => `${backward ? "‹ " : ""}${parts.slice(at).join(".")}`);
    };
    brush.caption(choices, "text", left, right, top + height / 2);
  });
}

function collectives(brush: Brush, { rank, y, height }: Row): void {
  brush.scale.each(rank, rank.collectives, 2, (_, left) => brush.box("soft", left, left + 1, y + 3, height - 6));
  eachSpan(brush, rank, rank.waits, (start, left, right, open) => {
    brush.box(open ? STUCK : WAITING, left, right, y + 3, height - 6);
    const { operation } = rank.detail<Collective>(start);
    const choices = open
      ? [`still waiting in ${operation}`, "still waiting", "stuck"]
      : [`waits in ${operation}`, "waits"];
    brush.caption(
      () => choices,
      open ? "error" : "text",
      left + 4,
      right,
      y + height / 2,
      open ? "error-wash" : "wait-wash",
    );
  });
}

function states(brush: Brush, trace: Trace, { rank, y, height, picked }: Row, weight: number): void {
  const middle = y + height / 2;
  eachStretch(brush, rank, rank.changesOf(weight), (start, left, right) => {
    const change = rank.detail<Change>(start);
    const look = lookOf(trace.document.parameters[weight], change);
    const fill = FILLS[look];
    if (!fill) {
      if (right - left >= 1) brush.box("faint", left, right, middle - 1, 2);
      if (picked) brush.caption(() => [look], "soft", left + 6, right, middle, "picked");
      return;
    }
    brush.box(fill, left, right, y + 3, height - 6);
    if (fill.hatch) return;
    const choices = look === "whole" || change.cause === "none" ? [look] : [`gathered · ${change.cause}`, look];
    brush.caption(() => choices, look === "whole" ? "soft" : "on-solid", left, right, middle);
  });
  const uses = rank.usesOf(weight);
  brush.scale.each(rank, uses, 6, (_, left) => brush.token("diamond", "text", left, middle, 3.5));
}

function node(brush: Brush, trace: Trace, row: Row, node: Node): void {
  const { rank, y, height } = row;
  const only = soleWeight(trace, row);
  if (only >= 0) {
    states(brush, trace, row, only);
  } else if (row.open) {
    const spans = rank.callsOf(node.module);
    if (spans) calls(brush, trace, rank, spans, y + 3, height - 6, false);
  } else {
    const weights = trace.tree.weightsOf(node);
    brush.box("line", 0, brush.scale.width, y + height - 4, 1);
    brush.area(
      rank,
      rank.gathered(node.key, () => weights),
      weights.length,
      y + 3,
      height - 6,
      true,
    );
  }
}

export function track(brush: Brush, trace: Trace, row: Row): void {
  const { rank, y, height } = row;
  if (row.kind === "head") {
    brush.font(600);
    phases(brush, rank, y + 4, height - 7, true);
    brush.font();
  } else if (row.kind === "calls") calls(brush, trace, rank, rank.calls[row.depth], y, height - 1, true);
  else if (row.kind === "collectives") collectives(brush, row);
  else if (row.node) node(brush, trace, row, row.node);
  else brush.area(rank, rank.resident, rank.resident.peak, y + 3, height - 5);
}
