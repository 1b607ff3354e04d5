// The tables of the Samples tab.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { epochTables, hasSamples, inputRows, type SampleRow } from "../../src/model/samples";
import { fact, phase, traceOf } from "../traces";

function epoch(number: number, indices: number[]) {
  return fact("Epoch", { number, indices, batch_size: 2, source: { size: 8 } });
}

function shown(rows: SampleRow[]): string[] {
  const text = ({ groups }: SampleRow) =>
    groups.map((group) => group.map((cell) => cell.value + (cell.shared ? "*" : "")));
  return rows.map((row) => text(row).join(" | "));
}

test("an epoch's later record stands, and only what another rank has too is marked", async () => {
  const { ranks } = await traceOf([
    [epoch(0, [1, 2]), epoch(0, [1, 2, 3, 1, 4]), epoch(2, [5])],
    [epoch(0, [5, 3]), epoch(1, [6])],
  ]);
  deepEqual(
    epochTables(ranks).map((table) => shown(table.rows)),
    [
      ["1,2 | 3*,1 | 4", "5,3*"],
      ["5", "6"],
    ],
  );
});

test("calls are grouped by the backward pass that follows them", async () => {
  const call = (turn: number, digest: number) => fact("Inputs", { turn, digests: [digest] });
  const { ranks, document } = await traceOf([[call(0, 7), call(0, 8), call(1, 9)], [call(0, 8)]]);
  deepEqual(shown(inputRows(ranks)), ["7,8* | 9", "8*"]);
  equal(hasSamples(document), true);
  equal(hasSamples((await traceOf([[phase(0, "forward")]])).document), false);
});
