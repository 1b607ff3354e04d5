// Draws the stretches of a long run whose events were left out.
import type { Rank } from "../model/rank";
import { durationText, gapText } from "../model/text/formatting";
import type { Skipped } from "../trace/schema";
import type { Fill, Painter } from "./painter";
import type { Scale } from "./scale";

const LEFT_OUT: Fill = { colour: "page", hatch: { colour: "line", slant: 1 } };

/** The position of the event that stands for the gap under a pixel. */
export function gapAt(scale: Scale, rank: Rank, pixel: number): number | undefined {
  const position = scale.axis.before(rank, scale.x(pixel));
  return rank.gaps.includes(position) ? position : undefined;
}

/** Covers whatever a row drew there, as nothing is known of it. */
export function drawGaps(painter: Painter, rank: Rank, top: number, height: number, captions: boolean): void {
  const { scale } = painter;
  scale.forEachVisible(rank, rank.gaps, 2, (index, left) => {
    const position = rank.gaps[index];
    const right = scale.pixelOf(rank, position + 1);
    painter.box(LEFT_OUT, left, right, top, height);
    if (!captions) return;
    const label = gapText(rank.detail<Skipped>(position));
    const choices = [`${label} · ${durationText(rank.gapLength(position))}`, label, "left out"];
    painter.caption(() => choices, "soft", left + 8, right, top + height / 2, "page");
  });
}
