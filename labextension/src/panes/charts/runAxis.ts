// The x axis of a chart that follows the run: a rank's own event numbers, or seconds, with the steps marked.
import type { Rank } from "../../model/rank";
import { gapText } from "../../model/text/formatting";
import type { Store } from "../../store";
import type { Palette } from "../../timeline/palette";
import type { Skipped } from "../../trace/schema";
import { axisTitle, type Figure } from "./figure";

/** The least room for a step's label, with the width of the axis labels and the legend taken into account. */
const PIXELS_PER_STEP = 75;

export function runX(store: Store, rank: Rank, position: number): number {
  return store.mode.value === "time" ? rank.events.time[position] / 1e6 : position;
}

/** The first event of each step, after the set-up. */
export function stepStarts(rank: Rank): { step: number; position: number }[] {
  const starts = new Map<number, number>();
  for (const position of rank.phases) {
    const { step, phase } = rank.stepAt(position);
    if (phase !== "setup" && phase !== "between" && !starts.has(step)) starts.set(step, position);
  }
  return [...starts].map(([step, position]) => ({ step, position }));
}

export function alongRun(layout: Figure["layout"], store: Store, palette: Palette, width: number): Figure["layout"] {
  const rank = store.rank.value as Rank;
  const gap = ((runX(store, rank, rank.count - 1) - runX(store, rank, 0)) * PIXELS_PER_STEP) / width;
  const marks: { x: number; text: string }[] = [];
  for (const { step, position } of stepStarts(rank)) {
    const x = runX(store, rank, position);
    if (x - (marks.at(-1)?.x ?? -Infinity) >= gap) marks.push({ x, text: `step ${step}` });
  }
  const line = { width: 1, color: palette.faint };
  const label = { y: 1, yref: "paper", xanchor: "left", yanchor: "bottom", showarrow: false, font: { size: 10 } };
  const covers = rank.gaps.map((position) => {
    const [x0, x1] = [position, Math.min(position + 1, rank.count - 1)].map((at) => runX(store, rank, at));
    const text = x1 - x0 > 2 * gap ? gapText(rank.detail<Skipped>(position)) : "";
    const look = { fillcolor: palette["wait-wash"], line: { width: 0 }, label: { text } };
    return { type: "rect", x0, x1, y0: 0, y1: 1, yref: "paper", ...look };
  });
  const timed = store.mode.value === "time";
  return {
    ...layout,
    margin: { l: 8, r: 12, t: 18, b: 8 },
    hovermode: "x",
    hoverdistance: -1,
    xaxis: {
      title: axisTitle(timed ? "seconds" : "event number"),
      showgrid: false,
      ...(!timed && { tickformat: ",d" }),
    },
    shapes: [
      ...marks.map(({ x }) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", layer: "below", line })),
      ...covers,
    ],
    annotations: marks.map((mark) => ({ ...label, ...mark })),
  };
}
