// The numbers behind the three charts. zeroscope/report/charts.py computes the same for Python.
import { type Change, type Collective, Kind } from "../trace/schema";
import type { Rank } from "./rank";
import { gatheredSizeOf } from "./sizes";
import { moduleName, weightName } from "./text/formatting";
import type { Trace } from "./trace";

export const SETUP = -1;
const MAX_POINTS = 2000;
const MAX_MODULES = 15;

/** Indices that keep the lowest and highest value of each stretch, so that no peak is lost. */
export function downsample(values: Float64Array): number[] {
  const width = Math.max(Math.ceil((2 * values.length) / MAX_POINTS), 1);
  const kept = new Set<number>();
  for (let first = 0; first < values.length; first += width) {
    let [low, high] = [first, first];
    for (let at = first; at < Math.min(first + width, values.length); at++) {
      if (values[at] < values[low]) low = at;
      if (values[at] > values[high]) high = at;
    }
    kept.add(Math.min(low, high)).add(Math.max(low, high));
  }
  return values.length ? [...kept.add(values.length - 1)] : [];
}

/** The modules whose weights a rank gathered the most bytes of after the set-up, largest first. */
export function gatheredByModule({ document }: Trace, rank: Rank): [string, number][] {
  const totals = new Map<string, number>();
  const { endOfSetup } = rank;
  document.parameters.forEach((weight, id) => {
    const isGathered = (at: number) => rank.detail<Change>(at).state === "gathered";
    const gathers = rank
      .changesOf(id)
      .filter((at, index, all) => at > endOfSetup && index > 0 && isGathered(at) && !isGathered(all[index - 1]));
    const [owner = -1] = weight.owners;
    const name = owner >= 0 ? moduleName(document, owner) : weightName(document, id);
    if (gathers.length) totals.set(name, (totals.get(name) ?? 0) + gathers.length * gatheredSizeOf(weight));
  });
  return [...totals].sort((a, b) => b[1] - a[1]).slice(0, MAX_MODULES);
}

/** Microseconds that a rank spent blocked on gathers, by step. The set-up is step `SETUP`. */
export function waitingByStep(rank: Rank): Map<number, number> {
  const [{ starts, ends }, { endOfSetup }] = [rank.waits, rank];
  const totals = new Map<number, number>();
  starts.forEach((start, index) => {
    if (rank.events.kind[ends[index]] !== Kind.DONE || !rank.detail<Collective>(start).operation.includes("all_gather"))
      return;
    const step = start < endOfSetup ? SETUP : rank.stepAt(start).step;
    totals.set(step, (totals.get(step) ?? 0) + rank.events.time[ends[index]] - rank.events.time[start]);
  });
  return totals;
}
