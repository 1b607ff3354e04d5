// Paints the timeline's three canvases: the overview, the ruler and the rows.

import { durationText, numberText } from "../model/formatting";
import type { Store } from "../store";
import { coveredBy, drawMarks, type Placed } from "./marks";
import type { Brush } from "./painter";
import type { Row } from "./rows";
import { phases, track } from "./tracks";

function cursor(brush: Brush, store: Store, top: number, height: number): void {
  const x = brush.scale.pixel(store.x.value);
  if (store.rank.value && x <= brush.scale.width) brush.box("accent", x - 1, x + 1, top, height);
}

export function paintRows(brush: Brush, store: Store, rows: Row[], marks: Map<Row, Placed[]>): void {
  const { width } = brush.scale;

  for (const row of rows) {
    const own = marks.get(row) ?? [];
    brush.box(row.picked ? "picked" : row.kind === "head" ? "raised" : "page", 0, width, row.y, row.height);
    if (row.kind === "head" && row.y > 0) brush.box("line", 0, width, row.y, 1);
    if (row.kind === "weights") brush.box("line", 0, width, row.y + row.height - 1, 1);
    brush.covered = coveredBy(brush, own);
    track(brush, store.trace, row);
    cursor(brush, store, row.y, row.height);
    drawMarks(brush, row, own);
  }
  brush.flush();
}

export function paintRuler(brush: Brush, store: Store): void {
  const { scale, height } = brush;
  const rank = store.rank.value;
  const rough = Math.max(scale.perPixel * 90, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const spacing = power * ([1, 2, 5, 10].find((multiple) => multiple * power >= rough) ?? 10);
  const tick = (x: number, text: string) => {
    brush.box("faint", x, x + 1, height - 6, 6);
    brush.caption(() => [text], "soft", x - 1, x < 0 ? 0 : x + 200, height / 2 - 1);
  };
  if (scale.axis.mode === "time") {
    const digits = Math.max(6 - Math.floor(Math.log10(spacing)), 0);
    for (let time = Math.max(Math.ceil(scale.from / spacing), 0) * spacing, n = 0; n < 60; time += spacing, n++) {
      tick(scale.pixel(time), spacing < 1e3 && time < 1e3 ? durationText(time) : `${(time / 1e6).toFixed(digits)} s`);
    }
  } else if (rank) {
    const first = Math.ceil(Math.max(scale.axis.before(rank, scale.from), 0) / spacing) * spacing;
    for (
      let position = first;
      position < rank.count && scale.place(rank, position) < scale.width;
      position += spacing
    ) {
      tick(scale.place(rank, position), numberText(position));
    }
  }
  brush.box("line", 0, scale.width, height - 1, 1);
  cursor(brush, store, height - 8, 8);
  if (rank) brush.token("diamond", "accent", scale.pixel(store.x.value), height - 6, 5);
  brush.flush();
}

/** The whole run. It changes rarely; the window and the cursor are elements laid over it. */
export function paintOverview(brush: Brush, store: Store): void {
  const { height, scale } = brush;
  const rank = store.rank.value;
  if (!rank) return;
  brush.area(rank, rank.resident, rank.resident.peak, 3, height - 10);
  phases(brush, rank, height - 6, 6, false);
  brush.flush();
  for (const { moments, severity } of store.trace.findings.toReversed()) {
    const own = moments[0] && store.trace.rank(moments[0].rank);
    if (!own || severity === "note") continue;
    const [shape, colour] = severity === "error" ? (["circle", "error"] as const) : (["triangle", "warning"] as const);
    brush.token(shape, colour, scale.place(own, moments[0].position), 8, 4);
  }
}
