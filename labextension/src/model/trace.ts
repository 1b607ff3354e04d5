// A trace that has been read, with everything that the panes derive from it once.
import type { Bytes } from "../trace/bytes";
import { type Events, read } from "../trace/read";
import type { Document, Finding, Frame, JobStage, Moment, StageChange } from "../trace/schema";
import { type Axis, type AxisMode, orderAxis, timeAxis } from "./axis";
import { foldRanks, type Lane } from "./lanes";
import { Rank } from "./rank";
import { sizeOf } from "./sizes";
import { tell } from "./text/eventText";
import { Tree, type TreeNode } from "./tree";

export class Trace {
  readonly ranks: Rank[];
  readonly tree: Tree;
  readonly lanes: Lane[];
  readonly axes: Record<AxisMode, Axis>;
  readonly findings: Finding[];
  /** The bytes of all weights, were each whole. */
  readonly unshardedBytes: number;
  private readonly byNumber: Map<number, Rank>;
  private readonly byPath = new Map<string, TreeNode[]>();

  private constructor(
    readonly file: Bytes,
    readonly document: Document,
    events: Events[],
  ) {
    this.ranks = document.ranks.map((stored, index) => new Rank(document, stored, events[index]));
    this.byNumber = new Map(this.ranks.map((rank) => [rank.number, rank]));
    this.tree = new Tree(document);
    this.lanes = foldRanks(this.ranks, document);
    this.axes = { order: orderAxis(this.ranks, document), time: timeAxis(this.ranks) };
    this.findings = document.verdict.findings;
    this.unshardedBytes = document.parameters.reduce((sum, weight) => sum + (weight.replaced ? 0 : sizeOf(weight)), 0);
    for (const node of this.tree.byKey.values())
      this.byPath.set(node.path, [...(this.byPath.get(node.path) ?? []), node]);
  }

  static async open(file: Bytes): Promise<Trace> {
    const { document, events } = await read(file);
    return new Trace(file, document, events);
  }

  rank(number: number): Rank | undefined {
    return this.byNumber.get(number);
  }

  has(moment: Moment): boolean {
    return moment.position >= 0 && moment.position < (this.rank(moment.rank)?.count ?? 0);
  }

  /** Where `--verify` first saw the run differ from its unsharded twin, if this trace has that event. */
  get firstDifference(): Moment | undefined {
    const moment = this.document.about.verification?.first?.moment;
    return moment && this.has(moment) ? moment : undefined;
  }

  /** The figures of a job that failed before its first forward say nothing, unless they are too large already. */
  get hasMemoryTable(): boolean {
    const { verdict, about } = this.document;
    const diedInSetup = about.ending === "failed" && this.ranks.every((rank) => rank.endOfSetup === rank.count);
    return verdict.memory !== null && (verdict.memory.fits === false || !diedInSetup);
  }

  /** Where a stage of the job first begins. The resumed run's events are not kept, so it begins at its checkpoint. */
  startOf(stage: JobStage): Moment | undefined {
    for (const rank of this.ranks) {
      const position = rank.stages.find((at) =>
        stage === "resume" ? this.resumesAt(rank, at) : rank.detail<StageChange>(at).stage === stage,
      );
      if (position !== undefined) return { rank: rank.number, position };
    }
    return undefined;
  }

  /** Whether this change of stage begins the save that a rehearsal started the job again on. */
  resumesAt(rank: Rank, position: number): boolean {
    const resume = this.document.about.rehearsal?.resume;
    const isSave = rank.detail<StageChange>(position).stage === "save";
    return isSave && resume?.outcome === "compared" && rank.stepAt(position).step === resume.step;
  }

  tell(rank: Rank, position: number): string {
    return tell(this.document, rank, position);
  }

  /** The frames of a stack, outermost first. */
  stack(id: number): Frame[] {
    const { stacks, frames } = this.document;
    const pieces = [];
    for (let at = id; at >= 0; at = stacks[at].parent) pieces.push(stacks[at].frames);
    return pieces.reverse().flatMap((piece) => piece.map((frame) => frames[frame]));
  }

  /** The name by which Python knows a node: with its model in front only where two models share it. */
  nameOf(node: TreeNode): string {
    return (this.byPath.get(node.path)?.length ?? 0) > 1 ? node.key : node.path;
  }

  nodeNamed(name: string): TreeNode | undefined {
    return this.tree.byKey.get(name) ?? this.byPath.get(name)?.[0];
  }
}

/** Where a finding happened: its own first event, or failing that one that it mentions. */
export function momentOf(finding: Finding): Moment | undefined {
  return finding.moments[0] ?? [...finding.sides, ...finding.places].find((one) => one.moment)?.moment ?? undefined;
}

export function innermostUserFrame(frames: readonly Frame[]): Frame | undefined {
  return frames.findLast((frame) => frame.user) ?? frames.at(-1);
}
