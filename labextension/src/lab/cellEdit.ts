// The one replacement that takes a cell from the text that was run to the patched text.
import { diffLines } from "../model/text/diff";

export interface Replacement {
  from: number;
  to: number;
  text: string;
}

const isMagic = (line: string) => /^\s*[%!]/.test(line);

/** A run has an empty line for `%%zeroscope`, and IPython's own code for any other magic. */
function reads(ran: string, now: string): boolean {
  return ran === now || (isMagic(now) && (ran === "" || ran.includes("get_ipython()")));
}

/** Undefined if the cell has changed since it was run, as the patch was then not proven on it. */
export function replacementIn(cell: string, before: string, after: string): Replacement | undefined {
  const [now, ran, patched] = [cell, before, after].map((text) => text.trimEnd().split("\n"));
  // IPython drops the empty lines at a cell's start.
  const skipped = now.length - ran.length;
  if (skipped < 0 || now.slice(0, skipped).join("").trim()) return undefined;
  if (!ran.every((line, at) => reads(line, now[at + skipped]))) return undefined;
  const own = new Map(ran.map((line, at) => [line, now[at + skipped]]));
  const lines = patched.map((line, at) => (line ? (own.get(line) ?? line) : at ? "" : now[skipped]));
  const text = [...now.slice(0, skipped), ...lines].join("\n") + cell.slice(cell.trimEnd().length);
  let [from, end] = [0, 0];
  while (from < cell.length && cell[from] === text[from]) from++;
  from = from && cell.lastIndexOf("\n", from - 1) + 1;
  while (end < Math.min(cell.length, text.length) - from && cell.at(-1 - end) === text.at(-1 - end)) end++;
  while (end && cell[cell.length - end] !== "\n") end--;
  return { from, to: cell.length - end, text: text.slice(from, text.length - end) };
}

/** The first new line that is no import, counted from 0. */
export function firstMended(before: string, after: string): number {
  const kept = diffLines({ line: 1, old: before, new: after }).filter(({ sign }) => sign !== "-");
  const at = kept.findIndex(({ sign, text }) => sign !== " " && !/^\s*(?:import |from |$)/.test(text));
  return Math.max(at, 0);
}
