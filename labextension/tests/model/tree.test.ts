// The tree of modules and weights, and the rows that it shows.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import type { Tree } from "../../src/model/tree";
import { finding, module, ROOT, traceOf, weight } from "../traces";

/** A model of `layers.0`, `layers.1`, ..., each with one weight of that width. */
async function layers(...widths: number[]): Promise<Tree> {
  const modules = [ROOT, module("layers", 0, "ModuleList"), ...widths.map((_, at) => module(`layers.${at}`, 1))];
  const parameters = widths.map((width, at) => weight(`layers.${at}.weight`, at + 2, { shape: [width] }));
  return (await traceOf([], { modules, parameters })).tree;
}

function labels(tree: Tree, shown: string[] = []): string[] {
  return tree.rows(new Set(["Net:", "Net:layers"]), new Set(shown)).map((row) => row.node.label);
}

test("repeated blocks fold behind the first", async () => {
  deepEqual(labels(await layers(4, 4, 4, 4)), ["Net", "layers", "layers.0", "layers.1 … 3"]);
});

test("a block of another shape is not folded", async () => {
  deepEqual(labels(await layers(4, 4, 4, 8)).slice(2), ["layers.0", "layers.1 … 2", "layers.3"]);
});

test("a block can be taken out of its fold, and a fold of one is not made", async () => {
  deepEqual(labels(await layers(4, 4, 4, 4, 4), ["Net:layers.2"]).slice(3), ["layers.1", "layers.2", "layers.3 … 4"]);
});

test("a folded row covers the weights of all its blocks", async () => {
  const tree = await layers(4, 4, 4, 4);
  const { node } = tree.rows(new Set(["Net:", "Net:layers"]), new Set())[3];
  deepEqual([node.className, tree.weightsOf(node)], ["3 more Linear", [1, 2, 3]]);
});

test("the tree opens as many levels as fit, and always the first", async () => {
  const tree = await layers(4, 8);
  deepEqual([...tree.initiallyOpen(1)], ["Net:"]);
  deepEqual([...tree.initiallyOpen(5)], ["Net:", "Net:layers"]);
  deepEqual([...tree.initiallyOpen(6)], ["Net:", "Net:layers", "Net:layers.0", "Net:layers.1"]);
});

test("a tied weight has a node for each name, and counts once", async () => {
  const { tree } = await traceOf([], {
    parameters: [weight("w", 1, { names: ["up.weight", "down.weight"], owners: [1, 2] })],
  });
  deepEqual(
    tree.nodesOfWeight[0].map((node) => node.key),
    ["Net:up.weight", "Net:down.weight"],
  );
  deepEqual(tree.weightsOf(tree.roots[0]), [0]);
});

test("a replaced weight is listed only if a finding names it", async () => {
  const parameters = [weight("up.weight", 1, { replaced: true }), weight("up.weight", 1)];
  const plain = await traceOf([], { parameters });
  const named = await traceOf([], { parameters, verdict: { findings: [finding({ parameter_ids: [0] })] } });
  deepEqual(
    plain.tree.leaves.map((leaf) => leaf.path),
    ["up.weight"],
  );
  deepEqual(
    named.tree.leaves.map((leaf) => leaf.path),
    ["up.weight (replaced)", "up.weight"],
  );
  equal(named.unshardedBytes, 64);
});

test("a model with no weights comes last", async () => {
  const models = [{ label: "MSELoss" }, { label: "Net" }];
  const { tree } = await traceOf([], {
    models,
    modules: [ROOT, { ...ROOT, model: 1 }],
    parameters: [weight("w", 1, { model: 1 })],
  });
  deepEqual(
    tree.roots.map((root) => root.label),
    ["Net", "MSELoss"],
  );
});
