// Which marks the timeline shows, and where.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { Store } from "../../src/store";
import { placeMarks } from "../../src/timeline/marks";
import { layOut } from "../../src/timeline/rows";
import { Scale } from "../../src/timeline/scale";
import { enter, finding, RAISED, state, type TestEvent, traceOf, use } from "../traces";

/** Each mark's row, sign and pixel, at one pixel for each microsecond. */
async function marks(events: TestEvent[], findings: object[] = []): Promise<[string, string, number][]> {
  const store = new Store(await traceOf([events], { verdict: { findings } }));
  const placed = placeMarks(store, new Scale(store.trace.axes.time, [0, 100], 100), layOut(store).rows);
  return [...placed].flatMap(([row, own]) => own.map(({ sign, x }): [string, string, number] => [row.key, sign, x]));
}

const AT_USE = finding({ moments: [{ rank: 0, position: 1 }] });

test("a finding is marked in its weight's row, and an exception in the lane's head", async () => {
  deepEqual(await marks([enter(1), use(0), RAISED], [AT_USE]), [
    ["0 head", "!", 20],
    ["0 Net:up.weight", "×", 10],
  ]);
});

test("a place that the finding's mark would cover moves aside", async () => {
  const places = [{ label: "released", text: "", moment: { rank: 0, position: 0 } }];
  deepEqual(await marks([state(0, "partitioned"), use(0)], [{ ...AT_USE, places }]), [
    ["0 Net:up.weight", "×", 10],
    ["0 Net:up.weight", "1", -5.5],
  ]);
});

test("a covered fact is left out", async () => {
  deepEqual(await marks([enter(1), RAISED], [AT_USE]), [["0 head", "×", 10]]);
});
