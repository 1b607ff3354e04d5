// Pairs a rank's events into spans: module calls laid out in rows, and waits.
import type { Events } from "../trace/read";
import { type Call, type Collective, type Document, Kind } from "../trace/schema";

/** Spans that do not overlap, in order. Each runs from one event's position to another's, or to OPEN. */
export interface Spans {
  starts: number[];
  ends: number[];
}

/** The end of a span that was still running when the trace stops. */
export const OPEN_END = 2 ** 31 - 1;
const MAX_DEPTH = 24;
/** Facts after which a wait that has no end of its own is over. */
const ENDS_A_WAIT = new Set(["Skipped", "Raised", "Finished"]);

export function emptySpans(): Spans {
  return { starts: [], ends: [] };
}

/** Starts a span, ending the one before it where the two would overlap. */
function begin(spans: Spans, position: number): number {
  const count = spans.starts.length;
  if (count && spans.ends[count - 1] === OPEN_END) spans.ends[count - 1] = position;
  spans.starts.push(position);
  return spans.ends.push(OPEN_END) - 1;
}

interface RunningCall {
  module: number;
  row: number;
  index: number;
}

/** One row for each depth of calls. Backward calls overlap and some have no end: the next phase ends those. */
export function callRows({ kind, subject, detail }: Events, { details, modules }: Document): Spans[] {
  const rows: Spans[] = [];
  const forward: RunningCall[] = [];
  const backward = new Map<number, RunningCall>();
  const running = (call?: RunningCall) => call && rows[call.row].ends[call.index] === OPEN_END;
  const end = (call: RunningCall, position: number) => {
    if (running(call)) rows[call.row].ends[call.index] = position;
  };
  const enclosingBackward = (first: number) => {
    let module = first;
    while (module >= 0 && !running(backward.get(module))) module = modules[module].parent;
    return backward.get(module);
  };
  for (let at = 0; at < kind.length; at++) {
    const gap = kind[at] === Kind.FACT && details[detail[at]].type === "Skipped";
    if (gap) for (const call of forward.splice(0)) end(call, at);
    if (gap || kind[at] === Kind.PHASE) {
      for (const call of backward.values()) end(call, at);
      backward.clear();
    }
    if (kind[at] !== Kind.ENTER && kind[at] !== Kind.EXIT) continue;
    const module = subject[at];
    const isBackward = (details[detail[at]] as Call).backward;
    const earlier = backward.get(module);
    if (isBackward && earlier) end(earlier, at);
    if (kind[at] === Kind.ENTER) {
      const outer = isBackward
        ? enclosingBackward(modules[module].parent)
        : (forward.at(-1) ?? enclosingBackward(module));
      const row = Math.min(outer ? outer.row + 1 : 0, MAX_DEPTH);
      rows[row] ??= emptySpans();
      const call = { module, row, index: begin(rows[row], at) };
      if (isBackward) backward.set(module, call);
      else forward.push(call);
    } else if (!isBackward) {
      const depth = forward.findLastIndex((call) => call.module === module);
      if (depth >= 0) for (const call of forward.splice(depth)) end(call, at);
    }
  }
  return rows;
}

/** The calls of each module, from the rows of all calls. */
export function callsByModule(rows: Spans[], subject: Int32Array): Map<number, Spans> {
  const calls = rows.flatMap((row) => row.starts.map((start, index) => [start, row.ends[index]]));
  const found = new Map<number, Spans>();
  for (const [start, end] of calls.sort((a, b) => a[0] - b[0])) {
    const spans = found.get(subject[start]) ?? emptySpans();
    found.set(subject[start], spans);
    if (start < (spans.ends.at(-1) ?? 0)) continue;
    spans.starts.push(start);
    spans.ends.push(end);
  }
  return found;
}

export function waitSpans({ kind, subject, detail }: Events, { details }: Document): Spans {
  const spans = emptySpans();
  const group = (at: number) => (details[detail[at]] as Collective).group;
  for (let at = 0; at < kind.length; at++) {
    if (kind[at] === Kind.WAIT) begin(spans, at);
    else if (kind[at] === Kind.FACT && spans.ends.at(-1) === OPEN_END && ENDS_A_WAIT.has(details[detail[at]].type)) {
      spans.ends[spans.ends.length - 1] = at;
    } else if (kind[at] === Kind.DONE) {
      const last = spans.starts.length - 1;
      const start = spans.starts[last];
      if (spans.ends[last] === OPEN_END && subject[start] === subject[at] && group(start) === group(at)) {
        spans.ends[last] = at;
      }
    }
  }
  return spans;
}
