// A dry run's memory, placed on the events of its one rank.
import type { Parts, Sample } from "../trace/schema";
import { lastAtMost } from "./numeric";
import type { Rank } from "./rank";

export type Place = "device" | "host";

/** From the bottom of the stack up: first what changes least. */
export const PARTS = {
  parameters: "weights",
  optimizer: "optimizer",
  gradients: "gradients",
  buffers: "buffers",
  activations: "activations",
  gathered: "gathered",
} as const satisfies Record<keyof Parts, string>;
export const PART_KEYS = Object.keys(PARTS) as (keyof Parts)[];

export interface Point {
  position: number;
  parts: Parts;
}

export function total(parts: Parts): number {
  return PART_KEYS.reduce((sum, key) => sum + parts[key], 0);
}

export function positionAt(rank: Rank, time: number): number {
  return Math.max(lastAtMost(rank.events.time, time), 0);
}

/** Of the samples that follow one event, the highest stands for them all. */
export function pointsOf(samples: readonly Sample[], rank: Rank, place: Place): Point[] {
  const points: Point[] = [];
  for (const sample of samples) {
    const [point, last] = [{ position: positionAt(rank, sample.time), parts: sample[place] }, points.at(-1)];
    if (last?.position !== point.position) points.push(point);
    else if (total(point.parts) > total(last.parts)) last.parts = point.parts;
  }
  return points;
}

export function pointAt(points: readonly Point[], position: number): Point | undefined {
  return points.findLast((point) => point.position <= position);
}
