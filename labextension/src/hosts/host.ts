// What differs between the places in which the viewer is mounted.
import type { Bytes } from "../trace/bytes";
import type { Patch } from "../trace/schema";
import type { Report } from "./notebook";

export interface FoundFix {
  patch: Patch;
  sources: { file: string; before: string; after: string }[];
  /** Those of the sources that are no cells hold the patch now. */
  filesAreWritten: boolean;
}

/** A cell or a file that a patch changes, as it is now. */
export interface PatchTarget {
  file: string;
  /** `edited` has changed since it ran, but elsewhere than the patch; `conflict` has changed under it, or is gone. */
  state: "unpatched" | "edited" | "conflict" | "patched";
  /** It is the cell that shows the report. */
  isOwn: boolean;
}

export interface Fixes {
  /** The report is in an open notebook. */
  available(): boolean;
  find(runId: string): Promise<FoundFix>;
  targetsOf(report: Report, found: FoundFix): PatchTarget[];
  /** To the targets that do not have it yet. */
  apply(report: Report, runId: string, found: FoundFix): Promise<void>;
  takeBack(report: Report, found: FoundFix): Promise<void>;
  /** Calls `listener` at each edit of the notebook, until the function that it gives is called. */
  onEdit(listener: () => void): () => void;
}

export interface Searches {
  /** Tells of the stages of the search for this run's patch, until the function that it gives is called. */
  follow(runId: string, onStage: (text: string) => void): () => void;
  /** Only for a search that has told of a stage: before that, the kernel may be running a cell. */
  cancel(): void;
}

export interface Host {
  /** It fills its element, as a page or a document tab does, rather than take the height that it needs. */
  fill: boolean;
  /** Opens the same report as a tab of the application. */
  openTab?: () => void;
  /** The source of plotly.js. */
  plotly?: () => Promise<string>;
  /** Has Python write a report on this trace file. */
  report?: (format: string, file: Bytes) => Promise<string>;
  /** Has the notebook's kernel find a patch, and applies it to the cells. */
  fixes?: Fixes;
  searches?: Searches;
  /** The whole trace file, given the packed excerpt that an output holds, if a kernel still has it. */
  whole?: (excerpt: string) => Promise<Bytes | undefined>;
}
