// Asks the notebook's kernel for a patch, through zeroscope/api/fixing/cells.py, and applies it to the cells.
import type { Fixes, FoundFix } from "../hosts/host";
import type { Report } from "../hosts/notebook";
import { isCell } from "../model/text/formatting";
import { unpack } from "../trace/bytes";
import type { Frame } from "../trace/schema";
import { firstMended, replacementIn } from "./cellEdit";
import { cellOf, originOf, select, textOf } from "./cells";
import { call, notebookKernel } from "./python";

function ask(element: HTMLElement, name: string, runId: string): Promise<string> {
  const kernel = notebookKernel(element);
  if (!kernel) throw new Error("the notebook has no kernel");
  // A run's id may have dashes, which a call's arguments may not.
  return call(kernel, "fixing.cells", name, runId.replaceAll("-", "."));
}

function editOf(report: Report, { file, before, after }: FoundFix["sources"][number]) {
  const sources = new Map(report.document.sources).set(file, before);
  const found = cellOf({ ...report, document: { ...report.document, sources } }, { file, line: 1 } as Frame);
  const replacement = found && replacementIn(textOf(found.cell), before, after);
  if (!found || !replacement) throw new Error(`${file.slice(1, -1)} has changed since it was run. Run it again first`);
  return { file, panel: found.panel, cell: found.cell, ...replacement };
}

async function apply(report: Report, runId: string, { sources }: FoundFix): Promise<string> {
  const cells = sources.filter(({ file }) => isCell(file));
  const edits = () => cells.map((source) => editOf(report, source));
  edits(); // No file is written if a cell has changed.
  const files = sources.length > cells.length ? await ask(report.element, "write_files", runId) : "";
  const made = edits();
  for (const [at, { panel, cell, from, to, text }] of made.entries()) {
    const before = textOf(cell);
    cell.model.sharedModel.updateSource(from, to, text);
    if (at === 0) select({ panel, cell, line: firstMended(before, textOf(cell)), edited: true });
  }
  const others = made.filter(({ cell }) => cell.model.id !== originOf(report.element).own);
  const run = others.length ? `Run ${others.map(({ file }) => file.slice(1, -1)).join(" and ")}, then this cell.` : "";
  const undo = made.length ? "Undo in the cell takes it back." : "";
  return [files ? `Wrote ${files}.` : "Applied.", run || "Run the cell again.", undo].join(" ");
}

export function fixesFor(element: HTMLElement): Fixes {
  return {
    available: () => Boolean(originOf(element).panel),
    find: async (runId) => JSON.parse(await unpack(await ask(element, "find", runId))),
    apply,
  };
}
