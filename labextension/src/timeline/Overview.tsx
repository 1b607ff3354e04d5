// The strip that shows the whole run, with the part in view as a window that can be dragged or drawn anew.
import { useSignalEffect } from "@preact/signals";
import { useContext, useRef } from "preact/hooks";
import { ViewerContext } from "../panes/context";
import { useViewport } from "../panes/viewport";
import { paintOverview } from "./canvases";
import { trackPointer } from "./gestures";
import { Painter } from "./painter";
import { readPalette } from "./palette";
import { Scale } from "./scale";

export function Overview() {
  const { store, dark } = useContext(ViewerContext);
  const strip = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const viewport = useViewport(strip);
  const wholeRunScale = () =>
    new Scale(store.axis.value, [store.axis.value.start, store.axis.value.end], viewport.value.width);

  useSignalEffect(() => {
    void dark.value;
    const { width, height } = viewport.value;
    if (width && canvas.current)
      paintOverview(new Painter(canvas.current, wholeRunScale(), height, readPalette(canvas.current)), store);
  });

  const scale = wholeRunScale();
  const [from, to] = store.view.value;
  const [left, right] = [scale.pixel(from), scale.pixel(to)];
  const onPointerDown = (event: PointerEvent) => {
    const start = event.clientX - (strip.current as HTMLElement).getBoundingClientRect().left;
    const inside = start >= left - 3 && start <= right + 3 && right - left < scale.width - 2;
    const drag = (pixel: number, moved: number) =>
      inside
        ? store.setView(from + moved * scale.perPixel, to + moved * scale.perPixel)
        : store.setView(scale.x(Math.min(start, pixel)), scale.x(Math.max(start, pixel)));
    trackPointer(event, drag, () => store.setView(scale.x(start) - (to - from) / 2, scale.x(start) + (to - from) / 2));
  };
  return (
    <div
      class="overview"
      ref={strip}
      onPointerDown={onPointerDown}
      title="The whole run. Drag the window, or draw a new one."
    >
      <canvas ref={canvas} />
      <div class="window" style={{ left: `${left}px`, width: `${right - left}px` }} />
      <div class="needle" style={{ left: `${scale.pixel(store.cursorX.value)}px` }} />
    </div>
  );
}
