// The one cursor and one selection that drive every pane, and the ways to move them.
import { batch, computed, signal } from "@preact/signals";
import type { Axis, AxisMode } from "./model/axis";
import { unfold } from "./model/lanes";
import { clamp } from "./model/numeric";
import type { Rank } from "./model/rank";
import { type Direction, type Stride, stepFrom } from "./model/stepping";
import { innermostUserFrame, momentOf, type Trace } from "./model/trace";
import { ancestors, type Node } from "./model/tree";
import { type Finding, type Frame, Kind, type Moment } from "./trace/schema";

export type Tab = "source" | "events" | "charts" | "output" | "run";
export type View = readonly [number, number];

const TREE_ROWS_AT_FIRST = 24;
const EVENTS_IN_VIEW = 120;
const STACK_REACH = 2000;

function toggled<T>(set: ReadonlySet<T>, member: T, on = !set.has(member)): Set<T> {
  const copy = new Set(set);
  if (on) copy.add(member);
  else copy.delete(member);
  return copy;
}

export class Store {
  readonly cursor = signal<Moment>({ rank: -1, position: -1 });
  readonly selection = signal<Node | null>(null);
  /** An index into the findings, or -1. */
  readonly chosen = signal(-1);
  /** A frame that was picked by hand, until the cursor moves. */
  readonly picked = signal<Frame | null>(null);
  readonly mode = signal<AxisMode>("order");
  readonly view = signal<View>([0, 1]);
  readonly folded = signal(true);
  readonly open = signal<ReadonlySet<string>>(new Set());
  /** Blocks that were taken out of their fold. */
  readonly shown = signal<ReadonlySet<string>>(new Set());
  /** Parts of the timeline whose being open is the opposite of what it is at first. */
  readonly flipped = signal<ReadonlySet<string>>(new Set());
  readonly stride = signal<Stride>("event");
  readonly playing = signal(false);
  readonly tab = signal<Tab>("source");
  /** Counts requests to scroll the selection into sight. */
  readonly revealed = signal(0);

  readonly axis = computed<Axis>(() => this.trace.axes[this.mode.value]);
  readonly rank = computed<Rank | undefined>(() => this.trace.rank(this.cursor.value.rank));
  readonly lanes = computed(() => (this.folded.value ? this.trace.lanes : unfold(this.trace.lanes)));
  readonly finding = computed<Finding | undefined>(() => this.trace.findings[this.chosen.value]);
  readonly x = computed(() => (this.rank.value ? this.axis.value.at(this.rank.value, this.cursor.value.position) : 0));

  /** The chosen finding, while the cursor is on one of its own events. */
  readonly findingHere = computed(() => {
    const finding = this.finding.value;
    const { rank, position } = this.cursor.value;
    const here = finding?.moments.some((moment) => moment.rank === rank && moment.position === position);
    return here || (finding && !momentOf(finding) && position === this.lastOf(finding)?.position) ? finding : undefined;
  });

  /** The stack at the cursor. Where an event has none, the latest before it stands in, marked as inexact. */
  readonly stack = computed<{ frames: Frame[]; exact: boolean }>(() => {
    const { rank, position } = this.cursor.value;
    const finding = this.findingHere.value;
    const side = this.finding.value?.sides.find(({ moment }) => moment?.rank === rank && moment.position === position);
    if (side?.stack.length) return { frames: side.stack, exact: true };
    if (finding?.stack.length && rank === (momentOf(finding)?.rank ?? rank))
      return { frames: finding.stack, exact: true };
    const stacks = this.rank.value?.events.stack ?? [];
    let at = position;
    while (at > 0 && at > position - STACK_REACH && stacks[at] < 0) at--;
    return { frames: this.trace.stack(stacks[at] ?? -1), exact: at === position };
  });
  readonly frame = computed(() => this.picked.value ?? innermostUserFrame(this.stack.value.frames));

  constructor(
    readonly trace: Trace,
    earlier?: Store,
  ) {
    this.open.value = trace.tree.openAtFirst(TREE_ROWS_AT_FIRST);
    this.fit();
    const first = trace.ranks.find((rank) => rank.count);
    if (first) this.start(first);
    if (trace.findings.length && trace.findings[0].severity !== "note") this.choose(0);
    if (earlier) this.inherit(earlier);
  }

  /** A paused run opens where it stands; any other on its second step, the first with nothing left to warm up. */
  private start(rank: Rank): void {
    if (this.trace.document.about.ending === "paused") {
      this.jump({ rank: rank.number, position: rank.count - 1 });
      this.frameAround([]);
      return;
    }
    const starts = rank.phases.filter((at) => rank.stepAt(at).phase === "forward");
    const firsts = starts.filter((at, index) => !index || rank.stepAt(at).step !== rank.stepAt(starts[index - 1]).step);
    const index = Math.min(firsts.length - 1, 1);
    this.cursor.value = { rank: rank.number, position: firsts[index] ?? 0 };
    if (index < 0 || rank.count <= EVENTS_IN_VIEW) return;
    const [from, to] = [firsts[index], firsts[index + 1] ?? rank.count].map((at) => this.axis.value.at(rank, at));
    this.look(from - (to - from) * 0.02, to + (to - from) * 0.02);
  }

  /** Keeps the reader's place when a live run is replaced by a longer one. */
  private inherit(earlier: Store): void {
    for (const name of ["folded", "shown", "flipped", "stride", "tab"] as const) {
      (this[name] as { value: unknown }).value = earlier[name].value;
    }
    this.setMode(earlier.mode.value);
    this.open.value = new Set([...this.open.value, ...earlier.open.value]);
    const news = this.chosen.value >= 0 && this.finding.value?.title !== earlier.trace.findings[0]?.title;
    if (news || this.trace.document.about.run_id !== earlier.trace.document.about.run_id) return;
    if (this.trace.document.about.ending === "paused") {
      const rank = this.trace.rank(earlier.cursor.value.rank);
      if (rank) this.jump({ rank: rank.number, position: rank.count - 1 });
      return;
    }
    if (!this.trace.has(earlier.cursor.value)) return;
    this.cursor.value = earlier.cursor.value;
    this.selection.value = this.trace.tree.byKey.get(earlier.selection.value?.key ?? "") ?? null;
    this.chosen.value = this.trace.findings.findIndex((one) => one.title === earlier.finding.value?.title);
    this.look(...earlier.view.value);
  }

  private lastOf(finding: Finding): Moment | undefined {
    const rank = this.trace.rank(finding.ranks[0]);
    return rank?.count ? { rank: rank.number, position: rank.count - 1 } : undefined;
  }

  /** A rank's last event at or before the cursor. */
  positionOn(rank: Rank): number {
    return rank === this.rank.value ? this.cursor.value.position : this.axis.value.before(rank, this.x.value);
  }

  moveTo(moment: Moment): void {
    if (!this.trace.has(moment)) return;
    batch(() => {
      this.cursor.value = moment;
      this.picked.value = null;
      const [from, to] = this.view.value;
      const [x, width] = [this.x.value, to - from];
      if (x < from + width * 0.01 || x > to - width * 0.03) this.look(x - width / 2, x + width / 2);
    });
  }

  /** Moves the cursor, and selects what the event there is about. */
  jump(moment: Moment): void {
    const rank = this.trace.rank(moment.rank);
    if (!rank || !this.trace.has(moment)) return;
    const { tree } = this.trace;
    const { kind, subject } = rank.events;
    const call = kind[moment.position] === Kind.ENTER || kind[moment.position] === Kind.EXIT;
    const nodes = call ? [tree.modules[subject[moment.position]]] : tree.ofWeight[rank.weightAt(moment.position)];
    batch(() => {
      this.moveTo(moment);
      if (nodes && tree.byKey.has(nodes[0].key) && !nodes.includes(this.selection.value as Node)) this.select(nodes[0]);
    });
  }

  select(node: Node | null): void {
    batch(() => {
      this.selection.value = node;
      if (!node) return;
      const closed = ancestors(node).filter((above) => !this.open.value.has(above.key));
      if (closed.length) this.open.value = new Set([...this.open.value, ...closed.map((above) => above.key)]);
      if (!this.shown.value.has(node.key) && node.children.length)
        this.shown.value = toggled(this.shown.value, node.key);
      this.revealed.value++;
    });
  }

  choose(index: number): void {
    const finding = this.trace.findings[index];
    batch(() => {
      this.chosen.value = finding ? index : -1;
      if (!finding) return;
      const moment = momentOf(finding) ?? this.lastOf(finding);
      if (moment) {
        this.jump(moment);
        this.frameAround([...finding.places, ...finding.sides].map((one) => one.moment));
      }
      const nodes = this.trace.tree.ofWeight[finding.parameter_ids[0]];
      if (nodes && !finding.parameter_ids.includes(this.selection.value?.weight ?? -1)) this.select(nodes[0]);
      this.picked.value = finding.site;
      this.tab.value = "source";
    });
  }

  /** Zooms to the cursor, widening to take in those of the other moments that are near. */
  private frameAround(others: (Moment | null)[]): void {
    const rank = this.rank.value as Rank;
    const axis = this.axis.value;
    const { position } = this.cursor.value;
    const reach = (events: number) => axis.at(rank, position + events);
    let [from, to] = [reach(-EVENTS_IN_VIEW * 0.6), reach(EVENTS_IN_VIEW * 0.4)];
    for (const moment of others) {
      const x = moment ? axis.at(this.trace.rank(moment.rank) as Rank, moment.position) : Number.NaN;
      if (x >= reach(-EVENTS_IN_VIEW * 3) && x <= reach(EVENTS_IN_VIEW * 3))
        [from, to] = [Math.min(from, x), Math.max(to, x)];
    }
    // An end of the run that is nearly in view is worth seeing: a hang shows there, and so does the set-up.
    if (position + EVENTS_IN_VIEW >= rank.count) to = axis.end;
    if (position <= EVENTS_IN_VIEW) from = axis.start;
    this.look(from - (to - from) * 0.04, to + (to - from) * 0.04);
  }

  /** False when the cursor is already at that end of the run. */
  step(stride: Stride, direction: Direction): boolean {
    if (stride === "finding") {
      const back = this.chosen.value >= 0 && !this.findingHere.value && direction < 0;
      const next = back ? this.chosen.value : this.chosen.value + direction;
      if (this.trace.findings[next]) this.choose(next);
      return next in this.trace.findings;
    }
    const rank = this.rank.value;
    if (!rank) return false;
    const { position } = this.cursor.value;
    const next = { rank: rank.number, position: stepFrom(rank, position, stride, direction) };
    this.jump(next);
    return next.position !== position;
  }

  /** Moves to the selected weight's next or previous gather, release or use. */
  followWeight(direction: Direction): void {
    const [rank, weight] = [this.rank.value, this.selection.value?.weight ?? -1];
    if (!rank) return;
    const own = [...rank.changesOf(weight), ...rank.usesOf(weight)].sort((a, b) => (a - b) * direction);
    const position = own.find((at) => (at - this.cursor.value.position) * direction > 0);
    if (position !== undefined) this.moveTo({ rank: rank.number, position });
  }

  switchRank(rank: Rank | undefined): void {
    if (rank) this.moveTo({ rank: rank.number, position: Math.max(this.positionOn(rank), 0) });
  }

  toggle(node: Node, open?: boolean): void {
    if (node.blocks) this.shown.value = new Set([...this.shown.value, ...node.blocks.map((block) => block.key)]);
    else this.open.value = toggled(this.open.value, node.key, open);
  }

  flip(part: string): void {
    this.flipped.value = toggled(this.flipped.value, part);
  }

  look(from: number, to: number): void {
    const { start, end } = this.axis.value;
    const width = clamp(to - from, Math.min(6, end - start), end - start);
    const left = clamp((from + to - width) / 2, start, end - width);
    this.view.value = [left, left + width];
  }

  fit(): void {
    this.look(this.axis.value.start, this.axis.value.end);
  }

  /** A factor below 1 zooms in. The point `around` stays where it is. */
  zoom(factor: number, around = this.x.value): void {
    const [from, to] = this.view.value;
    if (factor < 1 && to - from <= 6) return;
    const fixed = around >= from && around <= to ? around : (from + to) / 2;
    this.look(fixed - (fixed - from) * factor, fixed + (to - fixed) * factor);
  }

  /** By a share of the view's width. */
  pan(share: number): void {
    const [from, to] = this.view.value;
    this.look(from + (to - from) * share, to + (to - from) * share);
  }

  /** Changes the axis and keeps the same events in view. */
  setMode(mode: AxisMode): void {
    const [rank, old] = [this.rank.value, this.axis.value];
    if (mode === old.mode) return;
    const [from, to] = this.view.value;
    batch(() => {
      this.mode.value = mode;
      if (!rank) return this.fit();
      const axis = this.axis.value;
      const [left, right] = [axis.at(rank, old.before(rank, from)), axis.at(rank, old.before(rank, to) + 1)];
      this.look(left - (right - left) * 0.01, right);
    });
  }
}
