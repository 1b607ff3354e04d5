// Checking JSON against the generated schema.
import { deepEqual, equal, rejects, throws } from "node:assert/strict";
import { test } from "node:test";
import type { Checksum } from "../../src/trace/schema";
import { validate } from "../../src/trace/validate";
import { fact, ROOT, rankOf, traceOf, weight } from "../traces";

test("defaults are filled in, and unknown fields kept", () => {
  deepEqual(validate("Advice", { text: "gather it", link: 1 }), { text: "gather it", code: "", hunks: [], link: 1 });
});

test("a missing field or a wrong type is named", () => {
  throws(() => validate("Moment", { rank: 0 }), { message: "it is damaged (Moment.position is missing)" });
  throws(() => validate("Moment", { rank: 0.5 }), { message: "it is damaged (Moment.rank has the wrong type)" });
  throws(() => validate("Moment", []), { message: "it is damaged (Moment has the wrong type)" });
});

test("a float that is stored as null is NaN", async () => {
  const rank = await rankOf([fact("Checksum", { module: 0, norm: null, projection: 1, dtype: "float32" })]);
  equal(rank.detail<Checksum>(0).norm, Number.NaN);
});

test("an id may be -1 alone, but not in a list or past its table", async () => {
  equal((await traceOf([], { modules: [ROOT], parameters: [] })).document.modules[0].parent, -1);
  for (const owner of [-1, 3]) {
    const message = "it is damaged (Parameter.owners refers to something that does not exist)";
    await rejects(traceOf([], { parameters: [weight("w", owner)] }), { message });
  }
});
