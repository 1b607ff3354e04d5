// A canvas with the theme's colours, a horizontal scale, and the shapes and text that the timeline is drawn from.
import type { Rank, Series } from "../model/rank";
import type { Colour, Palette } from "./palette";
import type { Scale } from "./scale";

/** How a span is filled. Hatching tells it from a solid one without relying on colour. */
export interface Fill {
  colour: Colour;
  hatch?: { colour: Colour; slant: 1 | -1 | 0 };
}

export class Painter {
  readonly context: CanvasRenderingContext2D;
  /** Pixel ranges of the row being drawn that captions keep clear of. */
  covered: [number, number][] = [];
  private pendingBox?: { style: string | CanvasPattern; from: number; to: number; top: number; height: number };
  private readonly patterns = new Map<Fill, CanvasPattern>();
  private readonly ratio = window.devicePixelRatio || 1;

  constructor(
    canvas: HTMLCanvasElement,
    readonly scale: Scale,
    readonly height: number,
    readonly palette: Palette,
  ) {
    const size = [scale.width, height].map((pixels) => Math.round(pixels * this.ratio));
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
    this.context = canvas.getContext("2d") as CanvasRenderingContext2D;
    this.context.setTransform(this.ratio, 0, 0, this.ratio, 0, 0);
    this.context.textBaseline = "middle";
    this.font();
    this.box("page", 0, scale.width, 0, height);
  }

  font(weight = 400, size = 11): void {
    this.context.font = `${weight} ${size}px ${this.palette.font}`;
  }

  /** Slivers that nearly touch are drawn as one box, which is faster and has no moire. Call `flush` at the end. */
  box(fill: Colour | Fill, left: number, right: number, top: number, height: number): void {
    if (right < 0) return;
    const from = Math.round(Math.max(left, -2));
    const to = Math.max(Math.round(Math.min(right, this.scale.width + 2)), from + 1);
    const hatched = typeof fill !== "string" && fill.hatch && to - from >= 4;
    const style = hatched
      ? this.pattern(fill)
      : this.palette[typeof fill === "string" ? fill : (fill.hatch ?? fill).colour];
    const { pendingBox } = this;
    if (
      pendingBox?.style === style &&
      pendingBox.top === top &&
      pendingBox.height === height &&
      to - from <= 2 &&
      from >= pendingBox.from &&
      from <= pendingBox.to + 2
    ) {
      pendingBox.to = Math.max(pendingBox.to, to);
      return;
    }
    this.flush();
    this.pendingBox = { style, from, to, top, height };
    if (to - from > 2) this.flush();
  }

  flush(): void {
    if (!this.pendingBox) return;
    const { style, from, to, top, height } = this.pendingBox;
    this.context.fillStyle = style;
    this.context.fillRect(from, top, to - from, height);
    this.pendingBox = undefined;
  }

  private pattern(fill: Fill): CanvasPattern {
    let pattern = this.patterns.get(fill);
    if (!pattern && fill.hatch) {
      const side = Math.round(6 * this.ratio);
      const tile = new OffscreenCanvas(side, side);
      const tileContext = tile.getContext("2d") as OffscreenCanvasRenderingContext2D;
      tileContext.fillStyle = this.palette[fill.colour];
      tileContext.fillRect(0, 0, side, side);
      tileContext.strokeStyle = this.palette[fill.hatch.colour];
      tileContext.lineWidth = 1.4 * this.ratio;
      for (const shift of [-side, 0, side]) {
        tileContext.moveTo(shift + (side * (1 - fill.hatch.slant)) / 2, side);
        tileContext.lineTo(shift + (side * (1 + fill.hatch.slant)) / 2, 0);
      }
      tileContext.stroke();
      pattern = this.context.createPattern(tile, "repeat") as CanvasPattern;
      pattern.setTransform(new DOMMatrix().scale(1 / this.ratio));
      this.patterns.set(fill, pattern);
    }
    return pattern as CanvasPattern;
  }

  /** Writes the first of `choices` that fits between `left` and `right`, in the first range that is not `covered`. */
  caption(
    choices: () => string[],
    colour: Colour,
    left: number,
    right: number,
    middle: number,
    background?: Colour,
  ): void {
    const end = Math.min(right, this.scale.width);
    let from = Math.max(left, 0) + 5;
    if (end - from < 17) return;
    for (const [start, stop] of [...this.covered, [end, end]]) {
      const room = Math.min(start, end) - from - 3;
      const fits = (one: string) => one.length * 4 < room && this.context.measureText(one).width <= room;
      const text = room < 14 ? undefined : choices().find(fits);
      if (text !== undefined) {
        if (background) this.box(background, from - 3, from + this.context.measureText(text).width + 3, middle - 6, 12);
        this.text(text, colour, from, middle);
        return;
      }
      from = Math.max(from, stop + 6);
    }
  }

  text(text: string, colour: Colour, left: number, middle: number): void {
    this.flush();
    this.context.fillStyle = this.palette[colour];
    this.context.fillText(text, left, middle + 0.5);
  }

  /** A step chart. Where many values share a pixel, the fill reaches the highest and the line spans them all. */
  area(rank: Rank, { positions, values }: Series, full: number, top: number, height: number, solid = false): void {
    const { scale } = this;
    const column = scale.axis.of(rank);
    const pixelsHigh = (value: number) =>
      value > 0 ? Math.max(Math.round((value / full) * height), solid ? 3 : 1) : 0;
    let index = scale.indexAt(rank, positions, 0);
    let run = { left: 0, low: 0, high: 0 };
    const flush = (right: number) => {
      if (!run.high) return;
      this.box(solid ? "gathered" : "gathered-wash", run.left, right, top + height - run.high, run.high);
      if (!solid) this.box("gathered", run.left, right, top + height - run.high, Math.max(run.high - run.low, 1));
    };
    for (let pixel = 0; pixel < scale.width; pixel++) {
      const limit = scale.x(pixel + 0.5);
      let low = values[index] ?? 0;
      let high = low;
      while (index + 1 < positions.length && column[positions[index + 1]] <= limit) {
        const value = values[++index];
        if (value > high) high = value;
        else if (value < low) low = value;
      }
      if (pixelsHigh(low) === run.low && pixelsHigh(high) === run.high) continue;
      flush(pixel);
      run = { left: pixel, low: pixelsHigh(low), high: pixelsHigh(high) };
    }
    flush(scale.width);
  }

  /** A filled shape with a rim in the page's colour, so that it stands out from whatever lies beneath. */
  marker(
    shape: "circle" | "diamond" | "triangle",
    colour: Colour,
    x: number,
    y: number,
    radius: number,
    sign = "",
  ): void {
    const { context } = this;
    this.flush();
    context.beginPath();
    if (shape === "circle") context.arc(x, y, radius, 0, 2 * Math.PI);
    else {
      const corners = shape === "diamond" ? [0, -1, 1, 0, 0, 1, -1, 0] : [0, -1.1, 1.2, 0.9, -1.2, 0.9];
      for (let at = 0; at < corners.length; at += 2)
        context.lineTo(x + corners[at] * radius, y + corners[at + 1] * radius);
      context.closePath();
    }
    context.lineJoin = "round";
    context.lineWidth = 2.5;
    context.strokeStyle = this.palette.page;
    context.stroke();
    context.fillStyle = this.palette[colour];
    context.fill();
    if (!sign) return;
    this.font(700, 10);
    this.text(sign, "on-solid", x - context.measureText(sign).width / 2, y + (shape === "triangle" ? 1 : 0));
    this.font();
  }

  /** The width of a label's text. */
  measure(text: string): number {
    this.font(600);
    const { width } = this.context.measureText(text);
    this.font();
    return width;
  }

  label(text: string, colour: Colour, left: number, right: number, middle: number): void {
    this.flush();
    this.context.beginPath();
    this.context.roundRect(left, middle - 8, right - left, 16, 4);
    this.context.fillStyle = this.palette[colour];
    this.context.fill();
    this.font(600);
    this.text(text, "on-solid", left + 6, middle);
    this.font();
  }
}
