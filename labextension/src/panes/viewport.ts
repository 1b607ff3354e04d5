// The size and scroll position of an element.
import { type Signal, useSignal } from "@preact/signals";
import type { RefObject } from "preact";
import { useLayoutEffect } from "preact/hooks";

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
export function scrollIntoViewport(element: HTMLElement | null, top: number, height: number, covered = 0): void {
  if (!element || (top >= element.scrollTop + covered && top + height <= element.scrollTop + element.clientHeight))
    return;
  element.scrollTop = top - covered - Math.round((element.clientHeight - covered - height) / 2 / height) * height;
}
