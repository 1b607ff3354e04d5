// The numbers behind the chart of learning rates and updates.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { stepSeries } from "../../src/model/stepSizes";
import { fact, rankOf } from "../traces";

test("groups with one schedule share a line, and only measured steps have a size", async () => {
  const rank = await rankOf([
    fact("StepSize", { optimizer: 0, step: 0, rates: [1, 1, 2], size: 0.5 }),
    fact("StepSize", { optimizer: 0, step: 8, rates: [3, 3, 4] }),
  ]);
  deepEqual(
    stepSeries(rank).map(({ name, steps, values }) => [name, steps, values]),
    [
      ["learning rate of group 0", [0, 8], [1, 3]],
      ["learning rate of group 2", [0, 8], [2, 4]],
      ["size of update", [0], [0.5]],
    ],
  );
});
