// Filling in a trace's sentence templates.
import { equal } from "node:assert/strict";
import { test } from "node:test";
import { collective, enter, fact, phase, state, type TestEvent, traceOf } from "../traces";

async function sentence(event: TestEvent, ...sentences: string[]): Promise<string> {
  const trace = await traceOf([[phase(7, "forward"), event], []], { verdict: { sentences } });
  return trace.tell(trace.ranks[0], 1);
}

test("the first template whose conditions all hold is used", async () => {
  const templates = [
    "kind=STATE&state=partitioned|releases",
    "cause!=prefetch|needs",
    "system=zero3|prefetches",
    "|any",
  ];
  equal(await sentence(state(0, "in flight", "prefetch"), ...templates), "prefetches");
});

test("an event about a weight has the weight's fields", async () => {
  const template = "|rank {rank}, step {step}: {subject:weight} {shape:shape}, {size:bytes} in {shards:shards}";
  equal(await sentence(state(1, "gathered"), template), "rank 0, step 7: down.weight [4, 4], 64 B in 2 shards");
});

test("modules and groups are named, and the root by its model", async () => {
  equal(await sentence(enter(0), "|{subject:module}"), "Net");
  equal(await sentence(collective(0), "|{group:group} in {module:module}"), "ranks 0-1 in a module");
});

test("a list is compared and formatted by its members", async () => {
  const event = fact("Unsharded", { parameters: [0, 1], reason: "" });
  equal(await sentence(event, "parameters=|none", "|{parameters:weights}"), "`up.weight` and `down.weight`");
});

test("an event from a later release is told by its template, or else by its type", async () => {
  equal(await sentence(fact("Novel", { count: 1200 }), "type=Novel|{count:number}"), "1,200");
  equal(await sentence(fact("Novel"), "no bar"), "rank 0 records an event of type Novel");
});
