// Paints the timeline's three canvases: the overview, the ruler and the rows.

import { durationText, numberText } from "../model/text/formatting";
import type { Store } from "../store";
import { drawGaps } from "./gaps";
import { drawMarks, type PlacedMark, rangesCoveredBy } from "./marks";
import type { Painter } from "./painter";
import type { Row } from "./rows";
import { drawPhases, drawTrack } from "./tracks";

function drawCursor(painter: Painter, store: Store, top: number, height: number): void {
  const x = painter.scale.pixel(store.cursorX.value);
  if (store.rank.value && x <= painter.scale.width) painter.box("accent", x - 1, x + 1, top, height);
}

export function paintRows(painter: Painter, store: Store, rows: Row[], marks: Map<Row, PlacedMark[]>): void {
  const { width } = painter.scale;

  for (const row of rows) {
    const own = marks.get(row) ?? [];
    painter.box(row.selected ? "picked" : row.kind === "head" ? "raised" : "page", 0, width, row.y, row.height);
    if (row.kind === "head" && row.y > 0) painter.box("line", 0, width, row.y, 1);
    if (row.kind === "weights") painter.box("line", 0, width, row.y + row.height - 1, 1);
    painter.covered = rangesCoveredBy(painter, own);
    drawTrack(painter, store.trace, row);
    drawGaps(painter, row.rank, row.y, row.height, row.kind === "head");
    drawCursor(painter, store, row.y, row.height);
    drawMarks(painter, row, own);
  }
  painter.flush();
}

export function paintRuler(painter: Painter, store: Store): void {
  const { scale, height } = painter;
  const rank = store.rank.value;
  const rough = Math.max(scale.perPixel * 90, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const spacing = power * ([1, 2, 5, 10].find((multiple) => multiple * power >= rough) ?? 10);
  const tick = (x: number, text: string) => {
    painter.box("faint", x, x + 1, height - 6, 6);
    painter.caption(() => [text], "soft", x - 1, x < 0 ? 0 : x + 200, height / 2 - 1);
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
      position < rank.count && scale.pixelOf(rank, position) < scale.width;
      position += spacing
    ) {
      tick(scale.pixelOf(rank, position), numberText(position));
    }
  }
  painter.box("line", 0, scale.width, height - 1, 1);
  drawCursor(painter, store, height - 8, 8);
  if (rank) painter.marker("diamond", "accent", scale.pixel(store.cursorX.value), height - 6, 5);
  painter.flush();
}

/** The whole run. It changes rarely; the window and the cursor are elements laid over it. */
export function paintOverview(painter: Painter, store: Store): void {
  const { height, scale } = painter;
  const rank = store.rank.value;
  if (!rank) return;
  painter.area(rank, rank.resident, rank.resident.peak, 3, height - 10);
  drawPhases(painter, rank, height - 6, 6, false);
  drawGaps(painter, rank, 0, height, false);
  painter.flush();
  const { firstDifference } = store.trace;
  const differing = firstDifference && store.trace.rank(firstDifference.rank);
  if (differing) painter.marker("circle", "prefetch", scale.pixelOf(differing, firstDifference.position), 8, 4);
  for (const { moments, severity } of store.trace.findings.toReversed()) {
    const own = moments[0] && store.trace.rank(moments[0].rank);
    if (!own || severity === "note") continue;
    const [shape, colour] = severity === "error" ? (["circle", "error"] as const) : (["triangle", "warning"] as const);
    painter.marker(shape, colour, scale.pixelOf(own, moments[0].position), 8, 4);
  }
}
