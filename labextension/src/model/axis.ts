// Where each event lies along the timeline: by its time, or by its order.
import type { Collective, Document } from "../trace/schema";
import type { Rank } from "./rank";
import { clamp, lastAtMost } from "./search";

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
    const margin = Math.max((last - first) * 0.04, 3);
    this.start = first - margin / 4;
    this.end = last + margin;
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
function meetingsOf(ranks: Rank[], { groups, about }: Document): number[][] {
  const tables = ranks.map((rank) => {
    const table = new Map<number, number>();
    for (const at of rank.collectives) {
      const { group } = rank.detail<Collective>(at);
      if (groups[group]?.ranks.length === about.world_size)
        table.set(rank.events.subject[at] * groups.length + group, at);
    }
    return table;
  });
  const meetings = ranks.map((): number[] => []);
  for (const key of tables[0]?.keys() ?? []) {
    const positions = tables.map((table) => table.get(key) ?? -1);
    if (positions.some((at, index) => at <= (meetings[index].at(-1) ?? -1))) continue;
    for (let index = 0; index < ranks.length; index++) meetings[index].push(positions[index]);
  }
  return meetings;
}

/** One unit for each event. Ranks are lined up where they meet, so that none drifts. */
export function orderAxis(ranks: Rank[], document: Document): Axis {
  const meetings = meetingsOf(ranks, document);
  const shared = meetings[0]?.length ?? 0;
  const columns = ranks.map((rank) => new Float64Array(rank.count));
  for (let meeting = 0, base = 0; meeting <= shared; meeting++) {
    let longest = 0;
    for (let index = 0; index < ranks.length; index++) {
      const first = meeting ? meetings[index][meeting - 1] : 0;
      const stop = meeting < shared ? meetings[index][meeting] : ranks[index].count;
      for (let at = first; at < stop; at++) columns[index][at] = base + at - first;
      longest = Math.max(longest, stop - first);
    }
    base += longest;
  }
  return new Axis("order", new Map(ranks.map((rank, index) => [rank, columns[index]])));
}
