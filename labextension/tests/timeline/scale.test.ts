// Between the axis and pixels.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { Scale } from "../../src/timeline/scale";
import { traceOf, use } from "../traces";

/** Twenty events, 10 µs apart. */
async function visited(view: [number, number], width: number, gap: number): Promise<number[]> {
  const { axes, ranks } = await traceOf([Array.from({ length: 20 }, () => use(0))]);
  const indices: number[] = [];
  new Scale(axes.time, view, width).forEachVisible(ranks[0], ranks[0].usesOf(0), gap, (index) => indices.push(index));
  return indices;
}

test("pixels and the axis convert both ways", async () => {
  const scale = new Scale((await traceOf([])).axes.time, [100, 300], 400);
  deepEqual([scale.pixel(150), scale.pixel(50), scale.x(400)], [100, -100, 300]);
});

test("the events in view are visited, and the one before", async () => {
  deepEqual(await visited([25, 55], 300, 2), [2, 3, 4, 5]);
});

test("events that share a few pixels are passed over, but never the last", async () => {
  deepEqual(await visited([0, 200], 20, 8), [0, 7, 14, 19]);
});
