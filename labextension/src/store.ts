// The one cursor and one selection that drive every pane, and the ways to move them.
import { batch, computed, signal } from "@preact/signals";
import type { Axis, AxisMode } from "./model/axis";
import { unfoldRanks } from "./model/lanes";
import { clamp } from "./model/numeric";
import type { Rank } from "./model/rank";
import { type Direction, type StepUnit, stepFrom } from "./model/stepping";
import { innermostUserFrame, momentOf, type Trace } from "./model/trace";
import { ancestors, type TreeNode, type TreeRow } from "./model/tree";
import { search } from "./model/treeSearch";
import { type Finding, type Frame, Kind, type Moment } from "./trace/schema";

export type Tab = "modules" | "memory" | "source" | "events" | "charts" | "samples" | "output" | "run";
export type View = readonly [number, number];

const INITIAL_TREE_ROWS = 24;
const EVENTS_IN_VIEW = 120;
const STACK_LOOKBACK = 2000;

function isAboutWeights({ severity, kind }: Finding): boolean {
  return severity !== "note" && kind !== "out-of-memory";
}

function toggled<T>(set: ReadonlySet<T>, member: T, on = !set.has(member)): Set<T> {
  const copy = new Set(set);
  if (on) copy.add(member);
  else copy.delete(member);
  return copy;
}

export class Store {
  readonly cursor = signal<Moment>({ rank: -1, position: -1 });
  readonly selection = signal<TreeNode | null>(null);
  /** An index into the findings, or -1. */
  readonly findingIndex = signal(-1);
  /** A frame that was picked by hand, until the cursor moves. */
  readonly pickedFrame = signal<Frame | null>(null);
  readonly mode = signal<AxisMode>("order");
  /** The visible range of the axis. */
  readonly view = signal<View>([0, 1]);
  readonly ranksFolded = signal(true);
  /** The keys of the tree's expanded nodes. */
  readonly open = signal<ReadonlySet<string>>(new Set());
  /** The keys of repeated blocks that get a row of their own instead of being folded. */
  readonly shown = signal<ReadonlySet<string>>(new Set());
  /** The keys of timeline rows that are toggled from their default, open or closed. */
  readonly flipped = signal<ReadonlySet<string>>(new Set());
  readonly stepUnit = signal<StepUnit>("event");
  readonly playing = signal(false);
  readonly tab = signal<Tab>("modules");
  /** Counts requests to scroll the tabs into view. */
  readonly tabRequests = signal(0);
  /** What the tree is searched for. */
  readonly query = signal("");
  /** The keys of the nodes that are toggled from how the search shows them. */
  readonly flippedInSearch = signal<ReadonlySet<string>>(new Set());
  /** Counts requests to scroll the selection into view. */
  readonly revealRequests = signal(0);

  readonly axis = computed<Axis>(() => this.trace.axes[this.mode.value]);
  readonly rank = computed<Rank | undefined>(() => this.trace.rank(this.cursor.value.rank));
  readonly lanes = computed(() => (this.ranksFolded.value ? this.trace.lanes : unfoldRanks(this.trace.lanes)));
  readonly finding = computed<Finding | undefined>(() => this.trace.findings[this.findingIndex.value]);
  readonly cursorX = computed(() =>
    this.rank.value ? this.axis.value.at(this.rank.value, this.cursor.value.position) : 0,
  );

  /** The selected finding, while the cursor is on one of its own events. */
  readonly findingAtCursor = computed(() => {
    const finding = this.finding.value;
    const { rank, position } = this.cursor.value;
    const here = finding?.moments.some((moment) => moment.rank === rank && moment.position === position);
    return here || (finding && !momentOf(finding) && position === this.lastEventOf(finding)?.position)
      ? finding
      : undefined;
  });

  /** What `--verify` found to differ first, while the cursor is there. */
  readonly differenceAtCursor = computed(() => {
    const [moment, { rank, position }] = [this.trace.firstDifference, this.cursor.value];
    const here = moment?.rank === rank && moment.position === position;
    return here ? this.trace.document.about.verification?.first : undefined;
  });

  /** The stack at the cursor. Where an event has none, the latest before it stands in, marked as inexact. */
  readonly stack = computed<{ frames: Frame[]; exact: boolean }>(() => {
    const { rank, position } = this.cursor.value;
    const finding = this.findingAtCursor.value;
    const side = this.finding.value?.sides.find(({ moment }) => moment?.rank === rank && moment.position === position);
    if (side?.stack.length) return { frames: side.stack, exact: true };
    if (finding?.stack.length && rank === (momentOf(finding)?.rank ?? rank))
      return { frames: finding.stack, exact: true };
    const stacks = this.rank.value?.events.stack ?? [];
    let at = position;
    while (at > 0 && at > position - STACK_LOOKBACK && stacks[at] < 0) at--;
    return { frames: this.trace.stack(stacks[at] ?? -1), exact: at === position };
  });
  readonly frame = computed(() => this.pickedFrame.value ?? innermostUserFrame(this.stack.value.frames));

  constructor(
    readonly trace: Trace,
    previous?: Store,
  ) {
    this.open.value = trace.tree.initiallyOpen(INITIAL_TREE_ROWS);
    this.fit();
    if (trace.hasMemoryTable && !trace.findings.some(isAboutWeights)) this.tab.value = "memory";
    const first = trace.ranks.find((rank) => rank.count);
    if (first) this.setInitialCursor(first);
    if (trace.findings.length && trace.findings[0].severity !== "note") this.selectFinding(0);
    else this.showFirstDifference();
    if (previous) this.restoreFrom(previous);
  }

  /** A paused run opens where it stands; any other on its second step, the first with nothing left to warm up. */
  private setInitialCursor(rank: Rank): void {
    if (this.trace.document.about.ending === "paused") {
      this.jump({ rank: rank.number, position: rank.count - 1 });
      this.zoomToCursor([]);
      return;
    }
    const starts = rank.phases.filter((at) => rank.stepAt(at).phase === "forward");
    const firsts = starts.filter((at, index) => !index || rank.stepAt(at).step !== rank.stepAt(starts[index - 1]).step);
    const index = Math.min(firsts.length - 1, 1);
    this.cursor.value = { rank: rank.number, position: firsts[index] ?? 0 };
    if (index < 0 || rank.count <= EVENTS_IN_VIEW) return;
    const [from, to] = [firsts[index], firsts[index + 1] ?? rank.count].map((at) => this.axis.value.at(rank, at));
    this.setView(from - (to - from) * 0.02, to + (to - from) * 0.02);
  }

  /** Keeps the reader's place when a live run is replaced by a longer one. */
  private restoreFrom(previous: Store): void {
    for (const name of ["ranksFolded", "shown", "flipped", "stepUnit", "tab", "query"] as const) {
      (this[name] as { value: unknown }).value = previous[name].value;
    }
    this.setMode(previous.mode.value);
    this.open.value = new Set([...this.open.value, ...previous.open.value]);
    const hasNewFinding =
      this.findingIndex.value >= 0 && this.finding.value?.title !== previous.trace.findings[0]?.title;
    if (hasNewFinding || this.trace.document.about.run_id !== previous.trace.document.about.run_id) return;
    if (this.trace.document.about.ending === "paused") {
      const rank = this.trace.rank(previous.cursor.value.rank);
      if (rank) this.jump({ rank: rank.number, position: rank.count - 1 });
      return;
    }
    if (!this.trace.has(previous.cursor.value)) return;
    this.cursor.value = previous.cursor.value;
    this.selection.value = this.trace.tree.byKey.get(previous.selection.value?.key ?? "") ?? null;
    this.findingIndex.value = this.trace.findings.findIndex((one) => one.title === previous.finding.value?.title);
    this.setView(...previous.view.value);
  }

  private lastEventOf(finding: Finding): Moment | undefined {
    const rank = this.trace.rank(finding.ranks[0]);
    return rank?.count ? { rank: rank.number, position: rank.count - 1 } : undefined;
  }

  /** A rank's last event at or before the cursor. */
  positionOnRank(rank: Rank): number {
    return rank === this.rank.value ? this.cursor.value.position : this.axis.value.before(rank, this.cursorX.value);
  }

  moveTo(moment: Moment): void {
    if (!this.trace.has(moment)) return;
    batch(() => {
      this.cursor.value = moment;
      this.pickedFrame.value = null;
      const [from, to] = this.view.value;
      const [x, width] = [this.cursorX.value, to - from];
      if (x < from + width * 0.01 || x > to - width * 0.03) this.setView(x - width / 2, x + width / 2);
    });
  }

  /** Moves the cursor, and selects what the event there is about. */
  jump(moment: Moment): void {
    const rank = this.trace.rank(moment.rank);
    if (!rank || !this.trace.has(moment)) return;
    const { tree } = this.trace;
    const { kind, subject } = rank.events;
    const call = kind[moment.position] === Kind.ENTER || kind[moment.position] === Kind.EXIT;
    const nodes = call ? [tree.modules[subject[moment.position]]] : tree.nodesOfWeight[rank.weightAt(moment.position)];
    batch(() => {
      this.moveTo(moment);
      if (nodes && tree.byKey.has(nodes[0].key) && !nodes.includes(this.selection.value as TreeNode))
        this.select(nodes[0]);
    });
  }

  /** Moves to where `--verify` first saw a difference, and selects what differs. */
  showFirstDifference(): void {
    const [moment, first] = [this.trace.firstDifference, this.trace.document.about.verification?.first];
    if (!moment || !first) return;
    const name = first.name || first.module;
    const node = name && (this.trace.nodeNamed(`${first.model}:${name}`) ?? this.trace.nodeNamed(name));
    batch(() => {
      this.jump(moment);
      if (node) this.select(node);
      this.pickedFrame.value = first.site;
    });
  }

  /** For a link elsewhere in the viewer: on a narrow page the tabs lie far below it. */
  showTab(tab: Tab): void {
    this.tab.value = tab;
    this.tabRequests.value++;
  }

  select(node: TreeNode | null): void {
    batch(() => {
      this.selection.value = node;
      if (!node) return;
      const closed = ancestors(node).filter((above) => !this.open.value.has(above.key));
      if (closed.length) this.open.value = new Set([...this.open.value, ...closed.map((above) => above.key)]);
      if (!this.shown.value.has(node.key) && node.children.length)
        this.shown.value = toggled(this.shown.value, node.key);
      this.revealRequests.value++;
    });
  }

  selectFinding(index: number): void {
    const finding = this.trace.findings[index];
    batch(() => {
      this.findingIndex.value = finding ? index : -1;
      if (!finding) return;
      const moment = momentOf(finding) ?? this.lastEventOf(finding);
      if (moment) {
        this.jump(moment);
        const mentioned = [...finding.places, ...finding.sides].map((one) => one.moment);
        this.zoomToCursor([...mentioned, this.trace.firstDifference ?? null]);
      }
      const nodes = this.trace.tree.nodesOfWeight[finding.parameter_ids[0]];
      if (nodes && !finding.parameter_ids.includes(this.selection.value?.weight ?? -1)) this.select(nodes[0]);
      this.pickedFrame.value = finding.site;
    });
  }

  /** Zooms to the cursor, widening to take in those of the other moments that are near. */
  private zoomToCursor(others: (Moment | null)[]): void {
    const rank = this.rank.value as Rank;
    const axis = this.axis.value;
    const { position } = this.cursor.value;
    const xAfter = (events: number) => axis.at(rank, position + events);
    let [from, to] = [xAfter(-EVENTS_IN_VIEW * 0.6), xAfter(EVENTS_IN_VIEW * 0.4)];
    for (const moment of others) {
      const x = moment ? axis.at(this.trace.rank(moment.rank) as Rank, moment.position) : Number.NaN;
      if (x >= xAfter(-EVENTS_IN_VIEW * 3) && x <= xAfter(EVENTS_IN_VIEW * 3))
        [from, to] = [Math.min(from, x), Math.max(to, x)];
    }
    // An end of the run that is nearly in view is worth seeing: a hang shows there, and so does the set-up.
    if (position + EVENTS_IN_VIEW >= rank.count) to = axis.end;
    if (position <= EVENTS_IN_VIEW) from = axis.start;
    this.setView(from - (to - from) * 0.04, to + (to - from) * 0.04);
  }

  /** False when the cursor is already at that end of the run. */
  step(stepUnit: StepUnit, direction: Direction): boolean {
    if (stepUnit === "finding") {
      const back = this.findingIndex.value >= 0 && !this.findingAtCursor.value && direction < 0;
      const next = back ? this.findingIndex.value : this.findingIndex.value + direction;
      if (this.trace.findings[next]) this.selectFinding(next);
      return next in this.trace.findings;
    }
    const rank = this.rank.value;
    if (!rank) return false;
    const { position } = this.cursor.value;
    const next = { rank: rank.number, position: stepFrom(rank, position, stepUnit, direction) };
    this.jump(next);
    return next.position !== position;
  }

  /** Moves to the selected weight's next or previous gather, release or use. */
  stepWeight(direction: Direction): void {
    const [rank, weight] = [this.rank.value, this.selection.value?.weight ?? -1];
    if (!rank) return;
    const own = [...rank.changesOf(weight), ...rank.usesOf(weight), ...rank.training.of(weight)];
    own.sort((a, b) => (a - b) * direction);
    const position = own.find((at) => (at - this.cursor.value.position) * direction > 0);
    if (position !== undefined) this.moveTo({ rank: rank.number, position });
  }

  switchRank(rank: Rank | undefined): void {
    if (rank) this.moveTo({ rank: rank.number, position: Math.max(this.positionOnRank(rank), 0) });
  }

  toggle(node: TreeNode, open?: boolean): void {
    if (node.foldedBlocks)
      this.shown.value = new Set([...this.shown.value, ...node.foldedBlocks.map((block) => block.key)]);
    else this.open.value = toggled(this.open.value, node.key, open);
  }

  /** As `toggle`, for a row of the tree's pane, which a search may have opened. */
  toggleRow({ node, open }: TreeRow): void {
    if (this.query.value.trim()) this.flippedInSearch.value = toggled(this.flippedInSearch.value, node.key);
    else this.toggle(node, !open);
  }

  search(query: string): void {
    batch(() => {
      this.query.value = query;
      this.flippedInSearch.value = new Set();
    });
  }

  /** Selects the search's next match or the one before, and opens it. False if nothing matches. */
  selectMatch(direction: Direction): boolean {
    const { matches } = search(this.trace.tree, this.query.value);
    const at = matches.indexOf(this.selection.value as TreeNode);
    const next = matches.at(direction < 0 ? Math.max(at, 0) - 1 : (at + 1) % matches.length);
    if (!next) return false;
    this.select(next);
    this.toggle(next, true);
    return true;
  }

  flip(rowKey: string): void {
    this.flipped.value = toggled(this.flipped.value, rowKey);
  }

  setView(from: number, to: number): void {
    const { start, end } = this.axis.value;
    const width = clamp(to - from, Math.min(6, end - start), end - start);
    const left = clamp((from + to - width) / 2, start, end - width);
    this.view.value = [left, left + width];
  }

  fit(): void {
    this.setView(this.axis.value.start, this.axis.value.end);
  }

  /** A factor below 1 zooms in. The point `around` stays where it is. */
  zoom(factor: number, around = this.cursorX.value): void {
    const [from, to] = this.view.value;
    if (factor < 1 && to - from <= 6) return;
    const fixed = around >= from && around <= to ? around : (from + to) / 2;
    this.setView(fixed - (fixed - from) * factor, fixed + (to - fixed) * factor);
  }

  /** By a share of the view's width. */
  pan(share: number): void {
    const [from, to] = this.view.value;
    this.setView(from + (to - from) * share, to + (to - from) * share);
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
      this.setView(left - (right - left) * 0.01, right);
    });
  }
}
