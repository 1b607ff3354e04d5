// What a report says of its patch.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import type { PatchTarget } from "../../src/hosts/host";
import { patchStatus } from "../../src/model/text/patchStatus";

function told(...states: PatchTarget["state"][]) {
  const files = ["<cell 1>", "<cell 2>", "net.py"];
  const { text, apply, canTakeBack } = patchStatus(
    states.map((state, at) => ({ file: files[at], state, isOwn: at === 1 })),
  );
  return [text, apply, canTakeBack];
}

test("a patch is offered for the cells that lack it, and can be taken back from those that have it", () => {
  deepEqual(told("unpatched", "unpatched"), ["", "Apply to cell 1 and cell 2", false]);
  deepEqual(told("unpatched", "patched"), ["Applied to cell 2 only.", "Apply to cell 1", true]);
  deepEqual(told("patched", "patched", "patched"), [
    "Applied to cell 1, cell 2 and net.py. Run cell 1, then this cell.",
    undefined,
    true,
  ]);
});

test("an edit elsewhere is told, and one under the patch ends the offer", () => {
  deepEqual(told("edited", "unpatched").slice(1), ["Apply anyway", false]);
  deepEqual(told("unpatched", "conflict"), [
    "The lines to patch have changed in cell 2. Run this cell again, for a new fix.",
    undefined,
    false,
  ]);
});
