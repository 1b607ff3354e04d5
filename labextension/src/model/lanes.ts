// Folds ranks that did the same things in the same order into one lane, and finds where the others diverge from them.
import { type Detail, type Document, Kind } from "../trace/schema";
import type { Rank } from "./rank";

export interface Lane {
  ranks: Rank[];
  /** The first event at which this lane and the largest one differ, or -1. */
  divergesAt: number;
  /** The rank whose event that is. */
  divergesOn: Rank;
  /** It differs from a lane that has more ranks, or no lane has more. */
  odd: boolean;
}

/** What must be equal for two events to count as the same. Shapes, values and groups rightly differ by rank. */
function comparisonKey(detail: Detail): string {
  switch (detail.type) {
    case "Change":
      return `${detail.state} ${detail.cause}`;
    case "Call":
      return `${detail.backward} ${detail.raised}`;
    case "PhaseChange":
      return detail.phase;
    case "Collective":
      return `${detail.operation} ${detail.parameters}`;
    default:
      return detail.type;
  }
}

/** A collective's subject is only its number in its group. */
function subjectOf({ events }: Rank, position: number): number {
  return events.kind[position] === Kind.COLLECTIVE ? 0 : events.subject[position];
}

/** Two hashes of a rank's events, so that many ranks are sorted without comparing each pair. */
function hashEvents(rank: Rank, detailKeys: Int32Array): string {
  const { kind, detail } = rank.events;
  let [first, second] = [1, 1];
  for (let at = 0; at < rank.count; at++) {
    if (rank.variesByRank(at)) continue;
    const [code, subject] = [detailKeys[detail[at]] * 16 + kind[at], subjectOf(rank, at)];
    first = Math.imul(Math.imul(first ^ code, 0x01000193) ^ subject, 0x01000193);
    second = Math.imul(Math.imul(second + code, 0x2c1b3c6d) + subject, 0x297a2d39) ^ (second >>> 15);
  }
  return `${first} ${second}`;
}

/** The first position in `one` at which the two differ, or -1. */
function firstDifference(one: Rank, other: Rank, detailKeys: Int32Array): number {
  const [a, b] = [one.events, other.events];
  for (let i = 0, j = 0; ; i++, j++) {
    while (i < one.count && one.variesByRank(i)) i++;
    while (j < other.count && other.variesByRank(j)) j++;
    if (i === one.count && j === other.count) return -1;
    const same = a.kind[i] === b.kind[j] && detailKeys[a.detail[i]] === detailKeys[b.detail[j]];
    if (!same || subjectOf(one, i) !== subjectOf(other, j)) return Math.max(Math.min(i, one.count - 1), 0);
  }
}

/** Ranks with equal events still get lanes of their own when a finding or a signal hit only some of them. */
function outcomeOf({ number, stored: { exit } }: Rank, { verdict }: Document): string {
  const hit = verdict.findings.map((finding) => finding.severity !== "note" && finding.ranks.includes(number));
  return `${exit?.by_launcher ? "" : (exit?.signal ?? "")} ${hit}`;
}

export function foldRanks(ranks: Rank[], document: Document): Lane[] {
  const numbers = new Map<string, number>();
  const detailKeys = Int32Array.from(document.details, (detail) => {
    const key = comparisonKey(detail);
    if (!numbers.has(key)) numbers.set(key, numbers.size);
    return numbers.get(key) as number;
  });
  const alike = new Map<string, Rank[]>();
  for (const rank of ranks) {
    // Seen from outside, ranks may differ in nothing but where they stand.
    const stacks = document.about.outside ? rank.events.stack.join() : "";
    const key = `${outcomeOf(rank, document)} ${hashEvents(rank, detailKeys)} ${stacks}`;
    alike.set(key, [...(alike.get(key) ?? []), rank]);
  }
  const groups = [...alike.values()];
  const [largest, second] = groups.toSorted((a, b) => b.length - a.length);
  const tied = second?.length === largest?.length;
  return groups.map((group) => {
    const other = group === largest ? (tied ? second : undefined) : largest;
    return {
      ranks: group,
      divergesAt: other ? firstDifference(group[0], other[0], detailKeys) : -1,
      divergesOn: group[0],
      odd: !!other,
    };
  });
}

export function unfoldRanks(lanes: Lane[]): Lane[] {
  const single = lanes.flatMap((lane) => lane.ranks.map((rank) => ({ ...lane, ranks: [rank] })));
  return single.sort((a, b) => a.ranks[0].number - b.ranks[0].number);
}
