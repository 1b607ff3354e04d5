// What the JupyterLab extension does for any viewer on its page, be that a cell's output, a tab or a widget.
import type { Document, Frame } from "../trace/schema";

/** A viewer, as the extension knows it. */
export interface Report {
  element: HTMLElement;
  document: Pick<Document, "sources" | "verdict">;
}

export interface Notebooks {
  /** Selects a frame's line in its cell. False if no open notebook has that cell. */
  reveal(report: Report, frame: Frame): boolean;
  /** Marks the findings' lines in their cells, until the function that it gives is called. */
  mark(report: Report): () => void;
}

declare global {
  var zeroscopeNotebooks: Notebooks | undefined;
}
