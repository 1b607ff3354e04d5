// The points that findings, their places and rare facts put on the timeline.
import type { Lane } from "../model/lanes";
import type { Rank } from "../model/rank";
import { differenceText } from "../model/text/difference";
import type { Store } from "../store";
import type { Finding, Moment, Severity } from "../trace/schema";
import type { Painter } from "./painter";
import type { Colour } from "./palette";
import { type Row, soleWeightOf } from "./rows";
import type { Scale } from "./scale";

interface Mark {
  moment: Moment;
  rank: Rank;
  shape: "circle" | "diamond" | "triangle";
  colour: Colour;
  sign: string;
  /** Written beside it. */
  label: string;
  /** For the tooltip; empty where the event's own sentence says it all. */
  text: string;
  /** For the tooltip, in place of the event's own sentence. */
  detail?: string;
  /** The index of the finding that a click selects, or -1. */
  finding: number;
  /** The weight that its event is about, or -1. */
  weight: number;
}

const MAX_FACTS = 200;
const MIN_GAP_PIXELS = 15;
const SEVERITIES: Record<Severity, Pick<Mark, "shape" | "colour" | "sign">> = {
  error: { shape: "circle", colour: "error", sign: "×" },
  warning: { shape: "triangle", colour: "warning", sign: "!" },
  note: { shape: "circle", colour: "note", sign: "i" },
};

/** The places of a finding that can be jumped to, in the order in which they are numbered. */
export function numberedPlaces(finding: Finding | undefined) {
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
      label: "",
      text: "",
      finding: -1,
      weight,
      ...rest,
    });
  };
  const at = (position: number) => [{ rank: shown.number, position }];
  for (const position of shown.facts.slice(-MAX_FACTS)) {
    const { type } = shown.detail(position);
    if (type === "Skipped") add(at(position), { sign: "…" });
    else add(at(position), { shape: "diamond", sign: "!", colour: type === "Raised" ? "error" : "soft" });
  }
  const { divergesAt, divergesOn } = lane;
  if (divergesAt >= 0 && divergesAt < divergesOn.count) {
    const moment = { rank: divergesOn.number, position: divergesAt };
    add([moment], {
      colour: "warning",
      sign: "≠",
      text: "From here on, the ranks do different things.",
      weight: -1,
    });
  }
  const selected = store.finding.value;
  const mark = (finding: Finding, index: number, label: string) => {
    const moments = [...finding.sides.map((side) => side.moment), ...finding.moments];
    const style = Object.hasOwn(SEVERITIES, finding.severity) ? SEVERITIES[finding.severity] : SEVERITIES.note;
    add(finding.moments.length ? moments.reverse() : moments, { ...style, label, text: finding.title, finding: index });
  };
  store.trace.findings.forEach((finding, index) => {
    if (finding !== selected) mark(finding, index, "");
  });
  numberedPlaces(selected).forEach((place, index) => {
    add([place.moment], { colour: "accent", sign: `${index + 1}`, text: `${place.label} ${place.text}` });
  });
  const difference = store.trace.document.about.verification?.first;
  add([store.trace.firstDifference ?? null], {
    colour: "prefetch",
    sign: "Δ",
    text: `The first difference from ${difference?.on_one_rank ? "one rank" : "the unsharded run"}.`,
    detail: difference ? differenceText(difference) : undefined,
  });
  if (selected) mark(selected, store.findingIndex.value, selected.kind);
  return marks;
}

export type PlacedMark = Mark & { x: number };

/** Sets marks that would cover each other side by side, in their true order. A covered fact is left out. */
function spreadOut(scale: Scale, marks: Mark[]): PlacedMark[] {
  const placed: PlacedMark[] = [];
  for (const mark of marks.toReversed()) {
    const exact = scale.pixelOf(mark.rank, mark.moment.position);
    if (exact < -8 || exact > scale.width + 8) continue;
    const covering = (x: number) => placed.find((other) => Math.abs(other.x - x) < MIN_GAP_PIXELS);
    const first = covering(exact);
    const direction = first && exact < scale.pixelOf(first.rank, first.moment.position) ? -1 : 1;
    let x = exact;
    for (let other = first; other && mark.text && Math.abs(x - exact) < 3 * MIN_GAP_PIXELS; other = covering(x)) {
      x = other.x + direction * (MIN_GAP_PIXELS + 0.5);
    }
    if (!covering(x)) placed.push({ ...mark, x });
  }
  return placed;
}

/** A mark stands in its weight's row where that is in view, and otherwise in the head of its lane. */
export function placeMarks(store: Store, scale: Scale, rows: Row[]): Map<Row, PlacedMark[]> {
  const placed = new Map<Row, PlacedMark[]>();
  for (const head of rows.filter((row) => row.kind === "head")) {
    const own = rows.filter((row) => row.lane === head.lane);
    const covered = own.reduce((bottom, row) => (row.node ? bottom : Math.max(bottom, row.y + row.height)), 0);
    const weights = own.filter((row) => soleWeightOf(store.trace, row) >= 0 && row.y >= covered - 4);
    const marks = marksOf(store, head.lane, head.rank);
    const rowOf = (mark: Mark) => weights.find((row) => soleWeightOf(store.trace, row) === mark.weight) ?? head;
    for (const row of new Set(marks.map(rowOf)))
      placed.set(
        row,
        spreadOut(
          scale,
          marks.filter((mark) => rowOf(mark) === row),
        ),
      );
  }
  return placed;
}

/** Gives the pixel ranges that the marks cover, from left to right, for captions to keep clear of. */
export function rangesCoveredBy(painter: Painter, marks: PlacedMark[]): [number, number][] {
  const ranges = marks.map(({ x }): [number, number] => [x - 6, x + 6]);
  return [...ranges, ...marks.filter((mark) => mark.label).map((mark) => labelRange(painter, mark, marks))].sort(
    (a, b) => a[0] - b[0],
  );
}

/** A label stands after its mark and those right beside it, or before them where it would leave the canvas. */
function labelRange(painter: Painter, mark: PlacedMark, marks: PlacedMark[]): [number, number] {
  const width = painter.measure(mark.label) + 12;
  const near = (from: number, to: number) => marks.filter(({ x }) => x >= from && x <= to).map(({ x }) => x);
  const after = Math.max(...near(mark.x, mark.x + width + MIN_GAP_PIXELS)) + 11;
  const left =
    after + width < painter.scale.width
      ? after
      : Math.min(...near(mark.x - width - MIN_GAP_PIXELS, mark.x)) - 11 - width;
  return [left, left + width];
}

export function drawMarks(painter: Painter, row: Row, marks: PlacedMark[]): void {
  const middle = row.y + row.height / 2;
  for (const mark of marks) {
    if (mark.label) painter.label(mark.label, mark.colour, ...labelRange(painter, mark, marks), middle);
    painter.marker(mark.shape, mark.colour, mark.x, middle, mark.shape === "diamond" ? 8 : 7, mark.sign);
  }
}
