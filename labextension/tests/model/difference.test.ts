// The sentence at the first difference.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { differenceText } from "../../src/model/text/difference";
import { Store } from "../../src/store";
import type { Difference } from "../../src/trace/schema";
import { collective, traceOf } from "../traces";

test("the first difference tells what differs, and selects it", async () => {
  const moment = { rank: 0, position: 1 };
  const first = { quantity: "gradient", rank: 0, step: 0, name: "down.weight", sharded: "2", unsharded: "1", moment };
  const about = { verification: { outcome: "different", summary: "", first } };
  const store = new Store(await traceOf([[collective(0), collective(1, "all_reduce")]], { about }));
  const difference = store.differenceAtCursor.value as Difference;
  equal(differenceText(difference), "the gradient of `down.weight` is 2; unsharded it is 1");
  equal(store.selection.value?.path, "down.weight");
  store.step("event", -1);
  deepEqual(store.differenceAtCursor.value, undefined);
});
