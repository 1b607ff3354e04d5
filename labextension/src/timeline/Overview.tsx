// The strip that shows the whole run, with the part in view as a window that can be dragged or drawn anew.
import { useSignalEffect } from "@preact/signals";
import { useContext, useRef } from "preact/hooks";
import { Around } from "../panes/context";
import { useViewport } from "../panes/viewport";
import { paintOverview } from "./canvases";
import { follow } from "./gestures";
import { Brush } from "./painter";
import { readPalette } from "./palette";
import { Scale } from "./scale";

export function Overview() {
  const { store, dark } = useContext(Around);
  const strip = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const viewport = useViewport(strip);
  const whole = () => new Scale(store.axis.value, [store.axis.value.start, store.axis.value.end], viewport.value.width);

  useSignalEffect(() => {
    void dark.value;
    const { width, height } = viewport.value;
    if (width && canvas.current)
      paintOverview(new Brush(canvas.current, whole(), height, readPalette(canvas.current)), store);
  });

  const scale = whole();
  const [from, to] = store.view.value;
  const [left, right] = [scale.pixel(from), scale.pixel(to)];
  const press = (event: PointerEvent) => {
    const start = event.clientX - (strip.current as HTMLElement).getBoundingClientRect().left;
    const inside = start >= left - 3 && start <= right + 3 && right - left < scale.width - 2;
    const drag = (pixel: number, moved: number) =>
      inside
        ? store.look(from + moved * scale.perPixel, to + moved * scale.perPixel)
        : store.look(scale.x(Math.min(start, pixel)), scale.x(Math.max(start, pixel)));
    follow(event, drag, () => store.look(scale.x(start) - (to - from) / 2, scale.x(start) + (to - from) / 2));
  };
  return (
    <div class="overview" ref={strip} onPointerDown={press} title="The whole run. Drag the window, or draw a new one.">
      <canvas ref={canvas} />
      <div class="window" style={{ left: `${left}px`, width: `${right - left}px` }} />
      <div class="needle" style={{ left: `${scale.pixel(store.x.value)}px` }} />
    </div>
  );
}
