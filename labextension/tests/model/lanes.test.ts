// Which ranks share a lane, and where the others diverge.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { type Lane, unfoldRanks } from "../../src/model/lanes";
import { collective, done, enter, exit, finding, traceOf, use, wait } from "../traces";

const USUAL = [enter(1), collective(0), exit(1)];

function summary(lanes: Lane[]): [number[], boolean, number][] {
  return lanes.map((lane) => [lane.ranks.map((rank) => rank.number), lane.odd, lane.divergesAt]);
}

test("ranks that differ only in waits and uses share a lane", async () => {
  const { lanes } = await traceOf([USUAL, [enter(1), use(0), collective(0), wait(0), done(0), exit(1)]]);
  deepEqual(summary(lanes), [[[0, 1], false, -1]]);
});

test("the minority is odd from its first different event", async () => {
  const { lanes } = await traceOf([USUAL, [enter(1), use(0), collective(0, "all_reduce"), exit(1)], USUAL]);
  deepEqual(summary(lanes), [
    [[0, 2], false, -1],
    [[1], true, 2],
  ]);
});

test("with no majority, both lanes are odd", async () => {
  deepEqual(summary((await traceOf([[enter(1)], [enter(2)]])).lanes), [
    [[0], true, 0],
    [[1], true, 0],
  ]);
});

test("a rank that stops early diverges at its last event", async () => {
  deepEqual(summary((await traceOf([USUAL, USUAL, USUAL.slice(0, 2)])).lanes)[1], [[2], true, 1]);
});

test("an error on one rank splits a lane, and a note does not", async () => {
  const error = await traceOf([USUAL, USUAL], { verdict: { findings: [finding()] } });
  const note = await traceOf([USUAL, USUAL], { verdict: { findings: [finding({ severity: "note" })] } });
  deepEqual([error.lanes.length, note.lanes.length], [2, 1]);
});

test("a signal splits a lane, unless the launcher sent it", async () => {
  const stored = [{ exit: { signal: "SIGSEGV" } }, { exit: { signal: "SIGKILL", by_launcher: true } }];
  deepEqual(summary((await traceOf([USUAL, USUAL, USUAL], { stored })).lanes), [
    [[0], true, -1],
    [[1, 2], false, -1],
  ]);
});

test("unfolding gives each rank a lane, in rank order", async () => {
  const { lanes } = await traceOf([USUAL, [enter(2)], USUAL]);
  deepEqual(summary(unfoldRanks(lanes)), [
    [[0], false, -1],
    [[1], true, 0],
    [[2], false, -1],
  ]);
});
