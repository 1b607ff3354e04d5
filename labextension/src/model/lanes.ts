// Folds ranks that did the same things in the same order into one lane, and finds where the others part from them.
import { type Detail, type Document, Kind } from "../trace/schema";
import type { Rank } from "./rank";

export interface Lane {
  ranks: Rank[];
  /** The first event at which this lane and the usual one differ, or -1. */
  partsAt: number;
  /** It differs from a lane that has more ranks, or from the only other. */
  odd: boolean;
}

/** What must be equal for two events to count as the same. Shapes, values and groups rightly differ by rank. */
function gist(detail: Detail): string {
  switch (detail.type) {
    case "Change":
      return `${detail.state} ${detail.cause}`;
    case "Call":
      return `${detail.backward} ${detail.raised}`;
    case "PhaseChange":
      return detail.phase;
    case "Collective":
      return `${detail.operation} ${detail.parameters}`;
    case "Use":
      return `${detail.access} ${detail.operator}`;
    case "Stall":
      return "";
    default:
      return detail.type;
  }
}

/** The first position in each rank at which they differ, or null. A stall is a matter of timing, so it is passed. */
function difference(one: Rank, other: Rank, gists: Int32Array): [number, number] | null {
  const [a, b] = [one.events, other.events];
  for (let i = 0, j = 0; ; i++, j++) {
    while (i < one.count && gists[a.detail[i]] === 0) i++;
    while (j < other.count && gists[b.detail[j]] === 0) j++;
    if (i === one.count && j === other.count) return null;
    const numbered = a.kind[i] >= Kind.COLLECTIVE && a.kind[i] <= Kind.DONE;
    const same = a.kind[i] === b.kind[j] && gists[a.detail[i]] === gists[b.detail[j]];
    if (!same || (!numbered && a.subject[i] !== b.subject[j])) {
      return [Math.min(i, one.count - 1), Math.min(j, other.count - 1)];
    }
  }
}

export function foldRanks(ranks: Rank[], document: Document): Lane[] {
  const numbers = new Map([["", 0]]);
  const gists = Int32Array.from(document.details, (detail) => {
    const key = gist(detail);
    if (!numbers.has(key)) numbers.set(key, numbers.size);
    return numbers.get(key) as number;
  });
  const groups: Rank[][] = [];
  for (const rank of ranks) {
    const group = groups.find(
      ([first]) => first.stored.exit?.signal === rank.stored.exit?.signal && !difference(first, rank, gists),
    );
    if (group) group.push(rank);
    else groups.push([rank]);
  }
  const [usual, second] = groups.toSorted((a, b) => b.length - a.length);
  const tied = second?.length === usual?.length;
  return groups.map((group) => {
    const other = group === usual ? (tied ? second : undefined) : usual;
    return { ranks: group, partsAt: (other && difference(group[0], other[0], gists)?.[0]) ?? -1, odd: !!other };
  });
}

export function unfold(lanes: Lane[]): Lane[] {
  const single = lanes.flatMap((lane) => lane.ranks.map((rank) => ({ ...lane, ranks: [rank] })));
  return single.sort((a, b) => a.ranks[0].number - b.ranks[0].number);
}
