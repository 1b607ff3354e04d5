// Converts between the axis and pixels, and walks the events in view.
import type { Axis } from "../model/axis";
import { lastAtMost } from "../model/numeric";
import type { Rank } from "../model/rank";
import type { View } from "../store";

export class Scale {
  readonly from: number;
  readonly perPixel: number;

  constructor(
    readonly axis: Axis,
    [from, to]: View,
    readonly width: number,
  ) {
    this.from = from;
    this.perPixel = (to - from) / Math.max(width, 1);
  }

  pixel(x: number): number {
    return (x - this.from) / this.perPixel;
  }

  x(pixel: number): number {
    return this.from + pixel * this.perPixel;
  }

  pixelOf(rank: Rank, position: number): number {
    return this.pixel(this.axis.at(rank, position));
  }

  /** The index of the last of `positions` that lies at or before a pixel, or -1. */
  indexAt(rank: Rank, positions: ArrayLike<number>, pixel: number): number {
    return lastAtMost(positions, this.axis.before(rank, this.x(pixel)));
  }

  /** Visits the positions in view, and the one before; of those that share `gap` pixels, the first and the last. */
  forEachVisible(
    rank: Rank,
    positions: ArrayLike<number>,
    gap: number,
    visit: (index: number, pixel: number) => void,
  ): void {
    const column = this.axis.of(rank);
    for (let index = Math.max(this.indexAt(rank, positions, 0), 0); index < positions.length; ) {
      const pixel = this.pixel(column[positions[index]]);
      if (pixel > this.width) return;
      visit(index, pixel);
      // Galloping: the last position within the gap is nearly always a few entries away.
      const limit = this.x(pixel + gap);
      let stride = 1;
      while (column[positions[index + 2 * stride]] < limit) stride *= 2;
      for (index += stride; stride > 1; ) {
        stride /= 2;
        if (column[positions[index + stride]] < limit) index += stride;
      }
    }
  }
}
