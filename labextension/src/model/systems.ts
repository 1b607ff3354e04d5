// What each sharding system does with a weight. No other file looks at a system's name.
import type { Parameter, System } from "../trace/schema";

export interface Capabilities {
  /** It gathers the weight for each use and releases it afterwards, keeping its shard throughout. */
  gathersOnUse: boolean;
  /** A rank computes with its shard, so being partitioned is the weight's working state. */
  computesOnShard: boolean;
  /** Each rank has a full copy of its own, and the shape that it records is that of the copy. */
  copyPerRank: boolean;
  /** Between gathers the module holds a DTensor of the shard, and not an empty placeholder. */
  dtensorUntilGather: boolean;
}

const NONE: Capabilities = {
  gathersOnUse: false,
  computesOnShard: false,
  copyPerRank: false,
  dtensorUntilGather: false,
};

/** `System` is generated from Python's enum, so tsc fails until a new member has its row. */
const SYSTEMS: Record<System, Capabilities> = {
  plain: { ...NONE, copyPerRank: true },
  replicated: { ...NONE, copyPerRank: true },
  zero3: { ...NONE, gathersOnUse: true },
  fsdp1: { ...NONE, gathersOnUse: true },
  fsdp2: { ...NONE, gathersOnUse: true, dtensorUntilGather: true },
  dtensor: { ...NONE, computesOnShard: true },
  autotp: { ...NONE, computesOnShard: true },
  experts: { ...NONE, computesOnShard: true },
};

/** A trace from a later release may name a system that has no row here. */
export function capabilitiesOf({ system }: Parameter): Capabilities {
  return Object.hasOwn(SYSTEMS, system) ? SYSTEMS[system] : NONE;
}
