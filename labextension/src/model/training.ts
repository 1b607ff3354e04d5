// Each weight's gradients and updates on one rank.
import type { Events } from "../trace/read";
import type { Detail, Gradients, Update } from "../trace/schema";
import { lastAtMost } from "./numeric";

export type TrainingState = "" | "gradient computed" | "updated" | "step skipped";

interface Source {
  events: Events;
  detail<T extends Detail>(position: number): T;
  stepAt(position: number): { step: number };
}

export class Training {
  /** One event names many weights, and steady steps share its detail, so positions are kept by detail. */
  private readonly byDetail = new Map<number, number[]>();
  private readonly members = new Map<number, Set<number>>();
  private readonly byWeight = new Map<number, number[]>();

  constructor(private readonly rank: Source) {}

  add(position: number): void {
    const detail = this.rank.events.detail[position];
    if (!this.byDetail.has(detail)) {
      this.byDetail.set(detail, []);
      this.members.set(detail, new Set(this.rank.detail<Gradients | Update>(position).parameters));
    }
    this.byDetail.get(detail)?.push(position);
  }

  /** The positions at which a weight got a gradient or an update. */
  of(weight: number): number[] {
    if (!this.byWeight.has(weight)) {
      const lists = [...this.byDetail].filter(([detail]) => this.members.get(detail)?.has(weight));
      this.byWeight.set(
        weight,
        lists.flatMap(([, positions]) => positions).sort((a, b) => a - b),
      );
    }
    return this.byWeight.get(weight) as number[];
  }

  /** An update is told until the step after it is over, so that a weight which that step passes over stands out. */
  stateAt(weight: number, position: number): TrainingState {
    const positions = this.of(weight);
    const last = positions[lastAtMost(positions, position)];
    if (last === undefined) return "";
    const detail = this.rank.detail<Gradients | Update>(last);
    if (detail.type === "Gradients") return "gradient computed";
    if (this.rank.stepAt(position).step > this.rank.stepAt(last).step + 1) return "";
    return detail.skipped ? "step skipped" : "updated";
  }
}
