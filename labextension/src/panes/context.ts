// The Preact context that gives every component the store, the host, the payload and the theme.
import { type Signal, signal } from "@preact/signals";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Host } from "../hosts/host";
import type { Report } from "../hosts/notebook";
import type { Store } from "../store";
import type { ViewerPayload } from "../trace/schema";

/** The sizes that the reader gave the panes, in pixels. */
export type Sizes = Record<"report" | "findingsBeside" | "findingsAbove" | "timeline" | "tree", Signal<number | null>>;

export function unsetSizes(): Sizes {
  const unset = () => signal<number | null>(null);
  return { report: unset(), findingsBeside: unset(), findingsAbove: unset(), timeline: unset(), tree: unset() };
}

export interface ViewerContextValue {
  store: Store;
  host: Host;
  report: Report;
  payload: ViewerPayload;
  dark: Signal<boolean>;
  sizes: Sizes;
  /** The viewer has been in the page. A notebook renders its saved outputs before that, when they are in no cell. */
  attached: Signal<boolean>;
  /** Shows the report that has taken this one's place, if there is one. */
  showNewer: Signal<(() => void) | null>;
}

export const ViewerContext = createContext(null as unknown as ViewerContextValue);

export function useStore(): Store {
  return useContext(ViewerContext).store;
}
