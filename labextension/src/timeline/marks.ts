// The points that findings, their stories and rare facts put on the timeline.
import type { Lane } from "../model/lanes";
import type { Rank } from "../model/rank";
import type { Store } from "../store";
import type { Finding, Moment, Severity } from "../trace/schema";
import type { Brush } from "./painter";
import type { Colour } from "./palette";
import { type Row, soleWeight } from "./rows";
import type { Scale } from "./scale";

interface Mark {
  moment: Moment;
  rank: Rank;
  shape: "circle" | "diamond" | "triangle";
  colour: Colour;
  sign: string;
  /** Written beside it. */
  flag: string;
  /** For the tooltip; empty where the event's own sentence says it all. */
  text: string;
  /** The index of the finding that a click chooses, or -1. */
  finding: number;
  /** The weight that its event is about, or -1. */
  weight: number;
}

const MOST_FACTS = 200;
const APART = 15;
const SEVERITIES: Record<Severity, Pick<Mark, "shape" | "colour" | "sign">> = {
  error: { shape: "circle", colour: "error", sign: "×" },
  warning: { shape: "triangle", colour: "warning", sign: "!" },
  note: { shape: "circle", colour: "note", sign: "i" },
};

/** The places of a finding that can be jumped to, in the order in which they are numbered. */
export function numbered(finding: Finding | undefined) {
  return finding?.places.filter((place) => place.moment) ?? [];
}

/** A lane's marks, the most important last. */
function marksOf(store: Store, lane: Lane, shown: Rank): Mark[] {
  const marks: Mark[] = [];
  const add = (moments: (Moment | null)[], rest: Partial<Mark>) => {
    const own = moments.filter((one) => lane.ranks.some((rank) => rank.number === one?.rank)) as Moment[];
    const moment = own.find((one) => one.rank === shown.number) ?? own[0];
    if (!moment) return;
    const rank = store.trace.rank(moment.rank) as Rank;
    const weight = rank.weightAt(moment.position);
    marks.push({
      moment,
      rank,
      shape: "circle",
      colour: "soft",
      sign: "",
      flag: "",
      text: "",
      finding: -1,
      weight,
      ...rest,
    });
  };
  const at = (position: number) => [{ rank: shown.number, position }];
  for (const position of shown.facts.slice(-MOST_FACTS)) {
    const { type } = shown.detail(position);
    if (type === "Skipped") add(at(position), { sign: "…" });
    else add(at(position), { shape: "diamond", sign: "!", colour: type === "Raised" ? "error" : "soft" });
  }
  const { partsAt, partsOn } = lane;
  if (partsAt >= 0 && partsAt < partsOn.count) {
    const moment = { rank: partsOn.number, position: partsAt };
    add([moment], {
      colour: "warning",
      sign: "≠",
      text: "From here on, the ranks do different things.",
      weight: -1,
    });
  }
  const chosen = store.finding.value;
  const mark = (finding: Finding, index: number, flag: string) => {
    const moments = [...finding.sides.map((side) => side.moment), ...finding.moments];
    const look = Object.hasOwn(SEVERITIES, finding.severity) ? SEVERITIES[finding.severity] : SEVERITIES.note;
    add(finding.moments.length ? moments.reverse() : moments, { ...look, flag, text: finding.title, finding: index });
  };
  store.trace.findings.forEach((finding, index) => {
    if (finding !== chosen) mark(finding, index, "");
  });
  numbered(chosen).forEach((place, index) => {
    add([place.moment], { colour: "accent", sign: `${index + 1}`, text: `${place.label} ${place.text}` });
  });
  if (chosen) mark(chosen, store.chosen.value, chosen.kind);
  return marks;
}

export type Placed = Mark & { x: number };

/** Sets marks that would cover each other side by side, in their true order. A bare fact gives way altogether. */
function place(scale: Scale, marks: Mark[]): Placed[] {
  const placed: Placed[] = [];
  for (const mark of marks.toReversed()) {
    const exact = scale.place(mark.rank, mark.moment.position);
    if (exact < -8 || exact > scale.width + 8) continue;
    const covering = (x: number) => placed.find((other) => Math.abs(other.x - x) < APART);
    const first = covering(exact);
    const way = first && exact < scale.place(first.rank, first.moment.position) ? -1 : 1;
    let x = exact;
    for (let other = first; other && mark.text && Math.abs(x - exact) < 3 * APART; other = covering(x)) {
      x = other.x + way * (APART + 0.5);
    }
    if (!covering(x)) placed.push({ ...mark, x });
  }
  return placed;
}

/** A mark stands in its weight's row where that is in sight, and otherwise in the head of its lane. */
export function placeMarks(store: Store, scale: Scale, rows: Row[]): Map<Row, Placed[]> {
  const placed = new Map<Row, Placed[]>();
  for (const head of rows.filter((row) => row.kind === "head")) {
    const own = rows.filter((row) => row.lane === head.lane);
    const covered = own.reduce((bottom, row) => (row.node ? bottom : Math.max(bottom, row.y + row.height)), 0);
    const weights = own.filter((row) => soleWeight(store.trace, row) >= 0 && row.y >= covered - 4);
    const marks = marksOf(store, head.lane, head.rank);
    const rowOf = (mark: Mark) => weights.find((row) => soleWeight(store.trace, row) === mark.weight) ?? head;
    for (const row of new Set(marks.map(rowOf)))
      placed.set(
        row,
        place(
          scale,
          marks.filter((mark) => rowOf(mark) === row),
        ),
      );
  }
  return placed;
}

/** Gives the stretches that the marks cover, from left to right, for captions to keep clear of. */
export function coveredBy(brush: Brush, marks: Placed[]): [number, number][] {
  const stretches = marks.map(({ x }): [number, number] => [x - 6, x + 6]);
  return [...stretches, ...marks.filter((mark) => mark.flag).map((mark) => flagAt(brush, mark, marks))].sort(
    (a, b) => a[0] - b[0],
  );
}

/** A flag stands after its mark and those right beside it, or before them where it would leave the canvas. */
function flagAt(brush: Brush, mark: Placed, marks: Placed[]): [number, number] {
  const width = brush.measure(mark.flag) + 12;
  const near = (from: number, to: number) => marks.filter(({ x }) => x >= from && x <= to).map(({ x }) => x);
  const after = Math.max(...near(mark.x, mark.x + width + APART)) + 11;
  const left =
    after + width < brush.scale.width ? after : Math.min(...near(mark.x - width - APART, mark.x)) - 11 - width;
  return [left, left + width];
}

export function drawMarks(brush: Brush, row: Row, marks: Placed[]): void {
  const middle = row.y + row.height / 2;
  for (const mark of marks) {
    if (mark.flag) brush.flag(mark.flag, mark.colour, ...flagAt(brush, mark, marks), middle);
    brush.token(mark.shape, mark.colour, mark.x, middle, mark.shape === "diamond" ? 8 : 7, mark.sign);
  }
}
