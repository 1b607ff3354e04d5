// Which samples and inputs each rank had, as tables with a row for each rank.
import { type Document, type Epoch, type Inputs, Kind } from "../trace/schema";
import type { Rank } from "./rank";

export interface Cell {
  value: number;
  /** Another rank has it too. */
  shared: boolean;
  position: number;
}

export interface SampleRow {
  rank: number;
  /** An epoch's batches, or the calls of a model before each backward pass. */
  groups: Cell[][];
}

export interface EpochTable {
  /** As the lowest rank recorded it. */
  epoch: Epoch;
  stack: number;
  rows: SampleRow[];
}

export function hasSamples({ details }: Document): boolean {
  return details.some((detail) => detail.type === "Epoch" || detail.type === "Inputs");
}

function positionsOf(rank: Rank, type: "Epoch" | "Inputs"): number[] {
  const found = [];
  for (let at = 0; at < rank.count; at++) {
    if (rank.events.kind[at] === Kind.FACT && rank.detail(at).type === type) found.push(at);
  }
  return found;
}

function markShared(rows: SampleRow[]): SampleRow[] {
  const holders = new Map<number, number>();
  for (const { groups } of rows) {
    for (const value of new Set(groups.flat().map((cell) => cell.value))) {
      holders.set(value, (holders.get(value) ?? 0) + 1);
    }
  }
  for (const cell of rows.flatMap((row) => row.groups.flat())) cell.shared = (holders.get(cell.value) ?? 0) > 1;
  return rows;
}

function batchesOf({ indices, batch_size }: Epoch, position: number): Cell[][] {
  const [cells, size] = [indices.map((value) => ({ value, shared: false, position })), Math.max(batch_size, 1)];
  return Array.from({ length: Math.ceil(cells.length / size) }, (_, at) => cells.slice(at * size, (at + 1) * size));
}

/** A long epoch is recorded twice, and the later record stands. */
export function epochTables(ranks: Rank[]): EpochTable[] {
  const tables: EpochTable[] = [];
  for (const rank of ranks) {
    const latest = new Map(positionsOf(rank, "Epoch").map((at) => [rank.detail<Epoch>(at).number, at]));
    [...latest]
      .sort(([one], [other]) => one - other)
      .forEach(([, at], index) => {
        const epoch = rank.detail<Epoch>(at);
        tables[index] ??= { epoch, stack: rank.events.stack[at], rows: [] };
        tables[index].rows.push({ rank: rank.number, groups: batchesOf(epoch, at) });
      });
  }
  return tables.map((table) => ({ ...table, rows: markShared(table.rows) }));
}

/** The digest of each call's first tensor. */
export function inputRows(ranks: Rank[]): SampleRow[] {
  const rows = ranks.map((rank) => {
    const turns = new Map<number, Cell[]>();
    for (const position of positionsOf(rank, "Inputs")) {
      const { turn, digests } = rank.detail<Inputs>(position);
      turns.set(turn, [...(turns.get(turn) ?? []), { value: digests[0] ?? 0, shared: false, position }]);
    }
    return { rank: rank.number, groups: [...turns.values()] };
  });
  return markShared(rows.filter((row) => row.groups.length));
}
