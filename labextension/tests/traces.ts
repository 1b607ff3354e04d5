// Builds a trace file from a few events, and opens it with the viewer's own reader.
import type { Rank } from "../src/model/rank";
import { Trace } from "../src/model/trace";
import { type Bytes, toBase64 } from "../src/trace/bytes";
import type { Cause, Finding, Module, Parameter, Phase, State } from "../src/trace/schema";
import { FORMAT, Kind, VERSION } from "../src/trace/schema";

export interface TestEvent {
  kind: number;
  subject: number;
  detail: object;
  /** In microseconds; ten times the event's position unless given. */
  time?: number;
  stack?: number;
}

export function state(weight: number, state: State, cause: Cause = "none"): TestEvent {
  return { kind: Kind.STATE, subject: weight, detail: { type: "Change", state, cause } };
}

export function enter(module: number, backward = false): TestEvent {
  return { kind: Kind.ENTER, subject: module, detail: { type: "Call", backward } };
}

export function exit(module: number, backward = false): TestEvent {
  return { ...enter(module, backward), kind: Kind.EXIT };
}

export function phase(step: number, phase: Phase): TestEvent {
  return { kind: Kind.PHASE, subject: step, detail: { type: "PhaseChange", phase } };
}

/** `number` counts the collectives of a group. */
export function collective(number: number, operation = "all_gather", group = 0): TestEvent {
  return { kind: Kind.COLLECTIVE, subject: number, detail: { type: "Collective", group, operation } };
}

export function wait(number: number, operation = "all_gather"): TestEvent {
  return { ...collective(number, operation), kind: Kind.WAIT };
}

export function done(number: number, operation = "all_gather"): TestEvent {
  return { ...collective(number, operation), kind: Kind.DONE };
}

export function use(weight: number): TestEvent {
  const detail = { type: "Use", access: "read", operator: "linear", state: "partitioned" };
  return { kind: Kind.USE, subject: weight, detail };
}

export function fact(type: string, fields: object = {}): TestEvent {
  return { kind: Kind.FACT, subject: -1, detail: { type, ...fields } };
}

export const RAISED = fact("Raised", { type_name: "RuntimeError", message: "size mismatch" });
export const SKIPPED = fact("Skipped", { first_step: 1, last_step: 8, events: 800 });

export function module(path: string, parent = 0, class_name = "Linear"): Module {
  return { model: 0, path, class_name, parent };
}

export const ROOT = module("", -1, "Net");

/** By default 64 bytes, in two ZeRO-3 shards of 32. */
export function weight(name: string, owner: number, rest: Partial<Parameter> = {}): Partial<Parameter> {
  const tensor = { shape: [4, 4], dtype: "float32", itemsize: 4 };
  return { key: name, model: 0, names: [name], owners: [owner], ...tensor, system: "zero3", shards: 2, ...rest };
}

export function finding(rest: Partial<Finding> = {}): Partial<Finding> {
  return { kind: "use-while-partitioned", severity: "error", title: "used too early", ranks: [0], ...rest };
}

/** Tables that replace the document's defaults, and fields that are added to its parts. */
export interface Overrides {
  about?: object;
  verdict?: object;
  /** For each rank, more of its stored fields. */
  stored?: object[];
  [table: string]: unknown;
}

export async function column(values: Int32Array<ArrayBuffer> | BigInt64Array<ArrayBuffer>): Promise<string> {
  const stream = new Blob([values]).stream().pipeThrough(new CompressionStream("deflate"));
  return toBase64(new Uint8Array(await new Response(stream).arrayBuffer()));
}

async function columns(events: TestEvent[], firstDetail: number): Promise<object> {
  const times = events.map((event, at) => event.time ?? at * 10);
  return {
    count: events.length,
    time: await column(BigInt64Array.from(times, (time, at) => BigInt(time - (times[at - 1] ?? 0)))),
    kind: await column(Int32Array.from(events, (event) => event.kind)),
    subject: await column(Int32Array.from(events, (event) => event.subject)),
    detail: await column(Int32Array.from(events, (_, at) => firstDetail + at)),
    stack: await column(Int32Array.from(events, (event) => event.stack ?? -1)),
  };
}

/** The default model is `Net` (module 0), with `up` (module 1, weight 0) and `down` (module 2, weight 1). */
export async function traceJson(ranks: TestEvent[][], overrides: Overrides = {}): Promise<string> {
  const { about, verdict, stored = [], ...tables } = overrides;
  const storedRanks = ranks.map(async (events, rank) => ({
    rank,
    events: await columns(events, ranks.slice(0, rank).flat().length),
    ...stored[rank],
  }));
  return JSON.stringify({
    format: FORMAT,
    version: VERSION,
    about: { run_id: "run", world_size: Math.max(ranks.length, 1), ...about },
    verdict: { analyser: "0", ...verdict },
    models: [{ label: "Net" }],
    modules: [ROOT, module("up"), module("down")],
    parameters: [weight("up.weight", 1), weight("down.weight", 2)],
    groups: [{ name: "world", ranks: [...ranks.keys()] }],
    frames: [],
    stacks: [],
    details: ranks.flat().map((event) => event.detail),
    sources: {},
    output: [],
    ranks: await Promise.all(storedRanks),
    ...tables,
  });
}

export function utf8(text: string): Bytes {
  return new TextEncoder().encode(text);
}

export async function traceOf(ranks: TestEvent[][], overrides?: Overrides): Promise<Trace> {
  return Trace.open(utf8(await traceJson(ranks, overrides)));
}

/** The only rank of a trace. */
export async function rankOf(events: TestEvent[], overrides?: Overrides): Promise<Rank> {
  return (await traceOf([events], overrides)).ranks[0];
}
