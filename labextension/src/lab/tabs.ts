// Tells a report that was opened as a tab when its cell has a newer one.
import { originOf } from "./cells";

type Listener = (newer: HTMLElement, data: unknown) => void;

const tabs = new Map<HTMLElement, Listener>();

/** Until the function that it gives is called. */
export function followCell(tab: HTMLElement, listener: Listener): () => void {
  tabs.set(tab, listener);
  return () => tabs.delete(tab);
}

export function announce(report: HTMLElement, data: unknown): void {
  const { panel, own } = originOf(report);
  for (const [tab, listener] of own ? tabs : []) {
    if (originOf(tab).panel === panel && originOf(tab).own === own) listener(report, data);
  }
}
