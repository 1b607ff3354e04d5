// The learning rate by step as lines, and the size of each measured update as points on an axis of their own.
import type { Rank } from "../../model/rank";
import { stepSeries } from "../../model/stepSizes";
import { axisTitle, type Draw } from "./figure";

const AXIS = { rangemode: "tozero", tickformat: ".2~e", hoverformat: ".3~e", automargin: true };
const FEW_STEPS = 12;

export const stepSizeFigure: Draw = (store) => {
  const rank = store.rank.value as Rank;
  const series = stepSeries(rank);
  const data = series.map(({ name, isRate, steps, values, positions }) => ({
    name,
    x: steps,
    y: values,
    customdata: positions.map((position) => [rank.number, position]),
    ...(isRate
      ? { mode: steps.length > 1 ? "lines" : "markers", line: { width: 1.5 } }
      : { mode: "markers", marker: { size: 6, symbol: "diamond" }, yaxis: "y2" }),
  }));
  const isShort = series.every(({ steps }) => (steps.at(-1) ?? 0) < FEW_STEPS);
  return {
    data,
    layout: {
      xaxis: { title: axisTitle("step"), ...(isShort && { dtick: 1 }) },
      yaxis: { ...AXIS, title: axisTitle("learning rate") },
      yaxis2: {
        ...AXIS,
        title: axisTitle("update / weights"),
        overlaying: "y",
        side: "right",
        showgrid: false,
        tickmode: "auto",
      },
      legend: { orientation: "h", x: 0, y: 1, yref: "container", yanchor: "top", font: { size: 10 } },
    },
    note: series.some(({ isRate }) => !isRate)
      ? `An update's size is the norm of the change over that of the weights, in a sample on rank ${rank.number}.`
      : undefined,
    empty: data.length ? undefined : `Rank ${rank.number} recorded no step of a torch optimizer.`,
  };
};
