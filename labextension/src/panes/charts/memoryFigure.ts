// A dry run's memory as a stacked chart, with the size of the GPU across it.

import { PART_KEYS, PARTS, type Place, pointsOf } from "../../model/memory";
import type { Rank } from "../../model/rank";
import { bytesText } from "../../model/text/formatting";
import type { Colour } from "../../timeline/palette";
import type { Parts } from "../../trace/schema";
import { BYTES, type Draw } from "./figure";
import { runX } from "./runAxis";

export const COLOURS: Record<keyof Parts, Colour> = {
  parameters: "soft",
  optimizer: "flight",
  gradients: "prefetch",
  buffers: "faint",
  activations: "accent",
  gathered: "gathered",
};
/** A GPU that is larger than the peak by more would flatten the chart. */
const MOST_ROOM = 3;

export function memoryFigure(place: Place): Draw {
  return (store, palette) => {
    const [rank, { memory }] = [store.rank.value as Rank, store.trace.document.verdict];
    const points = pointsOf(memory?.samples ?? [], rank, place);
    const x = points.map(({ position }) => runX(store, rank, position));
    const data: object[] = PART_KEYS.filter((key) => points.some(({ parts }) => parts[key])).map((key) => ({
      name: PARTS[key],
      x,
      y: points.map(({ parts }) => parts[key]),
      customdata: points.map(({ position }) => [rank.number, position]),
      hoverinfo: "none",
      showlegend: false,
      stackgroup: "memory",
      fillcolor: palette[COLOURS[key]],
      mode: "lines",
      line: { shape: "hv", width: 0 },
    }));
    const empty = data.length ? undefined : `Nothing was kept on the ${place}.`;
    const limit = place === "device" && memory?.gpu_memory;
    if (limit && limit < memory.peak_bytes * MOST_ROOM) {
      const line = { dash: "dash", width: 1.5, color: palette.error };
      const name = `a GPU of ${bytesText(limit)}`;
      data.push({ name, x: [x[0], x.at(-1)], y: [limit, limit], mode: "lines", hoverinfo: "skip", line });
    }
    return { data, layout: { yaxis: BYTES }, alongRun: true, empty };
  };
}
