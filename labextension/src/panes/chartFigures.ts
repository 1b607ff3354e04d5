// The three charts as plotly figures.
import { downsample, gatheredByModule, waitingByStep } from "../model/chartData";
import { ranksText } from "../model/formatting";
import type { Rank } from "../model/rank";
import type { Store } from "../store";
import type { Palette } from "../timeline/palette";

export const CHARTS = { resident: "Resident bytes", gathered: "Gathered by module", waiting: "Waiting for gathers" };
export type ChartName = keyof typeof CHARTS;

export interface Figure {
  data: object[];
  layout: Record<string, object | string | boolean>;
  /** Why there is nothing to draw. */
  empty?: string;
}

const MAX_RANKS = 16;
const MAX_BARS = 60;
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const HATCHES = ["", "/", ".", "x", "\\"];
const BYTES = { tickformat: "~s", ticksuffix: "B", hoverformat: ".3~s", rangemode: "tozero" };

/** plotly reads tags and entities in its labels. */
function escapeLabel(text: string): string {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function axisTitle(text: string): object {
  return { text, font: { size: 11 }, standoff: 6 };
}

function resident(store: Store, palette: Palette): Figure {
  const axis = store.axis.value;
  const unit = axis.mode === "time" ? 1e6 : 1;
  const data: object[] = store.lanes.value.slice(0, MAX_RANKS).map(({ ranks }, index) => {
    const { positions, values } = ranks[0].resident;
    const kept = downsample(values);
    return {
      name: ranksText(ranks.map((rank) => rank.number)),
      x: [...kept.map((at) => axis.at(ranks[0], positions[at]) / unit), axis.end / unit],
      y: [...kept.map((at) => values[at]), values.at(-1)],
      customdata: kept.map((at) => [ranks[0].number, positions[at]]),
      mode: "lines",
      line: { shape: "hv", width: 1.5, dash: DASHES[index % DASHES.length] },
    };
  });
  const { unshardedBytes } = store.trace;
  const line = { dash: "dot", width: 1.5, color: palette.soft };
  data.push({
    name: "unsharded size",
    x: [axis.start / unit, axis.end / unit],
    y: [unshardedBytes, unshardedBytes],
    mode: "lines",
    line,
  });
  const title = axisTitle(axis.mode === "time" ? "seconds" : "event order");
  return {
    data,
    layout: { xaxis: { title }, yaxis: BYTES },
    empty: unshardedBytes ? undefined : "The run has no weights.",
  };
}

function gathered(store: Store): Figure {
  const rank = store.rank.value as Rank;
  const totals = gatheredByModule(store.trace, rank).reverse();
  const [names, x] = [totals.map(([name]) => name), totals.map(([, bytes]) => bytes)];
  return {
    data: [{ type: "bar", orientation: "h", name: "", x, y: names.map(escapeLabel), customdata: names }],
    layout: {
      xaxis: { ...BYTES, title: axisTitle(`gathered on rank ${rank.number}, over the recorded steps`) },
      yaxis: { type: "category", dtick: 1, tickfont: { size: totals.length > 10 ? 9 : 11 } },
      showlegend: false,
    },
    empty: totals.length ? undefined : `Rank ${rank.number} gathered nothing.`,
  };
}

function waiting(store: Store): Figure {
  const ranks = store.trace.ranks.slice(0, MAX_RANKS);
  const totals = ranks.map(waitingByStep);
  const points = totals.reduce((sum, steps) => sum + steps.size, 0);
  const data = totals.map((steps, index) => ({
    name: `rank ${ranks[index].number}`,
    x: [...steps.keys()],
    y: [...steps.values()].map((microseconds) => microseconds / 1000),
    ...(points > MAX_BARS
      ? { mode: "lines", line: { width: 1.5, dash: DASHES[index % DASHES.length] } }
      : { type: "bar", marker: { pattern: { shape: HATCHES[index % HATCHES.length], fillmode: "overlay" } } }),
  }));
  return {
    data,
    layout: {
      xaxis: { title: axisTitle("step"), ...(points <= MAX_BARS && { type: "category" }) },
      yaxis: { ticksuffix: " ms", rangemode: "tozero" },
    },
    empty: points ? undefined : "No rank waited for a gather.",
  };
}

export function figureOf(name: ChartName, store: Store, palette: Palette): Figure {
  const figure = { resident, gathered, waiting }[name](store, palette);
  const axis = { gridcolor: palette.line, zerolinecolor: palette.line, automargin: true, ticklabelstandoff: 4 };
  figure.layout = {
    margin: { l: 8, r: 12, t: 8, b: 8 },
    font: { family: palette.font, size: 11, color: palette.soft },
    paper_bgcolor: palette.page,
    plot_bgcolor: palette.page,
    colorway: [palette.gathered, palette.accent, palette.flight, palette.prefetch, palette.error, palette.soft],
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    showlegend: true,
    ...figure.layout,
    xaxis: { ...axis, ...(figure.layout.xaxis as object) },
    yaxis: { ...axis, ...(figure.layout.yaxis as object) },
  };
  return figure;
}
