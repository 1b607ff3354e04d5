// Puts a patch into a cell's text as it is now, takes it out again, and tells which of the two the cell can take.
import type { PatchTarget } from "../hosts/host";
import { changesBetween } from "../model/text/changes";
import { diffLines } from "../model/text/diff";

export interface Replacement {
  from: number;
  to: number;
  text: string;
}

const isMagic = (line: string) => /^\s*[%!]/.test(line);
const linesOf = (text: string) => text.trimEnd().split("\n");

/** A run has an empty line for `%%zeroscope`, and IPython's own code for any other magic. */
function reads(ran: string, now: string): boolean {
  return ran === now || (isMagic(now) && (ran === "" || ran.includes("get_ipython()")));
}

/** IPython drops the empty lines at a cell's start. */
function split(cell: string): { skipped: string[]; now: string[] } {
  const lines = linesOf(cell);
  const first = Math.max(
    lines.findIndex((line) => line.trim()),
    0,
  );
  return { skipped: lines.slice(0, first), now: lines.slice(first) };
}

/** Undefined where the cell's own edits touch a line that the patch changes, or stand where it adds one. */
function merged(cell: string, before: string, after: string): string | undefined {
  const [{ skipped, now }, ran] = [split(cell), linesOf(before)];
  const edits = changesBetween(ran, now, reads);
  const shiftAt = (line: number) =>
    edits.reduce((sum, { start, stop, lines }) => sum + (stop <= line ? lines.length - (stop - start) : 0), 0);
  const patched = [...now];
  for (const { start, stop, lines } of changesBetween(ran, linesOf(after)).toReversed()) {
    const touches = start === stop ? 1 : 0;
    if (edits.some((edit) => edit.start < stop + touches && edit.stop > start - touches)) return undefined;
    const at = start + shiftAt(start);
    const own = new Map(ran.slice(start, stop).map((line, index) => [line, now[at + index]]));
    patched.splice(at, stop - start, ...lines.map((line) => (line && own.get(line)) || line));
  }
  return [...skipped, ...patched].join("\n") + cell.slice(cell.trimEnd().length);
}

/** One replacement of whole lines, so that it is one step to undo. With the texts swapped, it takes a patch back. */
export function replacementIn(cell: string, before: string, after: string): Replacement | undefined {
  const text = merged(cell, before, after);
  if (text === undefined) return undefined;
  let [from, end] = [0, 0];
  while (from < cell.length && cell[from] === text[from]) from++;
  from = from && cell.lastIndexOf("\n", from - 1) + 1;
  while (end < Math.min(cell.length, text.length) - from && cell.at(-1 - end) === text.at(-1 - end)) end++;
  while (end && cell[cell.length - end] !== "\n") end--;
  return { from, to: cell.length - end, text: text.slice(from, text.length - end) };
}

export function stateOf(cell: string, before: string, after: string): PatchTarget["state"] {
  if (!changesBetween(linesOf(before), split(cell).now, reads).length) return "unpatched";
  if (merged(cell, after, before) !== undefined) return "patched";
  return merged(cell, before, after) === undefined ? "conflict" : "edited";
}

/** The first new line that is no import, counted from 0. */
export function firstMended(before: string, after: string): number {
  const kept = diffLines({ line: 1, old: before, new: after }).filter(({ sign }) => sign !== "-");
  const at = kept.findIndex(({ sign, text }) => sign !== " " && !/^\s*(?:import |from |$)/.test(text));
  return Math.max(at, 0);
}
