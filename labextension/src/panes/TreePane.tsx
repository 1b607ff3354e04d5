// The module tree, with every weight's state at the cursor.
import { useComputed } from "@preact/signals";
import { useContext, useMemo } from "preact/hooks";
import { lastAtMost } from "../model/numeric";
import { sizeOf } from "../model/sizes";
import { capabilitiesOf } from "../model/systems";
import { bytesText, counted, shapeText } from "../model/text/formatting";
import type { Trace } from "../model/trace";
import { ancestors, type TreeNode, type TreeRow } from "../model/tree";
import { search } from "../model/treeSearch";
import type { Store } from "../store";
import { useStore, ViewerContext } from "./context";
import { Icon, IconButton } from "./controls/Icon";
import { sized } from "./controls/Splitter";
import { VirtualList } from "./controls/VirtualList";
import { ShardBar, useDisplayState, useGatheredShape } from "./ShardBar";
import { WeightTags } from "./WeightCard";

/** For each node, the findings about the weights at or below it. */
function findingsByNode({ findings, tree }: Trace): Map<TreeNode, Set<number>> {
  const badges = new Map<TreeNode, Set<number>>();
  findings.forEach((finding, index) => {
    for (const leaf of finding.parameter_ids.flatMap((id) => tree.nodesOfWeight[id])) {
      for (const node of [leaf, ...ancestors(leaf)]) badges.set(node, (badges.get(node) ?? new Set()).add(index));
    }
  });
  return badges;
}

function WeightCells({ weight: id }: { weight: number }) {
  const store = useStore();
  const displayState = useDisplayState(id);
  const part = useGatheredShape(id);
  const gathered = displayState === "gathered" ? part : undefined;
  const shard = displayState === "whole" || displayState === "absent" ? undefined : store.rank.value?.shards.get(id);
  const local = gathered ?? shard?.shape;
  const shape = store.rank.value?.shapeOf(id) ?? store.trace.document.parameters[id].shape;
  return (
    <>
      <span class="shape" title="The whole weight's shape">
        {shapeText(shape)}
      </span>
      <span
        class="shape local soft"
        title={`The shape of ${gathered ? "what this rank has gathered" : "this rank's shard"}`}
      >
        {local && shapeText(local)}
      </span>
      <ShardBar weight={id} />
      <span class="state" data-look={displayState}>
        <Icon name={displayState} />
        {displayState}
      </span>
    </>
  );
}

function ModuleCells({ node }: { node: TreeNode }) {
  const store = useStore();
  const { tree, document } = store.trace;
  const weights = useMemo(() => tree.weightsOf(node), [tree, node]);
  const bytes = useMemo(
    () => weights.reduce((sum, id) => sum + sizeOf(document.parameters[id]), 0),
    [weights, document],
  );
  const series = weights.length ? store.rank.value?.gathered(node.key, () => weights) : undefined;
  if (!series) return null;
  const whole = series.values[lastAtMost(series.positions, store.cursor.value.position)] ?? 0;
  const anyGathers = weights.some((id) => capabilitiesOf(document.parameters[id]).gathersOnUse);
  return (
    <>
      <span class="shape soft">{bytesText(bytes)}</span>
      <span class="summary soft">
        {whole}/{weights.length} {anyGathers ? "gathered" : "whole"}
      </span>
    </>
  );
}

function TreeItem({ row, findings }: { row: TreeRow; findings: number[] }) {
  const { node, depth, open } = row;
  const store = useStore();
  const opens = node.children.length > 0 || !!node.foldedBlocks;
  const worst = store.trace.findings[findings[0]];
  const withoutBubbling = (act: () => void) => (event: MouseEvent) => {
    event.stopPropagation();
    act();
  };
  return (
    // biome-ignore lint/a11y/useKeyWithClickEvents lint/a11y/useFocusableInteractive: the tree holds the focus and takes the keys
    <div
      class="item"
      id={`node-${encodeURIComponent(node.key)}`}
      role="treeitem"
      aria-level={depth + 1}
      aria-expanded={opens ? open : undefined}
      aria-selected={node.key === store.selection.value?.key}
      data-name={node.foldedBlocks ? undefined : store.trace.nameOf(node)}
      onClick={() => (node.foldedBlocks ? store.toggle(node) : store.select(node))}
      onDblClick={() => store.toggleRow(row)}
    >
      <span class="lead" style={{ paddingLeft: `${4 + Math.min(depth, 12) * 12}px` }}>
        {opens ? (
          <button
            type="button"
            class="twist"
            tabIndex={-1}
            aria-label={open ? "Close" : "Open"}
            onClick={withoutBubbling(() => store.toggleRow(row))}
          >
            <Icon name={open ? "down" : "right"} />
          </button>
        ) : (
          <span class="twist" />
        )}
        <span class="name" title={node.path}>
          {node.label}
        </span>
        {worst && (
          <button
            type="button"
            class="badge"
            tabIndex={-1}
            data-severity={worst.severity}
            title={counted(findings.length, "finding")}
            onClick={withoutBubbling(() => store.selectFinding(findings[0]))}
          >
            <Icon name={worst.severity} />
            {findings.length > 1 && findings.length}
          </button>
        )}
        <span class="traits">
          {node.weight >= 0 ? (
            <WeightTags weight={node.weight} />
          ) : (
            node.className !== node.label && <span class="soft">{node.className}</span>
          )}
        </span>
      </span>
      {node.weight >= 0 ? <WeightCells weight={node.weight} /> : <ModuleCells node={node} />}
    </div>
  );
}

function navigate(store: Store, rows: TreeRow[], at: number, key: string): boolean {
  const row = rows[at];
  const go = (target: TreeRow | undefined, onward = 0) => {
    const foldedBlocks = target?.node.foldedBlocks;
    if (target) store.select(foldedBlocks?.at(onward < 0 ? -1 : 0) ?? target.node);
  };
  if (key === "ArrowDown") go(rows[at + 1]);
  else if (key === "ArrowUp") go(rows[Math.max(at - 1, 0)], -1);
  else if (key === "Home" || key === "End") go(rows.at(key === "Home" ? 0 : -1), -1);
  else if (!row) return false;
  else if (key === "Enter") store.toggleRow(row);
  else if (key === "ArrowRight") row.open ? go(rows[at + 1]) : store.toggleRow(row);
  else if (key === "ArrowLeft") row.open ? store.toggleRow(row) : store.select(row.node.parent ?? row.node);
  else return false;
  return true;
}

export function TreeRows() {
  const store = useStore();
  const { trace, query } = store;
  const badges = useMemo(() => findingsByNode(trace), [trace]);
  const { rows, matches } = useComputed(() =>
    query.value.trim()
      ? search(trace.tree, query.value, store.flippedInSearch.value)
      : { rows: trace.tree.rows(store.open.value, store.shown.value), matches: [] as TreeNode[] },
  ).value;
  const selected = store.selection.value;
  const current = rows.findIndex((row) => row.node.key === selected?.key);
  const isMatched = selected && [selected, ...ancestors(selected)].some((node) => matches.includes(node));
  const inView = isMatched || !matches.length ? current : rows.findIndex((row) => row.node === matches[0]);
  // A note about every weight would bury the tree, so a note is marked only while it is selected.
  const findingIndex = store.findingIndex.value;
  const hasBadge = (index: number) => index === findingIndex || trace.findings[index].severity !== "note";
  const item = (index: number) => {
    const { node } = rows[index];
    const findings = new Set((node.foldedBlocks ?? [node]).flatMap((one) => [...(badges.get(one) ?? [])]));
    return (
      <TreeItem key={node.key} row={rows[index]} findings={[...findings].filter(hasBadge).sort((a, b) => a - b)} />
    );
  };
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.shiftKey || !navigate(store, rows, current, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
  };
  const active = current < 0 ? undefined : `node-${encodeURIComponent(rows[current].node.key)}`;
  const { outside } = trace.document.about;
  const noModules = outside ? `Modules cannot be seen in the ${outside.source}.` : "The program built no module.";
  return (
    <>
      {!rows.length && <p class="empty">{query.value ? "Nothing matches." : noModules}</p>}
      <VirtualList
        count={rows.length}
        height={24}
        row={item}
        current={inView}
        scrollKey={`${store.revealRequests.value} ${query.value}`}
        attributes={{
          class: "nodes",
          role: "tree",
          "aria-label": "Modules",
          "aria-activedescendant": active,
          onKeyDown,
        }}
      />
    </>
  );
}

export function TreeTools() {
  const store = useStore();
  const { query } = store;
  /** Enter selects a match and Escape ends the search. Both give the keys back to the viewer. */
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.isComposing) return;
    if (event.key === "Escape") store.search("");
    else if (event.key !== "Enter" || !store.selectMatch(event.shiftKey ? -1 : 1)) return;
    event.stopPropagation();
    (event.currentTarget as Element).closest<HTMLElement>(".app")?.focus({ preventScroll: true });
  };
  return (
    <>
      {(store.selection.value?.weight ?? -1) >= 0 && (
        <span class="group">
          <IconButton name="first" label="This weight's previous event ( , )" onClick={() => store.stepWeight(-1)} />
          <IconButton name="last" label="This weight's next event ( . )" onClick={() => store.stepWeight(1)} />
        </span>
      )}
      <input
        type="search"
        placeholder="Search"
        aria-label="Search modules and weights"
        value={query.value}
        onInput={(event) => store.search(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
    </>
  );
}

export function TreePane() {
  const { store, sizes } = useContext(ViewerContext);
  return (
    <section class="tree" aria-label="Modules and weights" style={sized(sizes.tree)}>
      <div class="bar">
        <h2>
          Modules <span class="soft">{store.rank.value && `on rank ${store.rank.value.number}, at the cursor`}</span>
        </h2>
        <TreeTools />
      </div>
      <TreeRows />
    </section>
  );
}
