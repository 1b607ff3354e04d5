// Puts a run's outputs back in their cell when the page was opened anew, and the notebook had not saved them.
// zeroscope/api/display/cell_output.py sends each output's place with it, and on request sends the outputs again.

import { forEachSession, type Kernel, type Message } from "./jupyter";
import { call, hasImported } from "./python";

interface Output {
  output_type?: string;
  data?: Record<string, unknown>;
  metadata?: { "zeroscope-output"?: { key: string; version: string; unfinished?: boolean } };
}
interface Place {
  cell: string;
  count: number;
  /** Of all the outputs that the cell's latest execution has shown, in order. */
  keys: string[];
}
interface CellModel {
  id: string;
  trusted: boolean;
  executionCount: number | null;
  sharedModel: { getSource(): string };
  outputs?: {
    length: number;
    get(index: number): Output;
    set(index: number, output: Output): void;
    add(output: Output): void;
    toJSON(): Output[];
    fromJSON(outputs: Output[]): void;
  };
}
interface Document {
  model?: { cells?: Iterable<CellModel>; collaborative?: boolean } | null;
}

const MODULE = "display.cell_output";
const WIDGET = "application/vnd.jupyter.widget-view+json";
const ENDED = "This run was under way when the notebook was saved. Its ranks have ended since: run the cell again.";

function markOf(output: Output) {
  return output.metadata?.["zeroscope-output"];
}

function outputsOf({ outputs }: CellModel): Output[] {
  return Array.from({ length: outputs?.length ?? 0 }, (_, index) => outputs?.get(index) as Output);
}

/** What the cell shows of an earlier execution goes. */
function insert(cell: CellModel, output: Output, { count, keys }: Place): void {
  const order = (one: Output) => keys.indexOf(markOf(one)?.key ?? "");
  if (!outputsOf(cell).some((one) => order(one) >= 0)) {
    cell.outputs?.fromJSON([]);
    cell.trusted = true;
    cell.executionCount = count;
  }
  const next = outputsOf(cell).findIndex((one) => order(one) > order(output));
  if (next < 0) cell.outputs?.add(output);
  else cell.outputs?.fromJSON(cell.outputs.toJSON().toSpliced(next, 0, output));
}

/** A panel whose widgets are gone, or a status that will never change, says so. */
function declareEnded(cell: CellModel, unknownKeys: string[]): void {
  for (const [index, output] of outputsOf(cell).entries()) {
    const isPanel = WIDGET in (output.data ?? {});
    const mark = markOf(output);
    if (!mark || !unknownKeys.includes(mark.key) || !(isPanel || mark.unfinished)) continue;
    const printed = isPanel ? "" : `${output.data?.["text/plain"]}\n`;
    cell.outputs?.set(index, { output_type: "display_data", data: { "text/plain": printed + ENDED }, metadata: {} });
  }
}

async function askForOutputs(kernel: Kernel, cells: CellModel[]): Promise<void> {
  const marks = cells.flatMap(outputsOf).flatMap((output) => markOf(output) ?? []);
  if (!marks.length && !cells.some((cell) => cell.sharedModel.getSource().includes("%zeroscope"))) return;
  const words = marks.map(({ key, version }) => `${key}=${version}`).join(".");
  // A new kernel is left as it is, as its first cell may install another release.
  const unknown = (await hasImported(kernel, MODULE))
    ? (await call(kernel, MODULE, "restore", words)).split(".")
    : marks.map(({ key }) => key);
  for (const cell of cells) declareEnded(cell, unknown);
}

export function restoreLostOutputs(): void {
  forEachSession((session, panel) => {
    const cells = () => [...((panel as Document).model?.cells ?? [])];
    /** JupyterLab itself shows the outputs of the cells that this page has run. */
    const ranHere = new Set<string | undefined>();
    /** An output is put back once, so that it can be cleared. */
    const met = new Set<string>();
    const hear = (_: unknown, { msg: { header, metadata, content } }: { msg: Message }) => {
      if (header.msg_type === "execute_request") ranHere.add(metadata.cellId);
      const places = (content.transient as { "zeroscope-places"?: Place[] } | undefined)?.["zeroscope-places"];
      const output = { output_type: "display_data", data: content.data, metadata: content.metadata } as Output;
      const key = markOf(output)?.key;
      for (const place of places ?? []) {
        const cell = ranHere.has(place.cell) ? undefined : cells().find(({ id }) => id === place.cell);
        if (!cell || met.has(`${cell.id} ${key}`) || (panel as Document).model?.collaborative) continue;
        met.add(`${cell.id} ${key}`);
        if (!outputsOf(cell).some((one) => markOf(one)?.key === key)) insert(cell, output, place);
      }
    };
    let heard: Kernel | null | undefined;
    const listen = () => {
      heard?.anyMessage.disconnect(hear);
      heard = session.session?.kernel;
      heard?.anyMessage.connect(hear);
      // The kernel may be no Python, or end before it answers.
      if (heard) askForOutputs(heard, cells()).catch(() => undefined);
    };
    session.kernelChanged.connect(listen);
    listen();
  });
}
