// One rank's events, indexed so that the state at any moment is a binary search away.
import type { Events } from "../trace/read";
import type { Change, Detail, Document, Phase, PhaseChange, Shard, StoredRank } from "../trace/schema";
import { Kind } from "../trace/schema";
import { lastAtMost } from "./numeric";
import { gatheredSizeOf, numel, sizeOf } from "./sizes";
import { callRows, callsByModule, type Spans, waitSpans } from "./spans";
import { capabilitiesOf } from "./systems";
import { Training } from "./training";

/** A quantity that takes `values[i]` at the event `positions[i]` and keeps it until the next. */
export interface Series {
  positions: ArrayLike<number>;
  values: Float64Array;
  peak: number;
}

const NONE: number[] = [];
/** The facts that get a mark of their own on the timeline. */
const MARKED_FACTS = new Set(["Raised", "Skipped", "Blind", "Unrepaired", "Replacement", "Bypass"]);
const TRAINING_FACTS = new Set(["Gradients", "Update"]);

export class Rank {
  readonly number: number;
  readonly count: number;
  readonly shards: Map<number, Shard>;
  /** Positions of events, by what they are. */
  readonly phases: number[] = [];
  readonly stages: number[] = [];
  readonly collectives: number[] = [];
  readonly facts: number[] = [];
  /** Each stands for events that were left out, between its own time and that of the next event. */
  readonly gaps: number[] = [];
  readonly training: Training = new Training(this);
  private readonly changes: number[][] = [];
  private readonly uses: number[][] = [];
  private readonly cache = new Map<string, unknown>();

  constructor(
    private readonly document: Document,
    readonly stored: StoredRank,
    readonly events: Events,
  ) {
    this.number = stored.rank;
    this.count = events.kind.length;
    this.shards = new Map(stored.shards.map((shard) => [shard.parameter, shard]));
    const { kind, subject } = events;
    const indexEvent = (table: number[][], at: number) => {
      table[subject[at]] ??= [];
      table[subject[at]].push(at);
    };
    for (let at = 0; at < this.count; at++) {
      if (kind[at] === Kind.STATE) indexEvent(this.changes, at);
      else if (kind[at] === Kind.USE) indexEvent(this.uses, at);
      else if (kind[at] === Kind.PHASE) this.phases.push(at);
      else if (kind[at] === Kind.COLLECTIVE) this.collectives.push(at);
      else if (kind[at] === Kind.FACT) {
        const { type } = this.detail(at);
        if (type === "Skipped") this.gaps.push(at);
        if (MARKED_FACTS.has(type)) this.facts.push(at);
        else if (type === "StageChange") this.stages.push(at);
        else if (TRAINING_FACTS.has(type)) this.training.add(at);
        else if (type === "GradientUse" && subject[at] >= 0) indexEvent(this.uses, at);
      }
    }
  }

  private cached<T>(key: string, make: () => T): T {
    if (!this.cache.has(key)) this.cache.set(key, make());
    return this.cache.get(key) as T;
  }

  detail<T extends Detail = Detail>(position: number): T {
    return this.document.details[this.events.detail[position]] as T;
  }

  /** A weight's whole shape here. Ranks that each keep a copy can disagree on it, by mistake. */
  shapeOf(id: number): number[] {
    const weight = this.document.parameters[id];
    return (capabilitiesOf(weight).copyPerRank && this.shards.get(id)?.shape) || weight.shape;
  }

  changesOf(weight: number): number[] {
    return this.changes[weight] ?? NONE;
  }

  usesOf(weight: number): number[] {
    return this.uses[weight] ?? NONE;
  }

  /** The change that a weight's state after `position` comes from; undefined before the weight exists. */
  changeAt(weight: number, position: number): Change | undefined {
    const changes = this.changesOf(weight);
    const index = lastAtMost(changes, position);
    return index < 0 ? undefined : this.detail<Change>(changes[index]);
  }

  stepAt(position: number): { step: number; phase: Phase } {
    const entered = this.phases[lastAtMost(this.phases, position)];
    if (entered === undefined) return { step: 0, phase: "setup" };
    return { step: this.events.subject[entered], phase: this.detail<PhaseChange>(entered).phase };
  }

  /** The position of the first forward. Set-up has step 0's number, and is no part of that step. */
  get endOfSetup(): number {
    return this.phases.find((at) => this.detail<PhaseChange>(at).phase === "forward") ?? this.count;
  }

  /** In microseconds. */
  gapLength(gap: number): number {
    return (this.events.time[gap + 1] ?? this.events.time[gap]) - this.events.time[gap];
  }

  /** The weight that an event is about, or -1. */
  weightAt(position: number): number {
    const kind = this.events.kind[position];
    return kind === Kind.STATE || kind === Kind.USE || kind === Kind.FACT ? this.events.subject[position] : -1;
  }

  /** Healthy ranks differ in these: waits are a matter of timing, and one rank often initialises or logs for all. */
  variesByRank(position: number): boolean {
    const kind = this.events.kind[position];
    return kind >= Kind.WAIT && (kind !== Kind.FACT || this.detail(position).type !== "Raised");
  }

  get calls(): Spans[] {
    return this.cached("calls", () => callRows(this.events, this.document));
  }

  callsOf(module: number): Spans | undefined {
    return this.cached("modules", () => callsByModule(this.calls, this.events.subject)).get(module);
  }

  get waits(): Spans {
    return this.cached("waits", () => waitSpans(this.events, this.document));
  }

  /** Parameter bytes on the device, counted as zeroscope/analysis/state.py counts them. */
  get resident(): Series {
    return this.cached("resident", () => {
      const { parameters } = this.document;
      const sizes = parameters.map(gatheredSizeOf);
      const shardBytes = parameters.map((weight, id) => {
        const shard = this.shards.get(id);
        const count = shard ? numel(shard.shape) : Math.floor(numel(weight.shape) / Math.max(weight.shards, 1));
        return weight.offload ? 0 : count * weight.itemsize;
      });
      return this.runningTotal(parameters.keys(), (id, change) => {
        if (parameters[id].replaced) return 0;
        if (change.state !== "partitioned" && change.cause === "creation") return sizeOf(parameters[id]);
        if (change.cause === "parallelize_module" && parameters[id].gathered_shards > 1) return sizes[id];
        if (change.state === "partitioned") return shardBytes[id];
        const keepsShard = capabilitiesOf(parameters[id]).gathersOnUse && parameters[id].shards > 1;
        return sizes[id] + (keepsShard ? shardBytes[id] : 0);
      });
    });
  }

  /** How many of these weights are whole. `key` names the set. */
  gathered(key: string, weights: () => Iterable<number>): Series {
    return this.cached(`gathered ${key}`, () =>
      this.runningTotal(weights(), (_, change) => Number(change.state === "gathered")),
    );
  }

  private runningTotal(weights: Iterable<number>, measure: (weight: number, change: Change) => number): Series {
    const lists = [...new Set(weights)].map((weight) => this.changesOf(weight));
    const positions = new Int32Array(lists.reduce((count, list) => count + list.length, 0));
    let filled = 0;
    for (const list of lists) {
      positions.set(list, filled);
      filled += list.length;
    }
    positions.sort();
    const values = new Float64Array(positions.length);
    const held = new Float64Array(this.document.parameters.length);
    let total = 0;
    let peak = 0;
    for (let index = 0; index < positions.length; index++) {
      const weight = this.events.subject[positions[index]];
      const now = measure(weight, this.detail<Change>(positions[index]));
      total += now - held[weight];
      held[weight] = now;
      values[index] = total;
      if (total > peak) peak = total;
    }
    return { positions, values, peak };
  }
}
