// Numbers, ranks and places as text.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import {
  bytesText,
  contentsText,
  counted,
  durationText,
  locationText,
  namesText,
  ranksText,
} from "../../src/model/text/formatting";
import type { Frame } from "../../src/trace/schema";
import { traceOf } from "../traces";

test("ranks are sorted and joined into ranges", () => {
  deepEqual([[3], [3, 3], [5, 2, 0, 1], [10, 9]].map(ranksText), ["rank 3", "rank 3", "ranks 0-2, 5", "ranks 9-10"]);
});

test("a count has thousands separators and a plural", () => {
  deepEqual(
    [0, 1, 1024].map((count) => counted(count, "weight")),
    ["0 weights", "1 weight", "1,024 weights"],
  );
});

test("bytes have three digits and a decimal unit", () => {
  deepEqual([0, 999, 999_500, 16_384, 1.5e15].map(bytesText), ["0 B", "999 B", "1 MB", "16.4 kB", "1,500.0 TB"]);
});

test("bytes round ties as Python does, by their binary value", () => {
  deepEqual([1125, 1375, 1005, 1145].map(bytesText), ["1.12 kB", "1.38 kB", "1 kB", "1.15 kB"]);
});

test("a duration changes unit before it would round to 1000", () => {
  deepEqual([999, 999.5, 12_345, 999_500].map(durationText), ["999 µs", "1 ms", "12.3 ms", "1 s"]);
});

test("more than two names are counted", () => {
  deepEqual([["a"], ["a", "b"], ["a", "b", "c"]].map(namesText), ["a", "a and b", "a and 2 more weights"]);
});

test("a location drops site-packages, and a cell's brackets", () => {
  equal(locationText({ file: "/env/site-packages/torch/nn.py", line: 7 } as Frame), "torch/nn.py, line 7");
  equal(locationText({ file: "<cell 2>", line: 17 } as Frame), "cell 2, line 17");
});

test("the contents of a trace name its source files and count its output", async () => {
  const bare = await traceOf([]);
  equal(contentsText(bare.document), "Holds names, shapes, timings, no source and no output. No tensor values.");
  const full = await traceOf([], { sources: { "b.py": "", "a.py": "" }, output: [{ ranks: [0], text: "loss" }] });
  equal(
    contentsText(full.document),
    "Holds names, shapes, timings, source (a.py, b.py) and 1 line of output. No tensor values.",
  );
});
