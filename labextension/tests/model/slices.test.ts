// Where each rank's slice lies, and what a gather joins.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { joinedOn, joinedShape, slicesOf } from "../../src/model/slices";
import type { Parameter, Shard } from "../../src/trace/schema";

const WEIGHT = { shape: [32, 96], gathered_shards: 2 } as Parameter;

function cut(shape: number[], corners: number[][], withOffsets: boolean) {
  const shard = (corner: number[]) => ({
    shape,
    dim: 0,
    start: corner[0],
    stop: corner[0] + shape[0],
    offsets: withOffsets ? corner : [],
  });
  return slicesOf(
    WEIGHT,
    corners.map((corner, rank) => [rank, shard(corner) as Shard]),
  );
}

test("a weight that is cut along two dimensions is a grid, and a gather joins one column", () => {
  for (const withOffsets of [true, false]) {
    const slices = cut(
      [16, 48],
      [
        [0, 0],
        [0, 48],
        [16, 0],
        [16, 48],
      ],
      withOffsets,
    );
    deepEqual(
      slices.map(({ down, across }) => `${down} ${across}`),
      ["0,0.5 0,0.5", "0,0.5 0.5,1", "0.5,1 0,0.5", "0.5,1 0.5,1"],
    );
    deepEqual(
      joinedOn(1, WEIGHT, slices).flatMap(({ ranks }) => ranks),
      [1, 3],
    );
    deepEqual(joinedShape(joinedOn(1, WEIGHT, slices)), [32, 48]);
  }
});

test("where both cut the rows, a gather joins the neighbouring slices", () => {
  const slices = cut(
    [8, 96],
    [
      [0, 0],
      [16, 0],
      [8, 0],
      [24, 0],
    ],
    false,
  );
  deepEqual(
    joinedOn(0, WEIGHT, slices).flatMap(({ ranks }) => ranks),
    [0, 2],
  );
  deepEqual(joinedShape(joinedOn(0, WEIGHT, slices)), [16, 96]);
});
