// The JupyterLab plugin that finds a frame's notebook cell and selects the line in it.
import type { Widget } from "@lumino/widgets";
import { type CellLine, onReveal } from "./reveal";

// The few members of JupyterLab's application, notebook and editor that are used here.
type Position = { line: number; column: number };
interface Cell {
  model: { executionCount?: number | null; sharedModel: { getSource(): string } };
  inputHidden: boolean;
  ready: Promise<void>;
  editor: {
    focus(): void;
    setSelection(range: { start: Position; end: Position }): void;
    revealPosition(position: Position): void;
  } | null;
}
interface Notebook {
  widgets: Cell[];
  activeCellIndex: number;
  mode: string;
  scrollToItem(index: number): Promise<void>;
}
type Panel = Widget & { content?: Partial<Notebook> };
interface Application {
  shell: { widgets(area: string): Iterable<Panel>; activateById(id: string): void };
}

const FILTERED = /<(secret|user|host|name|address)>|~|-packages\//;

/** Cells are found by their text: execution counts change with every run, and mean nothing in another notebook. */
function locate(cells: Cell[], { source, line, file }: CellLine, own: boolean): [number, number] | undefined {
  const textOf = (cell: Cell) => cell.model?.sharedModel.getSource() ?? "";
  const lines = source.split("\n");
  const first = lines.findIndex((one) => one.trim());
  const matchesCount = (cell: Cell) => Number(file === `<cell ${cell.model?.executionCount}>`);
  const candidates = cells.toSorted((a, b) => matchesCount(b) - matchesCount(a));
  const same = candidates.find((cell) => first >= 0 && textOf(cell).includes(source.trim()));
  if (same) {
    const above = textOf(same).slice(0, textOf(same).indexOf(source.trim()));
    return [cells.indexOf(same), above.split("\n").length - 1 - first + line - 1];
  }
  // The cell was edited since it ran: settle for the nearest line that still reads the same.
  const wanted = lines[line - 1]?.trim();
  for (const cell of own && wanted ? candidates : []) {
    const matches = textOf(cell)
      .split("\n")
      .flatMap((text, at) => (text.trim() === wanted ? [at] : []));
    const [nearest] = matches.sort((a, b) => Math.abs(a - line + 1) - Math.abs(b - line + 1));
    if (nearest !== undefined) return [cells.indexOf(cell), nearest];
  }
  // The trace has the line with its private text filtered out, so it reads like none: go by the execution count.
  const counted = own && FILTERED.test(wanted ?? "") ? candidates.find(matchesCount) : undefined;
  return counted && [cells.indexOf(counted), line - 1];
}

async function select(notebook: Notebook, index: number, line: number): Promise<void> {
  const cell = notebook.widgets[index];
  notebook.activeCellIndex = index;
  cell.inputHidden = false;
  await notebook.scrollToItem(index).catch(() => undefined);
  await cell.ready;
  notebook.mode = "edit";
  const text = cell.model.sharedModel.getSource().split("\n")[line] ?? "";
  const start = { line, column: text.length - text.trimStart().length };
  cell.editor?.focus();
  cell.editor?.revealPosition(start);
  cell.editor?.setSelection({ start, end: { line, column: text.length } });
}

function activate({ shell }: Application): void {
  onReveal((wanted, from) => {
    const own = (panel: Panel) => panel.node.contains(from);
    for (const panel of [...shell.widgets("main")].sort((a, b) => Number(own(b)) - Number(own(a)))) {
      const notebook = panel.content;
      const found = notebook?.scrollToItem && notebook.widgets && locate(notebook.widgets, wanted, own(panel));
      if (!found) continue;
      if (!own(panel)) shell.activateById(panel.id);
      select(notebook as Notebook, ...found);
      return;
    }
  });
}

export const cellPlugin = {
  id: "zeroscope:cells",
  description: "Jumps from a zeroscope finding to the line in its notebook cell.",
  autoStart: true,
  activate,
};
