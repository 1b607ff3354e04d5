// Taking a cell to its patched text.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { replacementIn } from "../../src/lab/cellEdit";
import { diffLines, placeOfAdded } from "../../src/model/text/diff";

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

test("a cell that has changed since it ran is left alone", () => {
  equal(applied("%%zeroscope\na(1)\nc()", "\na()\nc()", "\na()\nd()"), undefined);
  equal(applied("%%zeroscope\na()\nc()\ne()", "\na()\nc()", "\na()\nd()"), undefined);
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
