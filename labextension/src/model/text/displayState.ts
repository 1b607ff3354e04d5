// What a weight's state is called, and what that means, for a reader who is new to sharding.
import type { Change, Document, Parameter, Shard } from "../../trace/schema";
import { secondDim } from "../slices";
import { capabilitiesOf } from "../systems";

export type DisplayState = "absent" | "partitioned" | "sharded" | "in flight" | "prefetching" | "gathered" | "whole";

export function displayStateOf(weight: Parameter, change: Change | undefined): DisplayState {
  if (!change) return "absent";
  const { computesOnShard, gathersOnUse } = capabilitiesOf(weight);
  if (change.state === "in flight") return change.cause === "prefetch" ? "prefetching" : "in flight";
  if (change.state === "partitioned") return computesOnShard ? "sharded" : "partitioned";
  return gathersOnUse && change.cause !== "creation" ? "gathered" : "whole";
}

const EXPLANATIONS: Record<DisplayState, string> = {
  absent: "It does not exist yet on this rank.",
  partitioned: "Each rank keeps one slice. Until a gather, the tensor in the module is an empty placeholder.",
  sharded: "Each rank keeps one slice, and computes with that slice alone.",
  "in flight": "The ranks are sending their slices to one another. It cannot be used yet.",
  prefetching: "The ranks are sending their slices ahead of need. It cannot be used yet.",
  gathered: "The slices are joined, so this rank has the whole weight until it is released.",
  whole: "This rank holds all of it.",
};

/** Both FSDP2 and tensor parallelism shard it, and a gather undoes only the first. */
export function isSharded2D(weight: Parameter): boolean {
  return weight.gathered_shards > 1;
}

export function explainState(weight: Parameter, displayState: DisplayState): string {
  if (displayState === "gathered" && isSharded2D(weight))
    return "FSDP2's slices are joined, and tensor parallelism still cuts it.";
  if (displayState === "partitioned" && capabilitiesOf(weight).dtensorUntilGather) {
    return "Each rank keeps one slice. Until a gather, the tensor in the module is a DTensor of that slice.";
  }
  return EXPLANATIONS[displayState];
}

/** torch's words for a linear layer are those of its matrix transposed, so a row-wise layer is drawn in columns. */
export function explainCut({ modules }: Document, weight: Parameter, shard: Shard): string {
  const isLinear = weight.shape.length === 2 && modules[weight.owners[0]]?.class_name.startsWith("Linear");
  if (!isLinear || !(isSharded2D(weight) || capabilitiesOf(weight).computesOnShard)) return "";
  if (shard.dim !== 1 && secondDim(weight, shard) !== 1) return "";
  return "The weight is stored as [outputs, inputs], so sharding the layer by rows cuts the inputs: the columns here.";
}
