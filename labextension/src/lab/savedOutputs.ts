// Keeps a paused run's outputs up to date after the page or the tab was opened anew.
// JupyterLab finds an output to redraw by its display id, which it does not save. The kernel marks ours in their metadata.

import { forEachSession } from "./jupyter";

interface Content {
  data?: object;
  metadata?: { "zeroscope-output"?: { key: string; version: string } };
}
interface Outputs {
  length: number;
  get(index: number): Content;
  set(index: number, output: Content & { output_type: string }): void;
}
interface Document {
  model?: { cells?: Iterable<{ outputs?: Outputs }> } | null;
}

/** JupyterLab has had its turn by now, so an output of another version is one that it has lost track of. */
function redraw(panel: Document, { data, metadata }: Content): void {
  const mark = metadata?.["zeroscope-output"];
  if (!mark) return;
  for (const { outputs } of panel.model?.cells ?? []) {
    for (let index = 0; outputs && index < outputs.length; index++) {
      const own = outputs.get(index).metadata?.["zeroscope-output"];
      if (own?.key === mark.key && own.version !== mark.version) {
        outputs.set(index, { output_type: "display_data", data, metadata });
      }
    }
  }
}

export function redrawSavedOutputs(): void {
  forEachSession(({ iopubMessage }, panel) =>
    iopubMessage.connect((_, { content }) => redraw(panel as Document, content)),
  );
}
