// Which rank holds which slice of a weight: as a small bar for the tree, and as a labelled picture.

import { type DisplayState, displayStateOf } from "../model/displayState";
import { numberText, ranksText, shapeText } from "../model/formatting";
import { numel } from "../model/sizes";
import type { Trace } from "../model/trace";
import type { Parameter, Shard } from "../trace/schema";
import { useStore } from "./context";

interface Slice {
  ranks: number[];
  shard: Shard | undefined;
  /** As shares of the whole. */
  from: number;
  to: number;
}

function is2DShard(weight: Parameter, { dim, shape }: Shard): boolean {
  return dim >= 0 && shape.some((size, at) => at !== dim && size !== weight.shape[at]);
}

function slicesOf(trace: Trace, id: number, displayState: DisplayState): Slice[] {
  const weight = trace.document.parameters[id];
  const slices = new Map<string, Slice>();
  for (const [index, rank] of trace.ranks.entries()) {
    const shard = displayState === "whole" ? undefined : rank.shards.get(id);
    if (!shard && displayState !== "whole") continue;
    const length = (shard && shard.dim >= 0 ? weight.shape[shard.dim] : numel(weight.shape)) || 1;
    let [from, to] = shard ? [shard.start / length, Math.min(shard.stop / length, 1)] : [0, 1];
    // A weight that is cut along two dimensions does not fit one bar, so each rank gets an equal cell.
    if (shard && is2DShard(weight, shard)) [from, to] = [index, index + 1].map((edge) => edge / trace.ranks.length);
    const slice = slices.get(`${from} ${to}`) ?? { ranks: [], shard, from, to };
    slice.ranks.push(rank.number);
    if (to > from) slices.set(`${from} ${to}`, slice);
  }
  return [...slices.values()].slice(0, 256);
}

function sliceText({ ranks, shard }: Slice): string {
  if (!shard) return `${ranksText(ranks)}: all of it`;
  const along = shard.dim < 0 ? "elements" : `along dimension ${shard.dim},`;
  const padding = shard.padding ? `, and ${numberText(shard.padding)} of padding` : "";
  return `${ranksText(ranks)}: ${shapeText(shard.shape)}, ${along} ${numberText(shard.start)} to ${numberText(shard.stop - 1)}${padding}`;
}

export function useDisplayState(weight: number): DisplayState {
  const store = useStore();
  return displayStateOf(
    store.trace.document.parameters[weight],
    store.rank.value?.changeAt(weight, store.cursor.value.position),
  );
}

export function ShardBar({ weight, labelled }: { weight: number; labelled?: boolean }) {
  const store = useStore();
  const displayState = useDisplayState(weight);
  const slices = displayState === "absent" ? [] : slicesOf(store.trace, weight, displayState);
  return (
    <span class={labelled ? "shards labelled" : "shards"} data-look={displayState}>
      {slices.map((slice) => (
        <span
          key={slice.from}
          class={slice.ranks.includes(store.cursor.value.rank) ? "own" : ""}
          style={{ left: `${slice.from * 100}%`, width: `${(slice.to - slice.from) * 100}%` }}
          title={sliceText(slice)}
        >
          {labelled && (slices.length <= 4 ? ranksText(slice.ranks) : slices.length <= 16 ? slice.ranks[0] : "")}
          {labelled && slices.length === 1 && slice.ranks.length > 1 && ", a copy on each"}
        </span>
      ))}
    </span>
  );
}
