// One rank's index: states, steps and resident bytes.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import type { Parameter } from "../../src/trace/schema";
import {
  collective,
  enter,
  exit,
  fact,
  phase,
  RAISED,
  rankOf,
  SKIPPED,
  state,
  type TestEvent,
  use,
  weight,
} from "../traces";

const CYCLE = [state(0, "partitioned"), state(0, "in flight"), state(0, "gathered"), state(0, "partitioned")];

async function resident(events: TestEvent[], rest: Partial<Parameter> = {}, shards: object[] = []): Promise<number[]> {
  const rank = await rankOf(events, { parameters: [weight("w", 0, rest)], stored: [{ shards }] });
  return [...rank.resident.values];
}

test("a weight's state is that of its last change", async () => {
  const rank = await rankOf([enter(0), state(0, "partitioned"), state(1, "in flight"), state(0, "gathered")]);
  deepEqual(
    [0, 1, 2, 3].map((at) => rank.changeAt(0, at)?.state),
    [undefined, "partitioned", "partitioned", "gathered"],
  );
});

test("events before the first phase are setup", async () => {
  const rank = await rankOf([enter(0), phase(3, "forward"), exit(0)]);
  deepEqual(
    [rank.stepAt(0), rank.stepAt(2)],
    [
      { step: 0, phase: "setup" },
      { step: 3, phase: "forward" },
    ],
  );
});

test("a call's or a collective's subject is not a weight", async () => {
  const rank = await rankOf([state(1, "gathered"), use(0), enter(1), collective(1)]);
  deepEqual(
    [0, 1, 2, 3].map((at) => rank.weightAt(at)),
    [1, 0, -1, -1],
  );
});

test("only some facts get a mark", async () => {
  deepEqual((await rankOf([fact("Stall"), SKIPPED, RAISED, fact("Finished")])).facts, [1, 2]);
});

test("a gathered ZeRO-3 weight is resident beside its shard", async () => {
  deepEqual(await resident(CYCLE), [32, 96, 96, 32]);
});

test("a weight has no shard before it is first partitioned", async () => {
  deepEqual(await resident([state(0, "gathered", "creation"), state(0, "partitioned")]), [64, 32]);
});

test("an offloaded shard is not resident", async () => {
  deepEqual(await resident(CYCLE, { offload: "cpu" }), [0, 64, 64, 0]);
});

test("a recorded shard's size replaces the even share", async () => {
  deepEqual(await resident(CYCLE, {}, [{ parameter: 0, shape: [1, 4], start: 3, stop: 4 }]), [16, 80, 80, 16]);
});

test("a 2D-sharded weight gathers only its tensor-parallel part", async () => {
  deepEqual(await resident(CYCLE, { system: "fsdp2", shards: 4, gathered_shards: 2 }), [16, 48, 48, 16]);
});

test("a replicated weight counts once, and a replaced one not at all", async () => {
  deepEqual(await resident([state(0, "gathered")], { system: "replicated" }), [64]);
  deepEqual(await resident([state(0, "gathered")], { replaced: true }), [0]);
});

test("resident bytes add up over weights, and keep their peak", async () => {
  const rank = await rankOf([state(1, "partitioned"), enter(1), state(0, "gathered"), state(0, "partitioned")]);
  const { positions, values, peak } = rank.resident;
  deepEqual([Array.from(positions), [...values], peak], [[0, 2, 3], [32, 128, 64], 128]);
});

test("a tied weight counts once among the gathered", async () => {
  const rank = await rankOf([state(0, "gathered"), state(1, "gathered"), state(0, "partitioned")]);
  deepEqual([...rank.gathered("all", () => [0, 1, 0]).values], [1, 2, 1]);
});

test("a rank's own copy decides the shape, but its shard does not", async () => {
  const parameters = (["plain", "replicated", "zero3"] as const).map((system) => weight(system, 0, { system }));
  const shards = [0, 1, 2].map((parameter) => ({ parameter, shape: [2, 4], start: 0, stop: 8 }));
  const rank = await rankOf([], { parameters, stored: [{ shards }] });
  deepEqual(
    [0, 1, 2].map((id) => rank.shapeOf(id)),
    [
      [2, 4],
      [2, 4],
      [4, 4],
    ],
  );
});
