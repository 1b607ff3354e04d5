// What lies under the pointer.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { Store } from "../../src/store";
import { type Hit, hitTest } from "../../src/timeline/hitTest";
import { layOut, type Row } from "../../src/timeline/rows";
import { Scale } from "../../src/timeline/scale";
import { collective, enter, exit, phase, SKIPPED, state, traceOf, use, wait } from "../traces";

const RUN = [state(0, "gathered"), enter(1), use(0), exit(1), collective(0), wait(0)];

/** At one pixel for each microsecond. */
async function hit(key: string, pixel: number, run = RUN): Promise<Hit | null> {
  const trace = await traceOf([run]);
  const row = layOut(new Store(trace)).rows.find((one) => one.key === key) as Row;
  return hitTest(trace, new Scale(trace.axes.time, [0, 100], 100), row, [], pixel);
}

test("a call is hit along its span, and not after it", async () => {
  equal((await hit("0 calls 0", 25))?.detail, "step 0 · at 10 µs · lasts 20 µs");
  equal(await hit("0 calls 0", 35), null);
});

test("a wait with no end lasts until the trace ends", async () => {
  equal((await hit("0 collectives", 52))?.detail, "step 0 · at 50 µs · until the trace ends");
});

test("a use within four pixels wins over the state beneath it", async () => {
  deepEqual((await hit("0 Net:up.weight", 24))?.moment, { rank: 0, position: 2 });
  deepEqual((await hit("0 Net:up.weight", 25))?.moment, { rank: 0, position: 0 });
});

test("the weights row gives the resident bytes", async () => {
  deepEqual(await hit("0 weights", 5), { text: "rank 0 holds 96 B of weights", detail: "the unsharded size is 128 B" });
});

test("nothing lasts through steps that were left out", async () => {
  const run = [state(0, "gathered"), phase(0, "optimizer"), SKIPPED, { ...phase(9, "forward"), time: 90 }];
  equal((await hit("0 head", 15, run))?.detail, "step 0 · at 10 µs · lasts 10 µs, up to the gap");
  equal((await hit("0 Net:up.weight", 15, run))?.detail, "step 0 · at 0 µs · lasts 20 µs, up to the gap");
  for (const key of ["0 head", "0 weights", "0 Net:up.weight"]) {
    const { moment, detail } = (await hit(key, 50, run)) as Hit;
    deepEqual([moment?.position, detail], [2, "step 0 · at 20 µs · lasts 70 µs"]);
  }
});
