// Which rank holds which slice of a weight: as a small bar for the tree, and as a labelled picture.

import { useMemo } from "preact/hooks";
import { joinedOn, joinedShape, type Slice, secondDim, slicesOf } from "../model/slices";
import { type DisplayState, displayStateOf, isSharded2D } from "../model/text/displayState";
import { counted, numberText, ranksText, shapeText } from "../model/text/formatting";
import type { Parameter, Shard } from "../trace/schema";
import { useStore } from "./context";

function sliceText(weight: Parameter, { ranks, shard, across }: Slice): string {
  const span = (start: number, stop: number) => `${numberText(start)} to ${numberText(stop - 1)}`;
  const along = shard.dim < 0 ? "elements" : `along dimension ${shard.dim},`;
  const second = secondDim(weight, shard);
  const [start, stop] = across.map((share) => Math.round(share * weight.shape[second]));
  const also = second < 0 ? "" : `; along dimension ${second}, ${span(start, stop)}`;
  const padding = shard.padding ? `, and ${numberText(shard.padding)} of padding` : "";
  return `${ranksText(ranks)}: ${shapeText(shard.shape)}, ${along} ${span(shard.start, shard.stop)}${also}${padding}`;
}

export function useDisplayState(weight: number): DisplayState {
  const store = useStore();
  return displayStateOf(
    store.trace.document.parameters[weight],
    store.rank.value?.changeAt(weight, store.cursor.value.position),
  );
}

function useSlices(id: number): Slice[] {
  const { trace } = useStore();
  return useMemo(() => {
    const shards = trace.ranks.map(({ number, shards }) => [number, shards.get(id)] as [number, Shard]);
    return slicesOf(
      trace.document.parameters[id],
      shards.filter(([, shard]) => shard),
    );
  }, [trace, id]);
}

/** What a gather gives the cursor's rank, where that is less than the whole weight. */
export function useGatheredShape(id: number): number[] | undefined {
  const { trace, cursor } = useStore();
  const [weight, slices] = [trace.document.parameters[id], useSlices(id)];
  return isSharded2D(weight) ? joinedShape(joinedOn(cursor.value.rank, weight, slices)) : undefined;
}

export function ShardBar({ weight: id, labelled }: { weight: number; labelled?: boolean }) {
  const { trace, cursor } = useStore();
  const [weight, { rank }] = [trace.document.parameters[id], cursor.value];
  const [displayState, cut] = [useDisplayState(id), useSlices(id)];
  const slices = displayState === "absent" || displayState === "whole" ? [] : cut;
  const joined = joinedOn(rank, weight, slices);
  const rows = new Set(slices.map(({ down }) => down[0])).size;
  const columns = slices.length / rows;
  const { dry, world_size } = trace.document.about;
  const everyone =
    dry && world_size > 1 ? `ranks 0-${world_size - 1}` : ranksText(trace.ranks.map(({ number }) => number));
  // A dry run has one rank's slice, so the others are drawn as one.
  const others = dry && slices.length === 1 && weight.shards > 1 && counted(weight.shards - 1, "more shard");
  const percent = (share: number) => `${share * 100}%`;
  return (
    <span
      class={labelled ? "shards labelled" : "shards"}
      data-look={displayState}
      style={{ "--rows": Math.min(new Set(cut.map(({ down }) => down[0])).size, 4) || 1 }}
    >
      {displayState === "whole" && (
        <span class="own" style={{ width: "100%" }} title={`${everyone}: all of it`}>
          {labelled && `${everyone}${world_size > 1 ? ", a copy on each" : ""}`}
        </span>
      )}
      {others && (
        <span class="joined" style={{ left: 0, width: "100%" }} title={others}>
          {labelled && others}
        </span>
      )}
      {slices.map((slice) => {
        const { across, down, ranks } = slice;
        const name =
          rows > 4 || columns > 16 || (others && weight.shards > 4) ? "" : columns > 4 ? ranks[0] : ranksText(ranks);
        return (
          <span
            key={`${across} ${down}`}
            class={ranks.includes(rank) ? "own" : joined.includes(slice) ? "joined" : ""}
            style={{
              left: percent(across[0]),
              width: percent(across[1] - across[0]),
              top: percent(down[0]),
              height: `calc(${percent(down[1] - down[0])} - ${down[1] < 1 ? 1 : 0}px)`,
            }}
            title={sliceText(weight, slice)}
          >
            {labelled && name}
            {labelled && slices.length === 1 && ranks.length > 1 && ", a copy on each"}
          </span>
        );
      })}
    </span>
  );
}
