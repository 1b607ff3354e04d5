// The stretches in which two lists of lines differ.

/** The lines from `start` up to `stop` give way to `lines`. */
export interface LineChange {
  start: number;
  stop: number;
  lines: string[];
}

const MAX_PAIRS = 4_000_000;

/** In order, by the longest common subsequence. Between texts too long for that, it is one change. */
export function changesBetween(before: string[], after: string[], alike = (a: string, b: string) => a === b) {
  let [head, tail] = [0, 0];
  const shorter = Math.min(before.length, after.length);
  while (head < shorter && alike(before[head], after[head])) head++;
  while (head + tail < shorter && alike(before[before.length - 1 - tail], after[after.length - 1 - tail])) tail++;
  const [old, next] = [before, after].map((lines) => lines.slice(head, lines.length - tail));
  if (old.length * next.length > MAX_PAIRS) return [{ start: head, stop: head + old.length, lines: next }];
  const same = (a: number, b: number) => a < old.length && b < next.length && alike(old[a], next[b]);
  const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(next.length + 1));
  for (let a = old.length - 1; a >= 0; a--) {
    for (let b = next.length - 1; b >= 0; b--) {
      common[a][b] = same(a, b) ? common[a + 1][b + 1] + 1 : Math.max(common[a + 1][b], common[a][b + 1]);
    }
  }
  const changes: LineChange[] = [];
  for (let a = 0, b = 0; a < old.length || b < next.length; a++, b++) {
    const [firstOld, firstNext] = [a, b];
    while ((a < old.length || b < next.length) && !same(a, b)) {
      if (b === next.length || (a < old.length && common[a + 1][b] >= common[a][b + 1])) a++;
      else b++;
    }
    if (a > firstOld || b > firstNext)
      changes.push({ start: head + firstOld, stop: head + a, lines: next.slice(firstNext, b) });
  }
  return changes;
}
