// Where each event lies along the timeline: by its time, or by its order.
import type { Collective, Document } from "../trace/schema";
import { clamp, lastAtMost } from "./numeric";
import type { Rank } from "./rank";

export type AxisMode = "order" | "time";

export class Axis {
  readonly start: number;
  readonly end: number;

  constructor(
    readonly mode: AxisMode,
    private readonly columns: Map<Rank, Float64Array>,
  ) {
    const used = [...columns.values()].filter((column) => column.length);
    const first = used.length ? used.reduce((least, column) => Math.min(least, column[0]), Infinity) : 0;
    const last = used.reduce((most, column) => Math.max(most, column[column.length - 1]), first);
    // Room after the last event, so that the state it leaves and a wait that never ends can be seen.
    const length = last - first;
    this.start = first - Math.max(length * 0.01, 1);
    this.end = last + Math.max(length * 0.04, mode === "order" ? clamp(length * 0.2, 3, 24) : 3);
  }

  of(rank: Rank): Float64Array {
    return this.columns.get(rank) as Float64Array;
  }

  /** A position past the rank's last event stands for the end of the timeline. */
  at(rank: Rank, position: number): number {
    return position < 0 ? this.start : (this.of(rank)[position] ?? this.end);
  }

  /** The rank's last event at or before `x`, or -1. */
  before(rank: Rank, x: number): number {
    return lastAtMost(this.of(rank), x);
  }

  nearest(rank: Rank, x: number): number {
    const column = this.of(rank);
    const at = this.before(rank, x);
    return clamp(column[at + 1] - x < x - column[at] ? at + 1 : at, 0, rank.count - 1);
  }
}

export function timeAxis(ranks: Rank[]): Axis {
  return new Axis("time", new Map(ranks.map((rank) => [rank, rank.events.time])));
}

/** For each rank, its positions in the collectives that every rank joined, and joined in the same order. */
function syncPointsOf(ranks: Rank[], { groups, about }: Document): number[][] {
  const tables = ranks.map((rank) => {
    const table = new Map<number, number>();
    for (const at of rank.collectives) {
      const { group } = rank.detail<Collective>(at);
      if (groups[group]?.ranks.length === about.world_size)
        table.set(rank.events.subject[at] * groups.length + group, at);
    }
    return table;
  });
  const syncPoints = ranks.map((): number[] => []);
  for (const key of tables[0]?.keys() ?? []) {
    const positions = tables.map((table) => table.get(key) ?? -1);
    if (positions.some((at, index) => at <= (syncPoints[index].at(-1) ?? -1))) continue;
    for (let index = 0; index < ranks.length; index++) syncPoints[index].push(positions[index]);
  }
  return syncPoints;
}

/** Numbers a rank's events by the slot that they fall in. One that varies by rank shares the slot before it. */
function slotsOf(rank: Rank, syncPoints: number[], firstSlots: number[]): Int32Array {
  const slots = new Int32Array(rank.count);
  for (let at = 0, sync = 0, slot = 0; at < rank.count; at++) {
    if (at === syncPoints[sync]) slot = firstSlots[sync++] ?? slot + 1;
    else if (!rank.variesByRank(at)) slot++;
    slots[at] = slot;
  }
  return slots;
}

/** One unit for each event. Ranks are aligned at sync points, and each leaves room for the others' extra events. */
export function orderAxis(ranks: Rank[], document: Document): Axis {
  const syncPoints = syncPointsOf(ranks, document);
  const unaligned = ranks.map((rank, index) => slotsOf(rank, syncPoints[index], []));
  const firstSlots: number[] = [];
  for (let sync = 0; sync < (syncPoints[0]?.length ?? 0); sync++) {
    let longest = 0;
    unaligned.forEach((slots, index) => {
      longest = Math.max(longest, slots[syncPoints[index][sync]] - (sync ? slots[syncPoints[index][sync - 1]] : 0));
    });
    firstSlots.push((firstSlots[sync - 1] ?? 0) + longest);
  }
  const slotted = ranks.map((rank, index) => slotsOf(rank, syncPoints[index], firstSlots));
  const starts = new Float64Array(slotted.reduce((most, slots) => Math.max(most, slots.at(-1) ?? 0), 0) + 2);
  const columns = slotted.map((slots) => {
    const offsets = new Float64Array(slots.length);
    for (let at = 0; at < slots.length; at++) {
      if (slots[at] === slots[at - 1]) offsets[at] = offsets[at - 1] + 1;
      starts[slots[at] + 1] = Math.max(starts[slots[at] + 1], offsets[at] + 1);
    }
    return offsets;
  });
  for (let slot = 1; slot < starts.length; slot++) starts[slot] += starts[slot - 1];
  columns.forEach((column, index) => {
    for (let at = 0; at < column.length; at++) column[at] += starts[slotted[index][at]];
  });
  return new Axis("order", new Map(ranks.map((rank, index) => [rank, columns[index]])));
}
