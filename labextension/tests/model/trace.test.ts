// Names, stacks and moments in a trace.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { innermostUserFrame, momentOf } from "../../src/model/trace";
import { finding, ROOT, traceOf, use, weight } from "../traces";

test("a name has its model in front only where two models share it", async () => {
  const trace = await traceOf([], {
    models: [{ label: "Actor" }, { label: "Critic" }],
    modules: [ROOT, { ...ROOT, model: 1 }],
    parameters: [weight("w", 0), weight("w", 1, { model: 1 }), weight("value", 1, { model: 1 })],
  });
  deepEqual(
    trace.tree.leaves.map((leaf) => trace.nameOf(leaf)),
    ["Actor:w", "Critic:w", "value"],
  );
  deepEqual(
    ["Critic:w", "value", "nothing"].map((name) => trace.nodeNamed(name)?.weight),
    [1, 2, undefined],
  );
});

test("a stack continues its parent, and the user's innermost frame stands for it", async () => {
  const frames = [1, 2, 3].map((line) => ({ file: "train.py", line, user: line < 3 }));
  const trace = await traceOf([], { frames, stacks: [{ frames: [0] }, { frames: [1, 2], parent: 0 }] });
  deepEqual(
    trace.stack(1).map((frame) => frame.line),
    [1, 2, 3],
  );
  equal(innermostUserFrame(trace.stack(1))?.line, 2);
  deepEqual(trace.stack(-1), []);
});

test("a finding with no event of its own is where its first place with one is", async () => {
  const places = [
    { label: "made", text: "" },
    { label: "released", text: "", moment: { rank: 0, position: 1 } },
  ];
  const { findings } = await traceOf([[use(0), use(0)]], {
    verdict: { findings: [{ ...finding(), places }, finding()] },
  });
  deepEqual(findings.map(momentOf), [{ rank: 0, position: 1 }, undefined]);
});
