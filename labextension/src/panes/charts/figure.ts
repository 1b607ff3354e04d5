// What a chart is made from, and the parts that all figures share.
import type { Store } from "../../store";
import type { Palette } from "../../timeline/palette";

export interface Figure {
  /** plotly's traces. A point's `customdata` is what a click selects: `[rank, position]`, or a module's name. */
  data: object[];
  layout: Record<string, object | string | boolean | number>;
  /** Its x comes from `runX`, so it gets that axis, the steps' marks and the cursor. */
  alongRun?: boolean;
  /** The least height at which its labels stay apart. A lower pane scrolls. */
  height?: number;
  /** A sentence below it. */
  note?: string;
  /** Why there is nothing to draw. */
  empty?: string;
}

/** It is drawn again whenever a signal that it read changes, so it should not read the cursor. */
export type Draw = (store: Store, palette: Palette) => Figure;

export const BYTES = { tickformat: "~s", ticksuffix: "B", hoverformat: ".3~s", rangemode: "tozero" };

/** plotly reads tags and entities in its labels. */
export function escapeLabel(text: string): string {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

export function axisTitle(text: string): object {
  return { text, font: { size: 11 }, standoff: 4 };
}

export function themed(layout: Figure["layout"], palette: Palette, tall: boolean): object {
  // Beside a figure that is tall and narrow, a legend would leave it no width.
  const above = { orientation: "h", x: 0, y: 1, yref: "container", yanchor: "top" };
  const axis = { gridcolor: palette.line, zerolinecolor: palette.line, automargin: true, ticklabelstandoff: 4 };
  return {
    margin: { l: 8, r: 12, t: 8, b: 8 },
    font: { family: palette.font, size: 11, color: palette.soft },
    paper_bgcolor: palette.page,
    plot_bgcolor: palette.page,
    colorway: [palette.gathered, palette.accent, palette.flight, palette.prefetch, palette.error, palette.soft],
    legend: { font: { size: 10 }, itemwidth: 30, tracegroupgap: 0, ...(tall && above) },
    showlegend: true,
    ...layout,
    xaxis: { ...axis, ...(layout.xaxis as object) },
    yaxis: { ...axis, ...(layout.yaxis as object) },
  };
}
