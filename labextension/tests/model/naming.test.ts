// The names of a run's files.
import { equal } from "node:assert/strict";
import { test } from "node:test";
import { fileStem } from "../../src/model/text/naming";
import { traceOf } from "../traces";

const stem = async (about: object, sources = {}) => fileStem((await traceOf([], { about, sources })).document);

test("a file is named after the script or the last cell, the time and the run", async () => {
  const started = new Date(2027, 2, 14, 9, 15, 2).getTime() / 1000;
  equal(await stem({ command: "zeroscope run a/train.py", started, run_id: "3fa2-1" }), "train-20270314-091502-3fa2");
  equal(await stem({}, { "<cell 9>": "", "<cell 12>": "" }), "cell12-run");
});

test("nothing in a trace makes a path of the name", async () => {
  equal(await stem({ command: "../../x.py", run_id: "/../a", started: 1e300 }), "x-a");
});
