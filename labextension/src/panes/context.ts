// The Preact context that gives every component the store, the host, the payload and the theme.
import type { Signal } from "@preact/signals";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Host } from "../hosts/host";
import type { Store } from "../store";
import type { ViewerPayload } from "../trace/schema";

export interface ViewerContextValue {
  store: Store;
  host: Host;
  payload: ViewerPayload;
  dark: Signal<boolean>;
}

export const ViewerContext = createContext(null as unknown as ViewerContextValue);

export function useStore(): Store {
  return useContext(ViewerContext).store;
}
