// The points that findings, their stories and rare facts put on the timeline.
import type { Lane } from "../model/lanes";
import type { Rank } from "../model/rank";
import type { Store } from "../store";
import type { Finding, Moment, Severity } from "../trace/schema";
import type { Brush, Colour } from "./brush";
import type { Row } from "./rows";

export interface Mark {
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
  weights: number[];
}

const MOST_FACTS = 200;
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
export function marksOf(store: Store, lane: Lane, shown: Rank): Mark[] {
  const marks: Mark[] = [];
  const add = (moments: (Moment | null)[], rest: Partial<Mark>) => {
    const own = moments.filter((one) => lane.ranks.some((rank) => rank.number === one?.rank)) as Moment[];
    const moment = own.find((one) => one.rank === shown.number) ?? own[0];
    if (!moment) return;
    const rank = store.trace.rank(moment.rank) as Rank;
    const weights = [rank.weightAt(moment.position)];
    marks.push({
      moment,
      rank,
      shape: "circle",
      colour: "soft",
      sign: "",
      flag: "",
      text: "",
      finding: -1,
      weights,
      ...rest,
    });
  };
  const at = (position: number) => [{ rank: shown.number, position }];
  for (const position of shown.facts.slice(-MOST_FACTS)) {
    const { type } = shown.detail(position);
    if (type === "Skipped") add(at(position), { sign: "…" });
    else add(at(position), { shape: "diamond", sign: "!", colour: type === "Raised" ? "error" : "soft" });
  }
  if (lane.partsAt >= 0 && lane.partsAt < shown.count) {
    add(at(lane.partsAt), {
      colour: "warning",
      sign: "≠",
      text: "From here on, the ranks do different things.",
      weights: [],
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

/** Those that belong in a row: all in a lane's head, and a weight's own in its row. */
export function marksIn(row: Row, marks: Mark[]): Mark[] {
  const weight = row.node?.weight ?? -1;
  return row.kind === "head" ? marks : weight < 0 ? [] : marks.filter((mark) => mark.weights.includes(weight));
}

export function drawMarks(brush: Brush, row: Row, marks: Mark[], flags: boolean): void {
  const middle = row.y + row.height / 2;
  for (const mark of marks) {
    const x = brush.scale.place(mark.rank, mark.moment.position);
    if (x < -8 || x > brush.scale.width + 8) continue;
    if (mark.flag && flags) brush.flag(mark.flag, mark.colour, x, middle);
    brush.token(mark.shape, mark.colour, x, middle, mark.shape === "diamond" ? 8 : 7, mark.sign);
  }
}
