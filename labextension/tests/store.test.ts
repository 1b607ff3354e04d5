// How the cursor, the selection and the view move together.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { Store } from "../src/store";
import { enter, exit, finding, phase, state, traceOf, use } from "./traces";

const RUN = [phase(0, "forward"), enter(1), use(0), phase(1, "forward"), state(1, "gathered"), use(0)];
const AT_USE = finding({ moments: [{ rank: 0, position: 2 }], parameter_ids: [0] });

test("a clean run opens on its second step, and a paused one at its end", async () => {
  equal(new Store(await traceOf([RUN])).cursor.value.position, 3);
  equal(new Store(await traceOf([RUN], { about: { ending: "paused" } })).cursor.value.position, 5);
});

test("a run with an error opens on it, with its weight selected", async () => {
  const { cursor, findingIndex, selection } = new Store(await traceOf([RUN], { verdict: { findings: [AT_USE] } }));
  deepEqual([cursor.value, findingIndex.value, selection.value?.path], [{ rank: 0, position: 2 }, 0, "up.weight"]);
});

test("stepping selects what the event is about, and says when the run ends", async () => {
  const store = new Store(await traceOf([RUN]));
  deepEqual([store.step("event", 1), store.selection.value?.path], [true, "down.weight"]);
  deepEqual([store.step("event", 1), store.step("event", 1)], [true, false]);
});

test("stepping through a weight's events passes over other weights", async () => {
  const store = new Store(await traceOf([RUN], { verdict: { findings: [AT_USE] } }));
  store.stepWeight(1);
  equal(store.cursor.value.position, 5);
});

test("the view stays on the axis, and no narrower than six events", async () => {
  const store = new Store(await traceOf([RUN]));
  store.setView(-100, 100);
  deepEqual(store.view.value, [-1, 8]);
  store.setView(7, 8);
  deepEqual(store.view.value, [2, 8]);
});

test("a longer trace of the same run keeps the cursor, and another run does not", async () => {
  const previous = new Store(await traceOf([RUN]));
  previous.moveTo({ rank: 0, position: 1 });
  equal(new Store(await traceOf([[...RUN, exit(1)]]), previous).cursor.value.position, 1);
  equal(new Store(await traceOf([RUN], { about: { run_id: "another" } }), previous).cursor.value.position, 3);
});
