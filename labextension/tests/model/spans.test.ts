// Pairing events into calls and waits.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { OPEN_END } from "../../src/model/spans";
import { done, enter, exit, fact, phase, RAISED, rankOf, SKIPPED, wait } from "../traces";

test("nested calls take one row for each depth", async () => {
  const { calls } = await rankOf([enter(0), enter(1), exit(1), enter(2), exit(2), exit(0)]);
  deepEqual(calls, [
    { starts: [0], ends: [5] },
    { starts: [1, 3], ends: [2, 4] },
  ]);
});

test("a call that never returns stays open", async () => {
  deepEqual((await rankOf([enter(0), RAISED])).calls, [{ starts: [0], ends: [OPEN_END] }]);
});

test("an outer exit ends the calls inside it", async () => {
  deepEqual((await rankOf([enter(0), enter(1), exit(0)])).calls[1], { starts: [1], ends: [2] });
});

test("the next phase ends a backward call that has no exit", async () => {
  const { calls } = await rankOf([enter(0, true), enter(2, true), enter(1, true), phase(0, "optimizer")]);
  deepEqual(calls, [
    { starts: [0], ends: [3] },
    { starts: [1, 2], ends: [2, 3] },
  ]);
});

test("a recomputed forward lies below the backward that runs it", async () => {
  const { calls } = await rankOf([enter(1, true), enter(1), exit(1), exit(1, true)]);
  deepEqual(calls, [
    { starts: [0], ends: [3] },
    { starts: [1], ends: [2] },
  ]);
});

test("skipped steps end every call", async () => {
  deepEqual((await rankOf([enter(0), SKIPPED, exit(0)])).calls, [{ starts: [0], ends: [1] }]);
});

test("a module's own row leaves out its recursive calls", async () => {
  const rank = await rankOf([enter(1), enter(1), exit(1), exit(1), enter(1), exit(1)]);
  deepEqual([rank.callsOf(1), rank.callsOf(2)], [{ starts: [0, 4], ends: [3, 5] }, undefined]);
});

test("only its own collective ends a wait", async () => {
  deepEqual((await rankOf([wait(1), done(0), done(1), wait(2)])).waits, { starts: [0, 3], ends: [2, OPEN_END] });
});

test("an exception ends a wait, and a stall does not", async () => {
  deepEqual((await rankOf([wait(0), fact("Stall"), RAISED])).waits, { starts: [0], ends: [2] });
});
