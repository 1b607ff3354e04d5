// Where the cursor goes when it steps by event, by module or by training step.
import { Kind } from "../trace/schema";
import type { Rank } from "./rank";

export type StepUnit = "event" | "module" | "step" | "finding";
export type Direction = 1 | -1;

/** The next such event in that direction; at the edge of the run, its first or last event. */
export function stepFrom(
  rank: Rank,
  position: number,
  stepUnit: Exclude<StepUnit, "finding">,
  direction: Direction,
): number {
  const { kind, subject } = rank.events;
  const stops = (at: number) => {
    if (stepUnit === "module") return kind[at] === Kind.ENTER;
    if (stepUnit === "event") return true;
    if (kind[at] !== Kind.PHASE) return false;
    const before = rank.stepAt(at - 1);
    return before.step !== subject[at] || (before.phase === "setup" && rank.stepAt(at).phase !== "setup");
  };
  for (let at = position + direction; at >= 0 && at < rank.count; at += direction) if (stops(at)) return at;
  return direction > 0 ? rank.count - 1 : 0;
}
