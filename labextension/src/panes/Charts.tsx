// The Charts tab. plotly.js is large, so the host loads it only when this tab is first opened.
import { useSignal, useSignalEffect } from "@preact/signals";
import { useContext, useEffect, useRef } from "preact/hooks";
import { loadPlotly, type Plotly } from "../hosts/plotly";
import { readPalette } from "../timeline/palette";
import { CHARTS, type ChartName, figureOf } from "./chartFigures";
import { ViewerContext } from "./context";
import { Prose } from "./controls/Prose";
import { useViewport } from "./viewport";

const WITHOUT_PLOTLY =
  "This output leaves plotly.js out, to keep the notebook small. In Python, `trace.charts.resident()`, " +
  "`.gathered()` and `.waiting()` give the same charts; so do `trace.widget()` and the HTML report.";

export function Charts() {
  const { store, host, dark } = useContext(ViewerContext);
  const name = useSignal<ChartName>("resident");
  const plotly = useSignal<Plotly | null>(null);
  const message = useSignal("Loading the charts…");
  const frame = useRef<HTMLDivElement>(null);
  const chart = useRef<HTMLDivElement>(null);
  const viewport = useViewport(frame);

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
    void dark.value;
    const { width, height } = viewport.value;
    if (!plotly.value || !chart.current || !width) return;
    const { data, layout, empty } = store.rank.value
      ? figureOf(name.value, store, readPalette(chart.current))
      : { data: [], layout: {}, empty: "No rank recorded an event." };
    message.value = empty ?? "";
    plotly.value
      .newPlot(chart.current, data, { ...layout, width, height }, { displayModeBar: false, showTips: false })
      .then((plot) =>
        plot.on("plotly_click", ({ points: [{ customdata }] }) => {
          if (Array.isArray(customdata)) store.jump({ rank: customdata[0], position: customdata[1] });
          else if (customdata) store.select(store.trace.nodeNamed(customdata) ?? null);
        }),
      );
  });

  return (
    <div class="charts">
      <span class="segments">
        {Object.entries(CHARTS).map(([key, title]) => (
          <button
            type="button"
            key={key}
            aria-pressed={name.value === key}
            onClick={() => (name.value = key as ChartName)}
          >
            {title}
          </button>
        ))}
      </span>
      <div class="figure" ref={frame}>
        <div class="chart" ref={chart} />
        {message.value && (
          <p class="empty">
            <Prose text={message.value} />
          </p>
        )}
      </div>
    </div>
  );
}
