// Where events lie on the time and order axes.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { collective, done, enter, exit, type TestEvent, traceOf, wait } from "../traces";

async function order(ranks: TestEvent[][], groups?: object[]): Promise<number[][]> {
  const trace = await traceOf(ranks, groups && { groups });
  return trace.ranks.map((rank) => [...trace.axes.order.of(rank)]);
}

test("ranks are aligned at a collective that they share", async () => {
  deepEqual(
    await order([
      [enter(0), exit(0), collective(0)],
      [collective(0), enter(0)],
    ]),
    [
      [0, 1, 2],
      [2, 3],
    ],
  );
});

test("a collective of a subgroup aligns nothing", async () => {
  const ranks = [[enter(0), collective(0)], [collective(0)]];
  deepEqual(await order(ranks, [{ name: "self", ranks: [0] }]), [[0, 1], [0]]);
});

test("collectives joined in opposite orders do not make the axis run backwards", async () => {
  deepEqual(
    await order([
      [collective(0), collective(1)],
      [collective(1), collective(0)],
    ]),
    [
      [1, 2],
      [0, 1],
    ],
  );
});

test("the other ranks leave room for one rank's waits", async () => {
  deepEqual(
    await order([
      [enter(0), wait(0), done(0), exit(0)],
      [enter(0), exit(0)],
    ]),
    [
      [0, 1, 2, 3],
      [0, 3],
    ],
  );
});

test("positions outside a rank stand for the ends of the axis", async () => {
  const { axes, ranks } = await traceOf([[enter(0), { ...exit(0), time: 1000 }]]);
  deepEqual(
    [-1, 0, 1, 2].map((at) => axes.time.at(ranks[0], at)),
    [-10, 0, 1000, 1040],
  );
});

test("a point on the axis has an event before it and a nearest one", async () => {
  const { axes, ranks } = await traceOf([[enter(0), enter(1), exit(1)]]);
  deepEqual(
    [-5, 14, 16, 99].map((x) => axes.time.before(ranks[0], x)),
    [-1, 1, 1, 2],
  );
  deepEqual(
    [-5, 14, 16, 99].map((x) => axes.time.nearest(ranks[0], x)),
    [0, 1, 2, 2],
  );
});

test("a run with no events still has an axis", async () => {
  const { order } = (await traceOf([])).axes;
  deepEqual([order.start, order.end], [-1, 3]);
});
