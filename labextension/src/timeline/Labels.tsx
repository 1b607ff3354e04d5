// The names down the left of the timeline, which open and select their rows.

import { lastAtMost } from "../model/numeric";
import { bytesText, ranksText } from "../model/text/formatting";
import { useStore } from "../panes/context";
import { Icon } from "../panes/controls/Icon";
import type { Row } from "./rows";

function Resident({ row: { rank } }: { row: Row }) {
  const { positions, values } = rank.resident;
  const bytes = values[lastAtMost(positions, useStore().positionOnRank(rank))] ?? 0;
  return (
    <span class="aside" title="The bytes of weights on this rank's device, at the cursor">
      {bytesText(bytes)}
      <span class="wide"> resident</span>
    </span>
  );
}

function Label({ row }: { row: Row }) {
  const store = useStore();
  const { node, lane, kind } = row;
  const ranks = ranksText(lane.ranks.map((rank) => rank.number));
  const names = {
    head: ranks,
    stages: "job",
    calls: row.depth ? "" : "modules",
    collectives: "collectives",
    weights: "weights",
  };
  const text = node ? (row.pinned ? node.path : node.label) : names[kind as keyof typeof names];
  const toggle = () => (node ? store.toggle(node) : store.flip(row.key));
  const pick = () => {
    store.switchRank(row.rank);
    if (node && !node.foldedBlocks) store.select(node);
    else if (kind !== "head" && row.open !== undefined) toggle();
  };

  const signal = row.rank.stored.exit?.by_launcher ? "" : row.rank.stored.exit?.signal;
  const indent = kind === "head" ? 4 : kind === "node" ? 18 + Math.min(row.depth, 8) * 9 : 12;
  return (
    <div
      class={`label ${kind}${row.selected ? " picked" : ""}${row.y > 0 ? " below" : ""}`}
      style={{ top: `${row.y}px`, height: `${row.height}px`, paddingLeft: `${indent}px` }}
    >
      {row.open === undefined ? (
        <span class="twist" />
      ) : (
        <button
          type="button"
          class="twist"
          aria-expanded={row.open}
          aria-label={`${ranks}: ${text}`}
          onClick={toggle}
          tabIndex={node ? -1 : 0}
        >
          <Icon name={row.open ? "down" : "right"} />
        </button>
      )}
      {text && (
        <button type="button" class={row.pinned ? "name tail" : "name"} tabIndex={-1} title={node?.path} onClick={pick}>
          <bdi>{text}</bdi>
        </button>
      )}
      {node?.foldedBlocks && <span class="aside">×{node.foldedBlocks.length}</span>}
      {kind === "weights" && <Resident row={row} />}
      {kind === "head" && signal && <span class="tag error">{signal}</span>}
      {kind === "head" && !signal && lane.odd && <span class="tag warning">≠ differs</span>}
      {kind === "head" && !lane.odd && lane.ranks.length > 1 && <span class="aside">alike</span>}
    </div>
  );
}

export function Labels({ rows }: { rows: Row[] }) {
  return (
    <div class="labels">
      {rows
        .toSorted((a, b) => a.y - b.y)
        .map((row) => (
          <Label key={row.key} row={row} />
        ))}
    </div>
  );
}
