// Lays the lanes out as rows, and picks the rows that a scrolled viewport shows.
import type { Lane } from "../model/lanes";
import { lastAtMost } from "../model/numeric";
import type { Rank } from "../model/rank";
import type { Trace } from "../model/trace";
import type { TreeNode } from "../model/tree";
import type { Store } from "../store";

export interface Row {
  kind: "head" | "stages" | "calls" | "collectives" | "weights" | "node";
  key: string;
  lane: Lane;
  /** The rank whose events stand for the lane. */
  rank: Rank;
  y: number;
  height: number;
  /** The depth of the calls, or of the node. */
  depth: number;
  /** Undefined where there is nothing to open. */
  open?: boolean;
  node?: TreeNode;
  /** A node shown on its own, under its full name, while the lane's weights are closed. */
  pinned?: boolean;
  /** Its node is the selection. */
  selected: boolean;
}

export interface Layout {
  rows: Row[];
  tops: number[];
  height: number;
}

const HEIGHTS = { head: 25, stages: 18, calls: 16, collectives: 18, weights: 24, node: 19 };
const MAX_PINNED = 4;

/** The weight whose states a row shows: its own, or the only one in a closed module. Otherwise -1. */
export function soleWeightOf({ tree }: Trace, { node, open }: Row): number {
  return node && !open && node.to - node.from === 1 ? tree.leaves[node.from].weight : -1;
}

/** The weights that the selected finding is about, and the selection. */
function nodesToPin(store: Store): TreeNode[] {
  const { trace } = store;
  const finding = store.finding.value;
  // Where ranks disagree, it matters more that their lanes are in view together.
  const most = (finding?.sides.length ?? 0) > 1 ? 1 : MAX_PINNED;
  const nodes = (finding?.parameter_ids ?? []).slice(0, most).map((id) => trace.tree.nodesOfWeight[id][0]);
  const selected = store.selection.value;
  const extra = selected && selected.to > selected.from && !nodes.some((node) => node.weight === selected.weight);
  return extra ? [...nodes, selected] : nodes;
}

export function layOut(store: Store): Layout {
  const lanes = store.lanes.value;
  const current = store.rank.value;
  const isOpen = (key: string, initially: boolean) => initially !== store.flipped.value.has(key);
  const nodes = store.trace.tree.rows(store.open.value, store.shown.value, (node) => node.to > node.from);
  const pinnedNodes = nodesToPin(store);
  const rows: Row[] = [];
  let y = 0;
  lanes.forEach((lane, index) => {
    const rank = current && lane.ranks.includes(current) ? current : lane.ranks[0];
    const keyOf = (part: string) => `${lane.ranks[0].number} ${part}`;
    const add = (kind: Row["kind"], part: string, rest: Partial<Row> = {}) => {
      rows.push({
        kind,
        key: keyOf(part),
        lane,
        rank,
        y,
        height: HEIGHTS[kind],
        depth: 0,
        selected: part === store.selection.value?.key,
        ...rest,
      });
      y += HEIGHTS[kind];
    };
    const open = isOpen(keyOf("head"), index < 16);
    add("head", "head", { open });
    if (!open) return;
    if (rank.stages.length) add("stages", "stages");
    const initialDepths = lanes.length > 2 ? 2 : 3;
    const depths = rank.calls.length;
    const allDepthsOpen = depths > initialDepths + 1 ? isOpen(keyOf("calls 0"), false) : undefined;
    for (let depth = 0; depth < (allDepthsOpen === false ? initialDepths : depths); depth++) {
      add("calls", `calls ${depth}`, { depth, open: depth ? undefined : allDepthsOpen });
    }
    if (rank.collectives.length) add("collectives", "collectives");
    if (!nodes.length) return;
    const all = isOpen(keyOf("weights"), lanes.length === 1 || (!store.finding.value && index === lanes.length - 1));
    add("weights", "weights", { open: all });
    if (!all) for (const node of pinnedNodes) add("node", node.key, { node, pinned: true });
    for (const { node, depth, open } of all ? nodes : []) {
      add("node", node.key, { node, depth, open: node.children.length || node.foldedBlocks ? open : undefined });
    }
  });
  return { rows, tops: rows.map((row) => row.y), height: y + 3 };
}

/** The rows above a lane's weights, which stay in view while those scroll: in a low pane, the phases and the bytes. */
export function stickyRows({ rows }: Layout, index: number, room: number): Row[] {
  let first = index;
  while (first > 0 && rows[first].kind !== "head") first--;
  let stop = first + 1;
  while (stop < rows.length && rows[stop].kind !== "node" && rows[stop].kind !== "head") stop++;
  if (rows[stop]?.kind !== "node") return [];
  if (rows[stop].y - rows[first].y < room * 0.55) return rows.slice(first, stop);
  const [head, weights] = [rows[first], rows[stop - 1]];
  return head.height + weights.height + HEIGHTS.node > room ? [head] : [head, { ...weights, y: head.y + head.height }];
}

/** The rows in view, with `y` measured from the viewport's top. Later ones cover earlier ones. */
export function visibleRows(layout: Layout, top: number, room: number): Row[] {
  const first = Math.max(lastAtMost(layout.tops, top), 0);
  const rows = layout.rows.slice(first, lastAtMost(layout.tops, top + room) + 1);
  const above = rows.length ? stickyRows(layout, first, room) : [];
  // A row sticks only once the scrolling has brought it to its place.
  const sticky = above.filter(
    ({ key, y }) => (layout.rows.find((row) => row.key === key) as Row).y - top <= y - above[0].y,
  );
  const moved = (list: Row[], by: number) => list.map((row) => ({ ...row, y: row.y - by }));
  if (!sticky.length) return moved(rows, top);
  const last = sticky[sticky.length - 1];
  const next = rows.find((row) => row.lane !== last.lane)?.y ?? Infinity;
  const pushedUp = Math.max(last.y + last.height - sticky[0].y - (next - top), 0);
  const rest = rows.filter((row) => !sticky.some(({ key }) => key === row.key));
  return [...moved(rest, top), ...moved(sticky, sticky[0].y + pushedUp)];
}
