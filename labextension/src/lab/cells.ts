// Finds the notebook cell that a frame ran in, and selects its line there.
import type { Report } from "../hosts/notebook";
import { isCell } from "../model/text/formatting";
import type { Frame } from "../trace/schema";
import { cellIdOf } from "./executions";
import { type Cell, jupyter, type NotebookPanel, openNotebooks } from "./jupyter";
import { type LineNow, likeness, lineNow } from "./lines";

/** By a trace's `<cell N>`. An empty id is the cell that shows the report, so that a copy of that cell has its own. */
export type CellIds = Record<string, string>;

interface Origin {
  panel?: NotebookPanel;
  /** The id of the cell that shows the report. */
  own?: string;
  ids: CellIds;
}

export interface CellLine extends LineNow {
  panel: NotebookPanel;
  cell: Cell;
}

/** With no id to go by, the share of its lines that a cell must still have: in the report's notebook, and elsewhere. */
const ALIKE = { own: 0.5, other: 0.9 };
const origins = new WeakMap<HTMLElement, Origin>();

export function textOf(cell: Cell): string {
  return cell.model.sharedModel.getSource();
}

function countOf(file: string): number {
  return Number.parseInt(file.slice("<cell ".length), 10);
}

/** The notebook and the cell that show a report, or that showed it before it was opened as a tab. */
export function originOf(element: HTMLElement): Origin {
  const known = origins.get(element) ?? { ids: {} };
  const panel = openNotebooks().find((one) => one.content.widgets.some((cell) => cell.node.contains(element)));
  if (!panel) return known.panel?.isDisposed ? { ids: known.ids } : known;
  return { ids: known.ids, panel, own: panel.content.widgets.find((cell) => cell.node.contains(element))?.model.id };
}

export function setOrigin(element: HTMLElement, origin: Origin): void {
  origins.set(element, origin);
}

/** The likest cell. Of equals, the one that shows the report, then one with the frame's execution count. */
function byText(panel: NotebookPanel, file: string, source: string, own: string | undefined): Cell | undefined {
  const scored = panel.content.widgets
    .filter((cell) => cell.model.type === "code")
    .map((cell) => ({ cell, share: likeness(source, textOf(cell)) }))
    .filter(({ share }) => share >= (own ? ALIKE.own : ALIKE.other));
  const tie = ({ model }: Cell) => Number(model.id === own) * 2 + Number(model.executionCount === countOf(file));
  return scored.sort((a, b) => b.share - a.share || tie(b.cell) - tie(a.cell))[0]?.cell;
}

/** The ids of the cells that a new report's sources ran in. Execution counts tell them only until the next run. */
export function cellIdsOf({ element, document }: Report): CellIds {
  const { panel, own } = originOf(element);
  const ids: CellIds = {};
  for (const [file, source] of panel ? document.sources : []) {
    if (!panel || !isCell(file)) continue;
    // A loaded trace has the counts of another kernel, so the text must agree as well.
    const ran = panel.content.widgets.find((cell) => cell.model.id === cellIdOf(panel, countOf(file)));
    const cell = ran && likeness(source, textOf(ran)) >= ALIKE.own ? ran : byText(panel, file, source, own);
    if (cell) ids[file] = cell.model.id === own ? "" : cell.model.id;
  }
  return ids;
}

/** Where a frame's line stands now: in the cell with the id that the report keeps, or failing that in the likest. */
export function cellOf({ element, document }: Report, { file, line }: Frame): CellLine | undefined {
  const source = document.sources.get(file);
  if (source === undefined || !isCell(file)) return undefined;
  const { panel: home, own, ids } = originOf(element);
  const id = Object.hasOwn(ids, file) ? ids[file] || own : undefined;
  for (const panel of home ? [home] : openNotebooks()) {
    const cell = panel.content.widgets.find(({ model }) => model.id === id) ?? byText(panel, file, source, own);
    if (cell) return { panel, cell, ...lineNow(source, line, textOf(cell)) };
  }
  return undefined;
}

export async function select({ panel, cell, line }: CellLine): Promise<void> {
  const notebook = panel.content;
  const index = notebook.widgets.indexOf(cell);
  jupyter().shell.activateById(panel.id);
  notebook.activeCellIndex = index;
  cell.inputHidden = false;
  await notebook.scrollToItem(index).catch(() => undefined);
  await cell.ready;
  notebook.mode = "edit";
  const text = textOf(cell).split("\n")[line] ?? "";
  const start = { line, column: text.length - text.trimStart().length };
  cell.editor?.focus();
  cell.editor?.setSelection({ start, end: { line, column: text.length } });
  cell.editor?.revealPosition(start);
}

export function reveal(report: Report, frame: Frame): boolean {
  const found = cellOf(report, frame);
  if (found) select(found);
  return Boolean(found);
}
