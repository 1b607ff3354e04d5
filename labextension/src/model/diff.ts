// The lines of a hunk as a diff shows them.
import type { Hunk } from "../trace/schema";

export interface DiffLine {
  sign: " " | "-" | "+";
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
  const common = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
  for (let a = before.length - 1; a >= 0; a--) {
    for (let b = after.length - 1; b >= 0; b--) {
      common[a][b] = before[a] === after[b] ? common[a + 1][b + 1] + 1 : Math.max(common[a + 1][b], common[a][b + 1]);
    }
  }
  const lines: DiffLine[] = [];
  for (let a = 0, b = 0; a < before.length || b < after.length; ) {
    const same = a < before.length && before[a] === after[b];
    if (same || b === after.length || (a < before.length && common[a + 1][b] >= common[a][b + 1])) {
      lines.push({ sign: same ? " " : "-", number: line + a, text: before[a++] });
      b += Number(same);
    } else lines.push({ sign: "+", text: after[b++] });
  }
  return lines;
}

/** With at most `around` unchanged lines at its start and at its end. */
export function trimmed(lines: DiffLine[], around: number): DiffLine[] {
  const changed = ({ sign }: DiffLine) => sign !== " ";
  return lines.slice(Math.max(lines.findIndex(changed) - around, 0), lines.findLastIndex(changed) + around + 1);
}
