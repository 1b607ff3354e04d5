// The tree of models, modules and weights, which the tree pane and the timeline's rows both show.
import type { Document } from "../trace/schema";

export interface Node {
  /** `Model:dotted.path`. It stays the same while a live run grows. */
  key: string;
  label: string;
  /** The dotted name, or the label of a model. */
  path: string;
  className: string;
  module: number;
  weight: number;
  parent: Node | null;
  children: Node[];
  /** The weights below it are `Tree.leaves.slice(from, to)`. */
  from: number;
  to: number;
  /** Equal for blocks of the same build. */
  build: string;
  /** For a row that stands for several folded blocks, those blocks. */
  blocks?: Node[];
}

export interface TreeRow {
  node: Node;
  depth: number;
  open: boolean;
}

const DEEPEST = 64;
const FEWEST_FOLDED = 2;

export class Tree {
  readonly roots: Node[] = [];
  readonly modules: Node[] = [];
  readonly leaves: Node[] = [];
  /** A tied weight has several. */
  readonly ofWeight: Node[][];
  readonly byKey = new Map<string, Node>();

  constructor({ models, modules, parameters, verdict }: Document) {
    const depths: number[] = [];
    const add = (model: number, path: string, parent: Node | null, rest: Partial<Node>) => {
      const { label } = models[model];
      let key = `${label}:${path}`;
      // A slot can be filled anew more than once.
      while (this.byKey.has(key)) key += `#${this.byKey.size}`;
      const inside = parent?.parent && path.startsWith(`${parent.path}.`) ? path.slice(parent.path.length + 1) : path;
      const blank = { className: "", module: -1, weight: -1, children: [], from: 0, to: 0, build: "" };
      const node: Node = {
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
      depths[module] = parent < 0 || depths[parent] >= DEEPEST ? 0 : depths[parent] + 1;
      this.modules.push(
        add(model, path, depths[module] ? this.modules[parent] : null, { className: class_name, module }),
      );
    });
    this.ofWeight = parameters.map(({ model, names, owners, key, shape, replaced }, weight) =>
      (names.length ? names : [key]).map((name, index) =>
        add(model, replaced ? `${name} (replaced)` : name, this.modules[owners[index]] ?? null, {
          weight,
          build: `${shape}`,
        }),
      ),
    );
    // One that has left its model, as the head does when it is tied to the embedding, matters only to a finding.
    const blamed = new Set(verdict.findings.flatMap((finding) => finding.parameter_ids));
    const listed = (weight: number) => !parameters[weight].replaced || blamed.has(weight);
    for (const node of this.ofWeight.filter((_, weight) => !listed(weight)).flat()) this.byKey.delete(node.key);
    const named = this.ofWeight.filter((_, weight) => listed(weight)).flat();
    for (const node of [...named, ...this.modules]) (node.parent?.children ?? this.roots).push(node);
    const builds = new Map<string, string>();
    const visit = (node: Node) => {
      node.from = this.leaves.length;
      if (node.weight >= 0) this.leaves.push(node);
      node.children.forEach(visit);
      node.to = this.leaves.length;
      const build = `${node.className}${node.build}(${node.children.map((child) => `${child.label}=${child.build}`)})`;
      if (!builds.has(build)) builds.set(build, `${builds.size}`);
      node.build = builds.get(build) as string;
    };
    this.roots.forEach(visit);
    // A loss function that is called alone counts as a model, but is not what the reader came for.
    this.roots.sort((a, b) => Number(b.to > b.from) - Number(a.to > a.from));
  }

  weightsOf(node: Node): number[] {
    return [...new Set(this.leaves.slice(node.from, node.to).map((leaf) => leaf.weight))];
  }

  /** The rows on show. Of a run of like blocks, only the first and those in `open` or `shown` get their own. */
  rows(open: ReadonlySet<string>, shown: ReadonlySet<string>, keep: (node: Node) => boolean = () => true): TreeRow[] {
    const rows: TreeRow[] = [];
    const walk = (nodes: Node[], depth: number) => {
      const kept = nodes.filter(keep);
      const repeats = (at: number) =>
        kept[at].build === kept[at - 1]?.build &&
        /(^|\.)\d+$/.test(kept[at].label) &&
        !open.has(kept[at].key) &&
        !shown.has(kept[at].key);
      for (let at = 0; at < kept.length; at++) {
        let stop = at;
        while (stop < kept.length && repeats(stop)) stop++;
        if (stop - at >= FEWEST_FOLDED) {
          rows.push({ node: folded(kept.slice(at, stop)), depth, open: false });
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
  openAtFirst(budget: number): Set<string> {
    let open = new Set<string>();
    for (let level = 0; level < DEEPEST; level++) {
      const closed = this.rows(open, new Set()).filter((row) => !row.open && row.node.children.length);
      const wider = new Set([...open, ...closed.map((row) => row.node.key)]);
      if (!closed.length || (level > 0 && this.rows(wider, new Set()).length > budget)) break;
      open = wider;
    }
    return open;
  }
}

function folded(blocks: Node[]): Node {
  const [first, last] = [blocks[0], blocks[blocks.length - 1]];
  const number = last.label.split(".").at(-1);
  return {
    ...first,
    key: `${first.key}…${number}`,
    label: `${first.label} … ${number}`,
    path: `${first.path} … ${number}`,
    className: `${blocks.length} more ${first.className}`,
    module: -1,
    children: [],
    to: last.to,
    blocks,
  };
}

export function ancestors(node: Node): Node[] {
  const found = [];
  for (let above = node.parent; above; above = above.parent) found.push(above);
  return found;
}
