// Asks the notebook's kernel for a patch, through zeroscope/api/fixing/cells.py, and applies it to the cells.
import type { Fixes, FoundFix, PatchTarget } from "../hosts/host";
import type { Report } from "../hosts/notebook";
import { isCell } from "../model/text/formatting";
import { toBase64, unpack } from "../trace/bytes";
import type { Frame } from "../trace/schema";
import { firstMended, replacementIn, stateOf } from "./cellEdit";
import { cellOf, originOf, select, textOf } from "./cells";
import { call, notebookKernel } from "./python";

type Source = FoundFix["sources"][number];

function askKernel(element: HTMLElement, module: string, name: string, argument: string): Promise<string> {
  const kernel = notebookKernel(element);
  if (!kernel) throw new Error("the notebook has no kernel");
  return call(kernel, module, name, argument);
}

function ask(element: HTMLElement, name: string, runId: string): Promise<string> {
  // A run's id may have dashes, which a call's arguments may not.
  return askKernel(element, "fixing.cells", name, runId.replaceAll("-", "."));
}

function askOfFiles(element: HTMLElement, name: string, files: Source[]): Promise<string> {
  return askKernel(element, "fixing.take_back", name, toBase64(new TextEncoder().encode(JSON.stringify(files))));
}

function filesOf({ sources }: Pick<FoundFix, "sources">): Source[] {
  return sources.filter(({ file }) => !isCell(file));
}

function cellFor(report: Report, { file, before }: Source) {
  const sources = new Map(report.document.sources).set(file, before);
  return cellOf({ ...report, document: { ...report.document, sources } }, { file, line: 1 } as Frame);
}

function targetsOf(report: Report, found: FoundFix): PatchTarget[] {
  return found.sources.map((source) => {
    const { file, before, after } = source;
    if (!isCell(file)) return { file, state: found.filesAreWritten ? "patched" : "unpatched", isOwn: false };
    const cell = cellFor(report, source)?.cell;
    const state = cell ? stateOf(textOf(cell), before, after) : "conflict";
    return { file, state, isOwn: cell?.model.id === originOf(report.element).own };
  });
}

/** The edits that leave every cell patched, or with `back` none. */
function editsOf(report: Report, found: FoundFix, back: boolean) {
  const targets = targetsOf(report, found);
  return found.sources.flatMap((source, at) => {
    const { file, before, after } = source;
    if (!isCell(file) || (targets[at].state === "patched") !== back) return [];
    const place = cellFor(report, source);
    const replacement = place && replacementIn(textOf(place.cell), back ? after : before, back ? before : after);
    if (!place || !replacement) throw new Error(`${file.slice(1, -1)} has changed where the patch goes`);
    return [{ ...place, ...replacement }];
  });
}

async function apply(report: Report, runId: string, found: FoundFix): Promise<void> {
  editsOf(report, found, false); // No file is written if a cell cannot take its part.
  if (filesOf(found).length && !found.filesAreWritten) {
    await ask(report.element, "write_files", runId);
    found.filesAreWritten = true;
  }
  for (const [at, { panel, cell, from, to, text }] of editsOf(report, found, false).entries()) {
    const before = textOf(cell);
    cell.model.sharedModel.updateSource(from, to, text);
    if (at === 0) select({ panel, cell, line: firstMended(before, textOf(cell)), edited: true });
  }
}

async function takeBack(report: Report, found: FoundFix): Promise<void> {
  if (found.filesAreWritten) await askOfFiles(report.element, "take_back", filesOf(found));
  found.filesAreWritten = false;
  for (const { cell, from, to, text } of editsOf(report, found, true))
    cell.model.sharedModel.updateSource(from, to, text);
}

export function fixesFor(element: HTMLElement): Fixes {
  return {
    available: () => Boolean(originOf(element).panel),
    async find(runId) {
      const found = JSON.parse(await unpack(await ask(element, "find", runId)));
      const files = filesOf(found);
      const filesAreWritten = files.length > 0 && (await askOfFiles(element, "are_written", files)) === "yes";
      return { ...found, filesAreWritten };
    },
    targetsOf,
    apply,
    takeBack,
    onEdit(listener) {
      const changed = originOf(element).panel?.content.model.contentChanged;
      changed?.connect(listener);
      return () => changed?.disconnect(listener);
    },
  };
}
