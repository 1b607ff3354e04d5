// Follows a line from the text that a cell had when it ran, as a trace has it, to the text that it has now.

/** What zeroscope/report/masking puts in place of private text. */
const MASK = /(?:os|__import__\("os"\))\.path\.expanduser\(.*\)|<(?:secret|user|host|name|address)>|~|\S*-packages\//;
const MAX_PAIRS = 4_000_000;

/** Around what was masked, quotes and brackets may have changed too. */
function reads(ran: string): (now: string) => boolean {
  const pieces = ran.split(MASK);
  if (pieces.length === 1) return (now) => now === ran;
  const [first, last] = [pieces[0].replace(/\w?["']+$/, ""), pieces[pieces.length - 1].replace(/^[^,]*["')]/, "")];
  return (now) => now.startsWith(first) && now.endsWith(last);
}

function trimmedLines(text: string): string[] {
  return text.split("\n").map((line) => line.trim());
}

/** For each line that ran, its index now or -1: the longest common subsequence of the lines that are not blank. */
function align(ran: string[], now: string[]): number[] {
  if (ran.length * now.length > MAX_PAIRS) return ran.map((line, at) => (line && reads(line)(now[at] ?? "") ? at : -1));
  const tests = ran.map(reads);
  const same = (old: number, at: number) => Boolean(ran[old] && now[at]) && tests[old](now[at]);
  const common = Array.from({ length: ran.length + 1 }, () => new Uint16Array(now.length + 1));
  for (let old = ran.length - 1; old >= 0; old--) {
    for (let at = now.length - 1; at >= 0; at--) {
      common[old][at] = same(old, at)
        ? common[old + 1][at + 1] + 1
        : Math.max(common[old + 1][at], common[old][at + 1]);
    }
  }
  const found = ran.map(() => -1);
  for (let old = 0, at = 0; old < ran.length && at < now.length; ) {
    if (same(old, at)) found[old++] = at++;
    else if (common[old + 1][at] >= common[old][at + 1]) old++;
    else at++;
  }
  return found;
}

/** The share of the lines that ran which the text still has. */
export function likeness(source: string, text: string): number {
  const ran = trimmedLines(source);
  return align(ran, trimmedLines(text)).filter((at) => at >= 0).length / (ran.filter(Boolean).length || 1);
}

export interface LineNow {
  /** Counted from 0. */
  line: number;
  /** No line reads as it did, so this is the one that stands in its place. */
  edited: boolean;
}

/** `line` is counted from 1, as in a frame. */
export function lineNow(source: string, line: number, text: string): LineNow {
  const [ran, now] = [trimmedLines(source), trimmedLines(text)];
  const found = align(ran, now);
  const old = line - 1;
  if (found[old] >= 0) return { line: found[old], edited: false };
  const moved = now.flatMap((one, at) => (one && one === ran[old] && !found.includes(at) ? [at] : []));
  if (moved.length === 1) return { line: moved[0], edited: false };
  const above = found.findLastIndex((at, index) => index < old && at >= 0);
  const from = (found[above] ?? -1) + 1;
  const to = found.find((at, index) => index > old && at >= 0) ?? now.length;
  const expected = Math.min(from + old - above - 1, Math.max(to - 1, from), now.length - 1);
  // Of the lines between its neighbours, the one that shares the most words with it.
  const words = new Set(ran[old]?.match(/\w+/g));
  const score = (at: number) => [...new Set(now[at].match(/\w+/g))].filter((word) => words.has(word)).length;
  let best = Math.max(expected, 0);
  for (let at = from; at < to; at++) if (score(at) > score(best)) best = at;
  return { line: best, edited: true };
}
