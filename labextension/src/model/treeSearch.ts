// Searches the tree by dotted name and by class.
import { ancestors, type Tree, type TreeNode, type TreeRow } from "./tree";

interface Found {
  /** The matches and what is above and below them, all open but for those in `flipped`. */
  rows: TreeRow[];
  /** In the tree's order, an exact name first. What matches only through its parent's name is not among them. */
  matches: TreeNode[];
}

export function search(tree: Tree, query: string, flipped: ReadonlySet<string> = new Set()): Found {
  const wanted = query.trim().toLowerCase();
  const has = (text = "") => Boolean(wanted) && text.toLowerCase().includes(wanted);
  const below = (node: TreeNode): TreeNode[] => [node, ...node.children.flatMap(below)];
  const byName = ({ path, parent }: TreeNode) => has(path) && !(parent?.parent && has(parent.path));
  const matches = tree.roots.flatMap(below).filter((node) => byName(node) || has(node.className));
  const kept = new Set(matches.flatMap((node) => [...ancestors(node), ...below(node)]));
  const keys = new Set([...kept].map((node) => node.key));
  const exact = (node: TreeNode) => Number(node.path.toLowerCase() === wanted);
  return {
    rows: tree.rows(new Set([...keys].filter((key) => !flipped.has(key))), keys, (node) => kept.has(node)),
    matches: matches.sort((a, b) => exact(b) - exact(a)),
  };
}
