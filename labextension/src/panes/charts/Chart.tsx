// One plotly figure, with the viewer's cursor on it if it follows the run. plotly.js is loaded when the first is shown.
import { useComputed, useSignal, useSignalEffect } from "@preact/signals";
import { useContext, useEffect, useRef } from "preact/hooks";
import { loadPlotly, type Plot, type Plotly } from "../../hosts/plotly";
import { readPalette } from "../../timeline/palette";
import { useStore, ViewerContext } from "../context";
import { Prose } from "../controls/Prose";
import { useViewport } from "../viewport";
import { type Figure, themed } from "./figure";
import type { Choice } from "./figures";
import { MemoryReadout } from "./MemoryReadout";
import { alongRun, runX } from "./runAxis";

const WITHOUT_PLOTLY =
  "This output leaves plotly.js out, to keep the notebook small. In Python, `trace.charts.resident()`, " +
  "`.gathered()` and `.waiting()` give the same charts; so do `trace.widget()` and the HTML report.";
const LOWEST = 110;

/** Where plotly drew the data, and the range of x that it shows there. */
interface PlotArea {
  left: number;
  top: number;
  width: number;
  height: number;
  range: [number, number];
}

function areaOf(plot: Plot): PlotArea | null {
  const inner = plot.querySelector(".nsewdrag")?.getBoundingClientRect();
  if (!inner) return null;
  const outer = plot.getBoundingClientRect();
  const { width, height } = inner;
  return { left: inner.left - outer.left, top: inner.top - outer.top, width, height, range: plot.layout.xaxis.range };
}

/** An element over the figure, so that stepping draws no chart again. */
function ChartCursor({ area: { left, top, width, height, range } }: { area: PlotArea }) {
  const store = useStore();
  const rank = store.rank.value;
  const share = rank ? (runX(store, rank, store.cursor.value.position) - range[0]) / (range[1] - range[0]) : -1;
  if (!(share >= 0 && share <= 1)) return null;
  return (
    <div class="chart-cursor" style={{ left: `${left + share * width}px`, top: `${top}px`, height: `${height}px` }} />
  );
}

export function Chart({ draw, place }: Choice) {
  const { store, host, dark } = useContext(ViewerContext);
  const plotly = useSignal<Plotly | null>(null);
  const message = useSignal("Loading the charts…");
  const note = useSignal("");
  const area = useSignal<PlotArea | null>(null);
  const frame = useRef<HTMLDivElement>(null);
  const chart = useRef<HTMLDivElement>(null);
  const viewport = useViewport(frame);
  const size = useComputed(() => `${viewport.value.width} ${viewport.value.height}`);

  useEffect(() => {
    const element = chart.current as HTMLElement;
    if (!host.plotly) message.value = WITHOUT_PLOTLY;
    else
      loadPlotly(host.plotly).then(
        (loaded) => (plotly.value = loaded),
        (error) => (message.value = `plotly.js did not load: ${error.message}`),
      );
    return () => plotly.value?.purge(element);
  }, [host, message, plotly]);

  useSignalEffect(() => {
    void [dark.value, size.value];
    const { width, height } = viewport.peek();
    if (!plotly.value || !chart.current || !width) return;
    const palette = readPalette(chart.current);
    const figure: Figure = store.rank.value
      ? draw(store, palette)
      : { data: [], layout: {}, empty: "No rank recorded an event." };
    message.value = figure.empty ?? "";
    note.value = figure.note ?? "";
    const own = figure.alongRun ? alongRun(figure.layout, store, palette, width) : figure.layout;
    const layout = themed(own, palette, width < 2.5 * height);
    const box = { width, height: Math.max(height, figure.height ?? LOWEST) };
    plotly.value
      .newPlot(chart.current, figure.data, { ...layout, ...box }, { displayModeBar: false, showTips: false })
      .then((plot) => {
        const measure = () => (area.value = figure.alongRun ? areaOf(plot) : null);
        measure();
        plot.on("plotly_afterplot", measure);
        plot.on("plotly_click", ({ points }) => {
          const onRank = points.find(({ customdata }) => customdata?.[0] === store.cursor.value.rank);
          const { customdata } = onRank ?? points.find((point) => point.customdata) ?? {};
          if (Array.isArray(customdata)) store.jump({ rank: customdata[0], position: customdata[1] });
          else if (customdata) store.select(store.trace.nodeNamed(customdata) ?? null);
        });
      });
  });

  return (
    <div class="figure">
      <div class="drawing" ref={frame}>
        <div class="chart" ref={chart} />
        {area.value && <ChartCursor area={area.value} />}
        {message.value && (
          <p class="empty">
            <Prose text={message.value} />
          </p>
        )}
      </div>
      {place && <MemoryReadout place={place} />}
      {note.value && <p class="caption soft">{note.value}</p>}
    </div>
  );
}
