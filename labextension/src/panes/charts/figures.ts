// The charts on offer, as plotly figures.
import { downsample, gatheredByModule, SETUP, waitingByStep } from "../../model/chartData";
import type { Place } from "../../model/memory";
import type { Rank } from "../../model/rank";
import { durationText, ranksText } from "../../model/text/formatting";
import type { Store } from "../../store";
import type { Palette } from "../../timeline/palette";
import { axisTitle, BYTES, type Draw, escapeLabel, type Figure } from "./figure";
import { memoryFigure } from "./memoryFigure";
import { runX } from "./runAxis";
import { stepSizeFigure } from "./stepSizeFigure";

const MAX_RANKS = 16;
const MAX_BARS = 60;
const BAR_PIXELS = 15;
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const HATCHES = ["", "/", ".", "x", "\\"];
const NO_WAITS_WHEN_DRY = "A dry run sends nothing, so it cannot tell how long a rank would wait.";
const ABOVE_UNSHARDED =
  "A rank keeps its shard beside each gathered copy, so it can hold more than the unsharded size.";

function resident(store: Store, palette: Palette): Figure {
  const lanes = store.lanes.value.filter(({ ranks }) => ranks[0].count).slice(0, MAX_RANKS);
  const drawn = lanes.map(({ ranks }) => ranks.find((rank) => rank === store.rank.value) ?? ranks[0]);
  const data: object[] = drawn.map((rank, index) => {
    const { positions, values } = rank.resident;
    const kept = downsample(values);
    const events = [...kept.map((at) => positions[at]), rank.count - 1];
    return {
      name: ranksText(lanes[index].ranks.map(({ number }) => number)),
      x: events.map((position) => runX(store, rank, position)),
      y: [...kept.map((at) => values[at]), values.at(-1)],
      customdata: events.map((position) => [rank.number, position]),
      mode: "lines",
      line: { shape: "hv", width: 1.5, dash: DASHES[index % DASHES.length] },
    };
  });
  const { unshardedBytes } = store.trace;
  const ends = drawn.flatMap((rank) => [runX(store, rank, 0), runX(store, rank, rank.count - 1)]);
  data.push({
    name: "unsharded size",
    x: [Math.min(...ends), Math.max(...ends)],
    y: [unshardedBytes, unshardedBytes],
    mode: "lines",
    hoverinfo: "skip",
    line: { dash: "dot", width: 1.5, color: palette.soft },
  });
  return {
    data,
    layout: { yaxis: BYTES },
    alongRun: true,
    note: drawn.some((rank) => rank.resident.peak > unshardedBytes) ? ABOVE_UNSHARDED : undefined,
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
      xaxis: BYTES,
      yaxis: { type: "category", dtick: 1 },
      showlegend: false,
    },
    height: totals.length * BAR_PIXELS + 40,
    note: totals.length ? `On rank ${rank.number}, in the recorded steps. The set-up is not counted.` : undefined,
    empty: totals.length ? undefined : `Rank ${rank.number} gathered nothing in a step.`,
  };
}

function waiting(store: Store): Figure {
  const ranks = store.trace.ranks.slice(0, MAX_RANKS);
  const totals = ranks.map(waitingByStep);
  const inSetup = Math.max(...totals.map((steps) => steps.get(SETUP) ?? 0), 0);
  for (const steps of totals) steps.delete(SETUP);
  const longest = totals.reduce((most, steps) => [...steps.values()].reduce((a, b) => Math.max(a, b), most), 0);
  const [unit, microseconds] = longest < 1e6 ? ["ms", 1e3] : ["s", 1e6];
  const points = totals.reduce((sum, steps) => sum + steps.size, 0);
  const data = totals.map((steps, index) => ({
    name: `rank ${ranks[index].number}`,
    x: [...steps.keys()],
    y: [...steps.values()].map((time) => time / microseconds),
    ...(points > MAX_BARS
      ? { mode: "lines", line: { width: 1.5, dash: DASHES[index % DASHES.length] } }
      : { type: "bar", marker: { pattern: { shape: HATCHES[index % HATCHES.length], fillmode: "overlay" } } }),
  }));
  return {
    data,
    layout: {
      xaxis: { title: axisTitle("step"), ...(points <= MAX_BARS && { type: "category" }) },
      yaxis: { ticksuffix: ` ${unit}`, exponentformat: "none", rangemode: "tozero" },
    },
    note: inSetup ? `Not drawn: a rank waited up to ${durationText(inSetup)} in the set-up.` : undefined,
    empty: points
      ? undefined
      : store.trace.document.about.dry
        ? NO_WAITS_WHEN_DRY
        : "No rank waited for a gather in a step.",
  };
}

export interface Choice {
  title: string;
  draw: Draw;
  /** Whose memory is read out below the chart. */
  place?: Place;
}

export const MEMORY_CHARTS: Record<string, Choice> = {
  device: { title: "GPU memory", draw: memoryFigure("device"), place: "device" },
  host: { title: "Host memory", draw: memoryFigure("host"), place: "host" },
};

export const CHARTS: Record<string, Choice> = {
  resident: { title: "Resident bytes", draw: resident },
  gathered: { title: "Gathered by module", draw: gathered },
  waiting: { title: "Waiting for gathers", draw: waiting },
  updates: { title: "Learning rate and updates", draw: stepSizeFigure },
};
