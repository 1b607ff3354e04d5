// A dry run's samples, placed on events.
import { deepEqual, equal } from "node:assert/strict";
import { test } from "node:test";
import { pointAt, pointsOf, total } from "../../src/model/memory";
import type { Sample } from "../../src/trace/schema";
import { phase, rankOf } from "../traces";

const NONE = { parameters: 0, gathered: 0, gradients: 0, optimizer: 0, activations: 0, buffers: 0 };

function sample(time: number, activations: number): Sample {
  const [device, host] = [
    { ...NONE, parameters: 1, activations },
    { ...NONE, optimizer: time },
  ];
  return { time, phase: "forward", device, host, in_layers: 0 };
}

test("the highest sample after an event stands for it, and lasts until the next", async () => {
  const rank = await rankOf([0, 1, 2, 3].map((step) => phase(step, "forward")));
  const samples = [sample(11, 5), sample(14, 9), sample(18, 2), sample(30, 3)];
  const totals = (place: "device" | "host") => pointsOf(samples, rank, place).map(({ parts }) => total(parts));
  deepEqual([...totals("device"), ...totals("host")], [10, 4, 18, 30]);
  const points = pointsOf(samples, rank, "device");
  equal(pointAt(points, 0), undefined);
  equal(pointAt(points, 2)?.parts.activations, 9);
  equal(pointAt(points, 3)?.parts.activations, 3);
});
