// Following a line through a cell's edits.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { likeness, lineNow } from "../../src/lab/lines";

const RAN = "\nstep()\nsave(model)\nstep()";

test("a line is followed past lines that were added, and told from its twin", () => {
  deepEqual(lineNow(RAN, 4, "%%zeroscope\nimport x\nstep()\nsave(model)\nstep()"), { line: 4, edited: false });
});

test("an edited line is the likest between its neighbours", () => {
  deepEqual(lineNow(RAN, 3, "\nstep()\nwith gathered:\n  save(model, path)\nstep()"), { line: 3, edited: true });
});

test("a line whose home path or secret was masked is not taken for edited", () => {
  const ran = 'load("~/weights.pt")\nlogin(token="<secret>")';
  const now = 'x = 1\nload("/home/someone/weights.pt")\nlogin(token="abc")';
  deepEqual(
    [1, 2].map((line) => lineNow(ran, line, now)),
    [
      { line: 1, edited: false },
      { line: 2, edited: false },
    ],
  );
  equal(likeness(ran, now), 1);
});
