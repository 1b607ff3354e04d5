// What components share: the store, the host, and the size and scroll position of an element.
import { type Signal, useSignal } from "@preact/signals";
import { createContext, type RefObject } from "preact";
import { useContext, useLayoutEffect } from "preact/hooks";
import type { Host } from "../hosts/host";
import type { Store } from "../store";
import type { Envelope } from "../trace/schema";

export interface Surroundings {
  store: Store;
  host: Host;
  envelope: Envelope;
  dark: Signal<boolean>;
}

export const Around = createContext(null as unknown as Surroundings);

export function useStore(): Store {
  return useContext(Around).store;
}

export interface Viewport {
  width: number;
  height: number;
  top: number;
}

export function useViewport(ref: RefObject<HTMLElement | null>): Signal<Viewport> {
  const viewport = useSignal<Viewport>({ width: 0, height: 0, top: 0 });
  useLayoutEffect(() => {
    const element = ref.current as HTMLElement;
    const measure = () => {
      const now = { width: element.clientWidth, height: element.clientHeight, top: element.scrollTop };
      const { width, height, top } = viewport.peek();
      if (now.width !== width || now.height !== height || now.top !== top) viewport.value = now;
    };
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    element.addEventListener("scroll", measure, { passive: true });
    measure();
    return () => observer.disconnect();
  }, [ref, viewport]);
  return viewport;
}

/** Scrolls one element only: `scrollIntoView` would move the notebook around it too. */
export function bringIntoSight(element: HTMLElement | null, top: number, height: number, covered = 0): void {
  if (!element || (top >= element.scrollTop + covered && top + height <= element.scrollTop + element.clientHeight))
    return;
  element.scrollTop = top - covered - Math.round((element.clientHeight - covered - height) / 2 / height) * height;
}
