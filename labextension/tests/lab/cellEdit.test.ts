// Taking a cell to its patched text.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { replacementIn, stateOf } from "../../src/lab/cellEdit";
import { diffLines, placeOfAdded, unified } from "../../src/model/text/diff";

function applied(cell: string, before: string, after: string) {
  const made = replacementIn(cell, before, after);
  return made && cell.slice(0, made.from) + made.text + cell.slice(made.to);
}

test("the magic's line stays, and so do empty lines", () => {
  const after = "\nimport b\na()\n\nwith b:\n    c()\n";
  equal(applied("%%zeroscope -n 2\na()\n\nc()", "\na()\n\nc()\n", after), `%%zeroscope -n 2${after.trimEnd()}`);
});

test("an earlier cell keeps its own magics and its empty first line", () => {
  const load = "get_ipython().run_line_magic('load_ext', 'zeroscope')";
  equal(applied("\n%load_ext zeroscope\na()\n", `${load}\na()\n`, `${load}\nb()\n`), "\n%load_ext zeroscope\nb()\n");
});

const [BEFORE, AFTER] = ["\na()\nb()\nc()\nd()", "\nimport g\na()\nb()\nwith g:\n    c()\nd()"];

test("a cell's state follows its text", () => {
  const state = (body: string) => stateOf(`%%zeroscope${body}`, BEFORE, AFTER);
  equal(state(BEFORE), "unpatched");
  equal(state(` -n 4${BEFORE}\n\n`), "unpatched");
  equal(state(AFTER), "patched");
  equal(state(`${AFTER}\ne()`), "patched");
  equal(state(BEFORE.replace("b()", "b(1)")), "edited");
  equal(state(BEFORE.replace("c()", "c(1)")), "conflict");
  equal(state(AFTER.replace("c()", "c(1)")), "conflict");
});

test("a patch that only adds or only removes lines is not applied twice", () => {
  for (const [before, after] of [
    ["a()\nc()", "a()\nb()\nc()"],
    ["a()\nb()\nc()", "a()\nc()"],
  ]) {
    equal(stateOf(`${before}\nmore()`, before, after), "edited");
    equal(stateOf(`${after}\nmore()`, before, after), "patched");
  }
});

test("a patch goes in and out around the reader's own edits", () => {
  const edited = "%%zeroscope\na()\nmine()\nb()\nc()\nd(1)";
  const patched = "%%zeroscope\nimport g\na()\nmine()\nb()\nwith g:\n    c()\nd(1)";
  equal(applied(edited, BEFORE, AFTER), patched);
  equal(applied(patched, AFTER, BEFORE), edited);
});

test("a cell that has changed under the patch is left alone", () => {
  equal(applied("%%zeroscope\na()\nb()\nc(1)\nd()", BEFORE, AFTER), undefined);
  equal(applied("a()\nb()\nmine()\nc()", "a()\nb()\nc()", "a()\nwith g:\n    b()\n    c()"), undefined);
});

test("a copied diff is a unified one", () => {
  const hunks = [
    { file: "/a.py", line: 1, old: "", new: "import g\n" },
    { file: "/a.py", line: 4, old: "b\nc\nd\n", new: "b\nwith g:\n  c\nd\n" },
    { file: "b.py", line: 2, old: "x", new: "y" },
  ];
  const lines = [
    ...["--- a/a.py", "+++ b/a.py", "@@ -0,0 +1,1 @@", "+import g"],
    ...["@@ -4,3 +5,4 @@", " b", "-c", "+with g:", "+  c", " d"],
    ...["--- a/b.py", "+++ b/b.py", "@@ -2,1 +2,1 @@"],
    ...["-x", "\\ No newline at end of file", "+y", "\\ No newline at end of file", ""],
  ];
  equal(unified(hunks), lines.join("\n"));
});

test("a diff shows a line that only changes its depth once", () => {
  deepEqual(diffLines({ line: 1, old: "a\nif b:\n  c\n", new: "with x:\n  a\nc\n" }), [
    { sign: "+", text: "with x:" },
    { sign: "→", number: 1, text: "  a" },
    { sign: "-", number: 2, text: "if b:" },
    { sign: "←", number: 3, text: "c" },
  ]);
});

test("a diff numbers the lines of the text as it is", () => {
  deepEqual(diffLines({ line: 7, old: "a\nb\n", new: "x\nb\ny\n" }), [
    { sign: "-", number: 7, text: "a" },
    { sign: "+", text: "x" },
    { sign: " ", number: 8, text: "b" },
    { sign: "+", text: "y" },
  ]);
});

test("lines that are only added say where they go", () => {
  equal(placeOfAdded({ line: 20, old: "" }), "after line 19");
  equal(placeOfAdded({ line: 1, old: "" }), "at the top");
  equal(placeOfAdded({ line: 20, old: "a\n" }), "");
});
