// The lines of a hunk as a diff shows them.
import type { Hunk } from "../../trace/schema";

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
  const alike = (a: number, b: number) => before[a]?.trimStart() === after[b]?.trimStart();
  const common = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
  for (let a = before.length - 1; a >= 0; a--) {
    for (let b = after.length - 1; b >= 0; b--) {
      common[a][b] = alike(a, b) ? common[a + 1][b + 1] + 1 : Math.max(common[a + 1][b], common[a][b + 1]);
    }
  }
  const lines: DiffLine[] = [];
  for (let a = 0, b = 0; a < before.length || b < after.length; ) {
    if (alike(a, b)) {
      const shift = after[b].trim() ? after[b].length - before[a].length : 0;
      lines.push({ sign: shift > 0 ? "→" : shift < 0 ? "←" : " ", number: line + a++, text: after[b++] });
    } else if (b === after.length || (a < before.length && common[a + 1][b] >= common[a][b + 1])) {
      lines.push({ sign: "-", number: line + a, text: before[a++] });
    } else lines.push({ sign: "+", text: after[b++] });
  }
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
