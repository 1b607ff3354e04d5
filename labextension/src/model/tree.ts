// The tree of models, modules and weights, which the tree pane and the timeline's rows both show.
import type { Document } from "../trace/schema";

export interface TreeNode {
  /** `Model:dotted.path`. It stays the same while a live run grows. */
  key: string;
  label: string;
  /** The dotted name, or the label of a model. */
  path: string;
  className: string;
  module: number;
  weight: number;
  parent: TreeNode | null;
  children: TreeNode[];
  /** The weights below it are `Tree.leaves.slice(from, to)`. */
  from: number;
  to: number;
  /** Equal for nodes with the same class, children and shapes. */
  structure: string;
  /** For a row that stands for several folded blocks, those blocks. */
  foldedBlocks?: TreeNode[];
}

export interface TreeRow {
  node: TreeNode;
  depth: number;
  open: boolean;
}

const MAX_DEPTH = 64;
const MIN_FOLDED = 2;

export class Tree {
  readonly roots: TreeNode[] = [];
  readonly modules: TreeNode[] = [];
  readonly leaves: TreeNode[] = [];
  /** A tied weight has several. */
  readonly nodesOfWeight: TreeNode[][];
  readonly byKey = new Map<string, TreeNode>();

  constructor({ models, modules, parameters, verdict }: Document) {
    const depths: number[] = [];
    const add = (model: number, path: string, parent: TreeNode | null, rest: Partial<TreeNode>) => {
      const { label } = models[model];
      let key = `${label}:${path}`;
      // A slot can be filled anew more than once.
      while (this.byKey.has(key)) key += `#${this.byKey.size}`;
      const inside = parent?.parent && path.startsWith(`${parent.path}.`) ? path.slice(parent.path.length + 1) : path;
      const blank = { className: "", module: -1, weight: -1, children: [], from: 0, to: 0, structure: "" };
      const node: TreeNode = {
        ...blank,
        key,
        label: /^\d+$/.test(inside) && parent?.parent ? `${parent.label}.${inside}` : inside || label,
        path: path || label,
        parent,
        ...rest,
      };
      this.byKey.set(key, node);
      return node;
    };
    modules.forEach(({ model, path, class_name, parent }, module) => {
      depths[module] = parent < 0 || depths[parent] >= MAX_DEPTH ? 0 : depths[parent] + 1;
      this.modules.push(
        add(model, path, depths[module] ? this.modules[parent] : null, { className: class_name, module }),
      );
    });
    this.nodesOfWeight = parameters.map(({ model, names, owners, key, shape, replaced }, weight) =>
      (names.length ? names : [key]).map((name, index) =>
        add(model, replaced ? `${name} (replaced)` : name, this.modules[owners[index]] ?? null, {
          weight,
          structure: `${shape}`,
        }),
      ),
    );
    // One that has left its model, as the head does when it is tied to the embedding, matters only to a finding.
    const inFindings = new Set(verdict.findings.flatMap((finding) => finding.parameter_ids));
    const listed = (weight: number) => !parameters[weight].replaced || inFindings.has(weight);
    for (const node of this.nodesOfWeight.filter((_, weight) => !listed(weight)).flat()) this.byKey.delete(node.key);
    const named = this.nodesOfWeight.filter((_, weight) => listed(weight)).flat();
    for (const node of [...named, ...this.modules]) (node.parent?.children ?? this.roots).push(node);
    const structures = new Map<string, string>();
    const visit = (node: TreeNode) => {
      node.from = this.leaves.length;
      if (node.weight >= 0) this.leaves.push(node);
      node.children.forEach(visit);
      node.to = this.leaves.length;
      const structure = `${node.className}${node.structure}(${node.children.map((child) => `${child.label}=${child.structure}`)})`;
      if (!structures.has(structure)) structures.set(structure, `${structures.size}`);
      node.structure = structures.get(structure) as string;
    };
    this.roots.forEach(visit);
    // A loss function that is called alone counts as a model, but is not what the reader came for.
    this.roots.sort((a, b) => Number(b.to > b.from) - Number(a.to > a.from));
  }

  weightsOf(node: TreeNode): number[] {
    return [...new Set(this.leaves.slice(node.from, node.to).map((leaf) => leaf.weight))];
  }

  /** The rows on show. Of a run of like blocks, only the first and those in `open` or `shown` get their own. */
  rows(
    open: ReadonlySet<string>,
    shown: ReadonlySet<string>,
    keep: (node: TreeNode) => boolean = () => true,
  ): TreeRow[] {
    const rows: TreeRow[] = [];
    const walk = (nodes: TreeNode[], depth: number) => {
      const kept = nodes.filter(keep);
      const repeats = (at: number) =>
        kept[at].structure === kept[at - 1]?.structure &&
        /(^|\.)\d+$/.test(kept[at].label) &&
        !open.has(kept[at].key) &&
        !shown.has(kept[at].key);
      for (let at = 0; at < kept.length; at++) {
        let stop = at;
        while (stop < kept.length && repeats(stop)) stop++;
        if (stop - at >= MIN_FOLDED) {
          rows.push({ node: foldedNode(kept.slice(at, stop)), depth, open: false });
          at = stop - 1;
          continue;
        }
        const node = kept[at];
        const opened = open.has(node.key) && node.children.length > 0;
        rows.push({ node, depth, open: opened });
        if (opened) walk(node.children, depth + 1);
      }
    };
    walk(this.roots, 0);
    return rows;
  }

  /** Opens the tree level by level while it stays within `budget` rows. */
  initiallyOpen(budget: number): Set<string> {
    let open = new Set<string>();
    for (let level = 0; level < MAX_DEPTH; level++) {
      const closed = this.rows(open, new Set()).filter((row) => !row.open && row.node.children.length);
      const wider = new Set([...open, ...closed.map((row) => row.node.key)]);
      if (!closed.length || (level > 0 && this.rows(wider, new Set()).length > budget)) break;
      open = wider;
    }
    return open;
  }
}

function foldedNode(foldedBlocks: TreeNode[]): TreeNode {
  const [first, last] = [foldedBlocks[0], foldedBlocks[foldedBlocks.length - 1]];
  const number = last.label.split(".").at(-1);
  return {
    ...first,
    key: `${first.key}…${number}`,
    label: `${first.label} … ${number}`,
    path: `${first.path} … ${number}`,
    className: `${foldedBlocks.length} more ${first.className}`,
    module: -1,
    children: [],
    to: last.to,
    foldedBlocks,
  };
}

export function ancestors(node: TreeNode): TreeNode[] {
  const found = [];
  for (let above = node.parent; above; above = above.parent) found.push(above);
  return found;
}
