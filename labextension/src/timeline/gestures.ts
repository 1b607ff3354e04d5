// Pointer and wheel gestures on the timeline.
import type { Store } from "../store";

type Drag = (pixel: number, moved: number) => void;

/** Follows the pointer until it is lifted. `click` runs in place of `drag` if it hardly moved. */
export function trackPointer(down: PointerEvent, drag: Drag, click?: () => void): void {
  if (down.button !== 0) return;
  const element = down.currentTarget as HTMLElement;
  const { left } = element.getBoundingClientRect();
  const stop = new AbortController();
  let dragging = false;
  element.setPointerCapture(down.pointerId);
  const on = (name: "pointermove" | "pointerup" | "lostpointercapture", listener: (event: PointerEvent) => void) =>
    element.addEventListener(name, listener, { signal: stop.signal });
  on("pointermove", ({ clientX }) => {
    dragging ||= Math.abs(clientX - down.clientX) > 3;
    if (dragging) drag(clientX - left, clientX - down.clientX);
  });
  on("pointerup", () => !dragging && click?.());
  on("lostpointercapture", () => stop.abort());
}

/** The plain wheel is left to scroll the rows and the page. A pinch arrives as a wheel with Ctrl held. */
export function handleWheel(store: Store, event: WheelEvent): void {
  const { left, width } = (event.currentTarget as HTMLElement).getBoundingClientRect();
  const [from, to] = store.view.value;
  const unit = event.deltaMode ? 20 : 1;
  const sideways = event.shiftKey ? event.deltaX + event.deltaY : event.deltaX;
  if (event.ctrlKey || event.metaKey) {
    const turn = Math.max(-50, Math.min(50, event.deltaY * unit));
    store.zoom(Math.exp(turn / 120), from + ((event.clientX - left) / width) * (to - from));
  } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) store.pan((sideways * unit) / width);
  else return;
  event.preventDefault();
}
