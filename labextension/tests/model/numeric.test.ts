// Binary search.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { lastAtMost } from "../../src/model/numeric";

test("the search finds the last of equal values, and -1 before the first", () => {
  deepEqual(
    [0, 1, 3, 4, 9].map((limit) => lastAtMost([1, 3, 3, 5], limit)),
    [-1, 0, 2, 2, 3],
  );
  equal(lastAtMost([], 1), -1);
});
