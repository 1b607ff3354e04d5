// Where the cursor steps to.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { stepFrom } from "../../src/model/stepping";
import { enter, exit, phase, rankOf, use } from "../traces";

const RUN = [
  use(0),
  phase(0, "forward"),
  enter(1),
  exit(1),
  phase(0, "backward"),
  phase(1, "forward"),
  enter(2),
  exit(2),
];

test("a step by event stops at the ends of the run", async () => {
  const rank = await rankOf(RUN);
  deepEqual([stepFrom(rank, 0, "event", -1), stepFrom(rank, 3, "event", 1), stepFrom(rank, 7, "event", 1)], [0, 4, 7]);
});

test("a step by module goes to an entry", async () => {
  const rank = await rankOf(RUN);
  deepEqual([stepFrom(rank, 2, "module", 1), stepFrom(rank, 6, "module", -1)], [6, 2]);
});

test("a training step starts when setup ends or its number changes", async () => {
  const rank = await rankOf(RUN);
  deepEqual(
    [0, 1, 5].map((at) => stepFrom(rank, at, "step", 1)),
    [1, 5, 7],
  );
});
