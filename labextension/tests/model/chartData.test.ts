// The numbers behind the charts.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { downsample, gatheredByModule, SETUP, waitingByStep } from "../../src/model/chartData";
import { done, phase, rankOf, state, traceOf, wait } from "../traces";

test("a short series keeps every point", () => {
  deepEqual(downsample(Float64Array.of(5, 1, 3)), [0, 1, 2]);
  deepEqual(downsample(new Float64Array()), []);
});

test("a long series keeps its peak, its trough and its end", () => {
  const values = new Float64Array(100_000);
  [values[12_345], values[12_350]] = [9, -9];
  const kept = downsample(values);
  deepEqual([kept.length, kept.filter((at) => values[at]), kept.at(-1)], [1002, [12_345, 12_350], 99_999]);
});

test("gathered bytes count each gather of a step, but not a weight's creation or the set-up", async () => {
  const gather = (id: number) => [state(id, "partitioned"), state(id, "gathered")];
  const steps = [phase(0, "forward"), state(1, "gathered", "creation"), ...gather(0), ...gather(1), ...gather(1)];
  const trace = await traceOf([[...gather(0), ...steps]]);
  deepEqual(gatheredByModule(trace, trace.ranks[0]), [
    ["down", 128],
    ["up", 64],
  ]);
});

test("waiting counts only gathers that returned, and keeps the set-up out of step 0", async () => {
  const first = [phase(0, "forward"), wait(0), done(0), wait(1), done(1), wait(2, "all_reduce"), done(2, "all_reduce")];
  const rank = await rankOf([wait(9), done(9), ...first, phase(1, "forward"), wait(3), done(3), wait(4)]);
  deepEqual(
    [...waitingByStep(rank)],
    [
      [SETUP, 10],
      [0, 20],
      [1, 10],
    ],
  );
});
