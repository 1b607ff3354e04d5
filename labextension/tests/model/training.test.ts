// Each weight's gradients and updates.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { Kind } from "../../src/trace/schema";
import { phase, rankOf, type TestEvent, weight } from "../traces";

function of(type: string, parameters: number[], rest = {}): TestEvent {
  return { kind: Kind.FACT, subject: -1, detail: { type, parameters, ...rest } };
}

test("a weight that a step passes over is no longer told as updated", async () => {
  const steps = [[0, 1], [0], [0]].flatMap((weights, step) => [
    of("Gradients", weights),
    of("Update", weights, { skipped: step === 2 }),
    phase(step + 1, "between"),
  ]);
  const rank = await rankOf(steps, { parameters: [weight("a", 0), weight("b", 0)] });
  const states = (id: number) => [0, 2, 3, 5, 8].map((position) => rank.training.stateAt(id, position));
  deepEqual(states(0), ["gradient computed", "updated", "gradient computed", "updated", "step skipped"]);
  deepEqual(states(1), ["gradient computed", "updated", "updated", "", ""]);
  deepEqual(rank.training.of(1), [0, 1]);
});
