// The timeline's rows.
import { deepEqual } from "node:assert/strict";
import { test } from "node:test";
import { Store } from "../../src/store";
import { layOut, type Row, visibleRows } from "../../src/timeline/rows";
import { collective, enter, exit, finding, traceOf } from "../traces";

const RUN = [enter(1), collective(0), exit(1)];

function keys(rows: Row[]): string[] {
  return rows.map((row) => row.key);
}

test("a lane has its phases, calls, collectives and weights, in that order", async () => {
  const { rows } = layOut(new Store(await traceOf([RUN])));
  deepEqual(keys(rows.slice(0, 6)), ["0 head", "0 calls 0", "0 collectives", "0 weights", "0 Net:", "0 Net:up"]);
  deepEqual(
    rows.slice(0, 6).map((row) => row.y),
    [0, 25, 41, 59, 83, 102],
  );
});

test("a closed lane is one row", async () => {
  const store = new Store(await traceOf([RUN]));
  store.flip("0 head");
  deepEqual(keys(layOut(store).rows), ["0 head"]);
});

test("with several lanes, each shows only the finding's weight", async () => {
  const store = new Store(await traceOf([RUN, RUN], { verdict: { findings: [finding({ parameter_ids: [1] })] } }));
  deepEqual(keys(layOut(store).rows.filter((row) => row.node)), ["0 Net:down.weight", "1 Net:down.weight"]);
});

test("a lane's top rows stay in view while its weights scroll", async () => {
  const layout = layOut(new Store(await traceOf([RUN])));
  const tops = (height: number) => visibleRows(layout, 100, height).flatMap((row) => (row.node ? [] : row.y));
  deepEqual(tops(200), [0, 25, 41, 59]);
  deepEqual(tops(60), [0]);
});

test("in a low pane the resident bytes stay in view, right below the phases", async () => {
  const rows = visibleRows(layOut(new Store(await traceOf([RUN]))), 100, 100).filter((row) => !row.node);
  deepEqual(
    rows.map(({ kind, y }) => `${kind} ${y}`),
    ["head 0", "weights 25"],
  );
});

test("the resident bytes cover no row until they are scrolled to the top", async () => {
  const rows = visibleRows(layOut(new Store(await traceOf([RUN]))), 0, 100);
  deepEqual(
    rows.map(({ y }) => y).sort((a, b) => a - b),
    [0, 25, 41, 59, 83],
  );
});
