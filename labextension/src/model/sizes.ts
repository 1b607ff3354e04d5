// A weight's size, from its shape and dtype.
import type { Parameter } from "../trace/schema";

export function numel(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function sizeOf(weight: Parameter): number {
  return numel(weight.shape) * weight.itemsize;
}

export function gatheredSizeOf(weight: Parameter): number {
  return Math.floor(sizeOf(weight) / Math.max(weight.gathered_shards, 1));
}
