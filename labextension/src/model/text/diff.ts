// The lines of a hunk as a diff shows them.
import type { Hunk } from "../../trace/schema";
import { changesBetween } from "./changes";
import { isCell } from "./formatting";

export interface DiffLine {
  /** A line that only moves to another depth is shown once, where it goes. */
  sign: " " | "-" | "+" | "→" | "←";
  /** In the text as it is. An added line has none. */
  number?: number;
  text: string;
}

const MAX_LINES = 400;

function linesOf(text: string): string[] {
  return text ? text.replace(/\n$/, "").split("\n").slice(0, MAX_LINES) : [];
}

export function diffLines({ line, old, new: next }: Pick<Hunk, "line" | "old" | "new">): DiffLine[] {
  const [before, after] = [linesOf(old), linesOf(next)];
  const lines: DiffLine[] = [];
  let [a, b] = [0, 0];
  const keepUntil = (stop: number) => {
    while (a < stop) {
      const shift = after[b].trim() ? after[b].length - before[a].length : 0;
      lines.push({ sign: shift > 0 ? "→" : shift < 0 ? "←" : " ", number: line + a++, text: after[b++] });
    }
  };
  for (const change of changesBetween(before, after, (one, other) => one.trimStart() === other.trimStart())) {
    keepUntil(change.start);
    while (a < change.stop) lines.push({ sign: "-", number: line + a, text: before[a++] });
    for (const _ of change.lines) lines.push({ sign: "+", text: after[b++] });
  }
  keepUntil(before.length);
  return lines;
}

/** With at most `around` unchanged lines at its start and at its end. */
export function trimmed(lines: DiffLine[], around: number): DiffLine[] {
  const changed = ({ sign }: DiffLine) => sign !== " ";
  return lines.slice(Math.max(lines.findIndex(changed) - around, 0), lines.findLastIndex(changed) + around + 1);
}

/** Where a hunk's lines go, if none of them has a number to show it. */
export function placeOfAdded({ line, old }: Pick<Hunk, "line" | "old">): string {
  return old ? "" : line > 1 ? `after line ${line - 1}` : "at the top";
}

/** What `patch -p1` and `git apply` read, as zeroscope/trace/hunks.py writes it. */
export function unified(hunks: readonly Hunk[]): string {
  const signed = (sign: string, lines: string[]) =>
    lines.map((text) => `${sign}${text}${text.endsWith("\n") ? "" : "\n\\ No newline at end of file\n"}`).join("");
  let [diff, shift] = ["", 0];
  hunks.forEach((hunk, at) => {
    const [before, after] = [hunk.old, hunk.new].map((text) => [...(text.match(/[^\n]*\n|[^\n]+/g) ?? [])]);
    if (hunk.file !== hunks[at - 1]?.file) {
      const path = hunk.file.replace(/^\/+/, "");
      [diff, shift] = [`${diff}--- a/${path}\n+++ b/${path}\n`, 0];
    }
    const range = (line: number, { length }: string[]) => `${length ? line : line - 1},${length}`;
    diff += `@@ -${range(hunk.line, before)} +${range(hunk.line + shift, after)} @@\n`;
    let done = 0;
    for (const { start, stop, lines } of changesBetween(before, after)) {
      diff += signed(" ", before.slice(done, start)) + signed("-", before.slice(start, stop)) + signed("+", lines);
      done = stop;
    }
    diff += signed(" ", before.slice(done));
    shift += after.length - before.length;
  });
  return diff;
}

/** A cell's line magics as they were typed, and not as the Python that IPython made of them. */
export function asTyped(hunk: Hunk): Hunk {
  const typed = (text: string) => text.replace(/get_ipython\(\)\.run_line_magic\('(\w+)', '([^'\\\n]*)'\)/g, "%$1 $2");
  return isCell(hunk.file) ? { ...hunk, old: typed(hunk.old), new: typed(hunk.new) } : hunk;
}
