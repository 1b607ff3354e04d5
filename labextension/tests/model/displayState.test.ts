// What a weight's state is called under each sharding system.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { displayStateOf, explainCut, explainState } from "../../src/model/text/displayState";
import type { Cause, Change, Document, Parameter, Shard, State } from "../../src/trace/schema";

const SYSTEMS = ["zero3", "fsdp2", "dtensor", "plain", "replicated"];

function under(system: string, gathered_shards = 1): Parameter {
  return { system, gathered_shards } as Parameter;
}

function named(system: string, state: State, cause: Cause = "none"): string {
  return displayStateOf(under(system), { state, cause } as Change);
}

test("a weight is absent before its first change", () => {
  equal(displayStateOf(under("zero3"), undefined), "absent");
});

test("only a system that gathers on use has gathered weights", () => {
  deepEqual(
    SYSTEMS.map((system) => named(system, "gathered")),
    ["gathered", "gathered", "whole", "whole", "whole"],
  );
});

test("a weight that was just created is whole, even under ZeRO-3", () => {
  equal(named("zero3", "gathered", "creation"), "whole");
});

test("only tensor parallelism calls a partitioned weight sharded", () => {
  deepEqual(
    SYSTEMS.slice(0, 3).map((system) => named(system, "partitioned")),
    ["partitioned", "partitioned", "sharded"],
  );
});

test("a gather ahead of need is prefetching", () => {
  deepEqual([named("zero3", "in flight", "prefetch"), named("zero3", "in flight")], ["prefetching", "in flight"]);
});

test("an unknown system has no capabilities, whatever its name", () => {
  for (const system of ["megatron", "constructor"]) {
    deepEqual([named(system, "partitioned"), named(system, "gathered")], ["partitioned", "whole"]);
  }
});

test("ZeRO-3 leaves a placeholder in the module, and FSDP2 a DTensor", () => {
  const tensor = (system: string) => explainState(under(system), "partitioned").split("the module is ")[1];
  deepEqual(["zero3", "fsdp2"].map(tensor), ["an empty placeholder.", "a DTensor of that slice."]);
});

test("a gather of a 2D-sharded weight does not make it whole", () => {
  equal(
    explainState(under("fsdp2", 2), "gathered"),
    "FSDP2's slices are joined, and tensor parallelism still cuts it.",
  );
});

test("a row-wise linear layer says why its slices are columns", () => {
  const document = { modules: [{ class_name: "Linear" }, { class_name: "Embedding" }] } as Document;
  const told = (system: string, owner: number, dim: number, shape: number[], pieces = 1) =>
    explainCut(document, { ...under(system, pieces), shape: [8, 8], owners: [owner] }, { dim, shape } as Shard) !== "";
  deepEqual([told("dtensor", 0, 1, [8, 4]), told("fsdp2", 0, 0, [4, 4], 2)], [true, true]);
  deepEqual(
    [told("dtensor", 0, 0, [4, 8]), told("dtensor", 1, 1, [8, 4]), told("fsdp2", 0, 1, [8, 4])],
    [false, false, false],
  );
});
