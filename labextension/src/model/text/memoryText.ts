// A dry run's largest tensors and traffic in words, as zeroscope/report/pieces/memory.py has them.
import type { Largest, Parts, Traffic } from "../../trace/schema";
import { locationText, numberText, shapeText } from "./formatting";

export const PART_NAMES = {
  parameters: "weights and shards",
  gathered: "gathered weights",
  gradients: "gradients",
  optimizer: "optimizer state",
  activations: "activations",
  buffers: "buffers",
} as const satisfies Record<keyof Parts, string>;

export function tensorsText({ count, shape, dtype }: Largest): string {
  return dtype && `${count > 1 ? `${numberText(count)} × ` : ""}${shapeText(shape)} ${dtype}`;
}

export function originText({ site, module }: Largest): string {
  if (!site) return module ? `the backward of \`${module}\`` : "backward";
  return site.user ? locationText(site) : `\`${site.function.replaceAll(".<locals>", "")}\``;
}

export function stepsText({ first_step: first, last_step: last }: Traffic): string {
  return first < 0 ? "setup" : first === last ? `step ${first}` : `each of steps ${first}-${last}`;
}
