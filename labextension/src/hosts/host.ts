// What differs between the places in which the viewer is mounted.
import type { Bytes } from "../trace/bytes";
import type { Patch } from "../trace/schema";
import type { Report } from "./notebook";

export interface FoundFix {
  patch: Patch;
  sources: { file: string; before: string; after: string }[];
}

export interface Fixes {
  /** The report is in an open notebook. */
  available(): boolean;
  find(runId: string): Promise<FoundFix>;
  /** Gives a sentence on what to do next. */
  apply(report: Report, runId: string, found: FoundFix): Promise<string>;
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
