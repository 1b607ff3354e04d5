// The timeline pane: its tools, the overview, the ruler and the lanes.
import { type Signal, useComputed, useSignal, useSignalEffect } from "@preact/signals";
import { useContext, useEffect, useRef } from "preact/hooks";
import type { Rank } from "../model/rank";
import { ViewerContext } from "../panes/context";
import { Prose } from "../panes/controls/Prose";
import { scrollIntoViewport, useViewport } from "../panes/viewport";
import { paintRows, paintRuler } from "./canvases";
import { handleWheel, trackPointer } from "./gestures";
import { type Hit, hitTest } from "./hitTest";
import { Labels } from "./Labels";
import { Legend } from "./Legend";
import { placeMarks } from "./marks";
import { Overview } from "./Overview";
import { Painter } from "./painter";
import { readPalette } from "./palette";
import { layOut, type Row, stickyRows, visibleRows } from "./rows";
import { Scale } from "./scale";

const RULER_HEIGHT = 22;

type Tip = Hit & { x: number; y: number };

function Tooltip({ tip: { value: tip }, pane }: { tip: Signal<Tip | null>; pane: HTMLElement | null }) {
  if (!tip || !pane) return null;
  const { left, top, width, height } = pane.getBoundingClientRect();
  const [x, y] = [tip.x - left, tip.y - top];
  const across = x < width - 380 ? { left: `${x + 14}px` } : { right: `${width - x + 14}px` };
  const down = y < height - 90 ? { top: `${y + 14}px` } : { bottom: `${height - y + 10}px` };
  return (
    <div class="tooltip" role="tooltip" style={{ ...across, ...down }}>
      <Prose text={tip.text} />
      <div class="soft">
        <Prose text={tip.detail} />
      </div>
    </div>
  );
}

export function Timeline() {
  const { store, dark } = useContext(ViewerContext);
  const pane = useRef<HTMLElement>(null);
  const scroller = useRef<HTMLDivElement>(null);
  const plot = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const ruler = useRef<HTMLCanvasElement>(null);
  const viewport = useViewport(scroller);
  const plotViewport = useViewport(plot);
  const tip = useSignal<Tip | null>(null);
  const layout = useComputed(() => layOut(store));
  const rows = useComputed(() => visibleRows(layout.value, viewport.value.top, viewport.value.height));
  const scale = useComputed(() => new Scale(store.axis.value, store.view.value, plotViewport.value.width));
  const marks = useComputed(() => placeMarks(store, scale.value, rows.value));

  // This runs at most once a frame, however often its signals change.
  useSignalEffect(() => {
    void dark.value;
    if (!scale.value.width || !canvas.current || !ruler.current) return;
    const palette = readPalette(canvas.current);
    paintRuler(new Painter(ruler.current, scale.value, RULER_HEIGHT, palette), store);
    paintRows(new Painter(canvas.current, scale.value, viewport.value.height, palette), store, rows.value, marks.value);
    canvas.current.dataset.painted = "";
  });

  const { height } = viewport.value;
  const revealRequests = store.revealRequests.value;
  useEffect(() => {
    const all = layout.peek().rows;
    const own = (row: Row) => row.rank === store.rank.peek();
    const index = revealRequests
      ? all.findIndex((row) => own(row) && row.node?.key === store.selection.peek()?.key)
      : -1;
    if (index < 0 || !height) return;
    const covered = stickyRows(layout.peek(), index, height).reduce((sum, row) => sum + row.height, 0);
    scrollIntoViewport(scroller.current, all[index].y, all[index].height, covered);
  }, [revealRequests, height, layout, store]);

  const hitUnder = (event: PointerEvent) => {
    const row = rows.value.findLast(({ y, height }) => event.offsetY >= y && event.offsetY < y + height);
    return { row, hit: row ? hitTest(store.trace, scale.value, row, marks.value.get(row) ?? [], event.offsetX) : null };
  };
  const moveCursorTo = (rank: Rank | undefined, pixel: number) =>
    rank && store.moveTo({ rank: rank.number, position: store.axis.value.nearest(rank, scale.value.x(pixel)) });
  const onPointerDown = (event: PointerEvent) => {
    const [from, to] = store.view.value;
    const { perPixel } = scale.value;
    const { row, hit } = hitUnder(event);
    const pixel = event.offsetX;
    tip.value = null;
    const click = () => {
      const moment = hit?.moment;
      const reachable = moment && store.axis.value.at(store.trace.rank(moment.rank) as Rank, moment.position) >= from;
      if (hit?.finding !== undefined && hit.finding >= 0 && hit.finding !== store.findingIndex.value)
        store.selectFinding(hit.finding);
      else if (reachable && (row?.kind !== "head" || hit.finding !== undefined)) store.jump(moment);
      else moveCursorTo(row?.rank, pixel);
      if (row?.node && !row.node.foldedBlocks) store.select(row.node);
    };
    trackPointer(event, (_, moved) => store.setView(from - moved * perPixel, to - moved * perPixel), click);
  };
  const onPointerMove = (event: PointerEvent) => {
    const { hit } = hitUnder(event);
    tip.value = hit && !event.buttons ? { ...hit, x: event.clientX, y: event.clientY } : null;
  };
  const onWheel = (event: WheelEvent) => {
    tip.value = null;
    handleWheel(store, event);
  };
  const onRulerDown = (event: PointerEvent) => {
    moveCursorTo(store.rank.value, event.offsetX);
    trackPointer(event, (pixel) => moveCursorTo(store.rank.value, pixel));
  };
  const width = { width: `${plotViewport.value.width}px` };

  return (
    <section class="timeline" ref={pane} aria-label="Timeline">
      <div class="scales">
        <span class="soft">whole run</span>
        <Overview />
        <span class="soft">{store.mode.value === "order" ? "event number" : "time"}</span>
        <canvas class="ruler" ref={ruler} style={width} onPointerDown={onRulerDown} onWheel={onWheel} />
      </div>
      <div class="lanes" ref={scroller}>
        <div style={{ height: `${layout.value.height}px`, minHeight: "100%" }}>
          <div class="sight" style={{ height: `${height}px` }}>
            <Labels rows={rows.value} />
            <div class="plot" ref={plot}>
              <canvas
                ref={canvas}
                role="img"
                aria-label="What each rank did. The Events tab tells the same in words."
                onPointerDown={onPointerDown}
                onPointerMove={onPointerMove}
                onPointerLeave={() => (tip.value = null)}
                onWheel={onWheel}
              />
            </div>
          </div>
        </div>
      </div>
      <Legend />
      <Tooltip tip={tip} pane={pane.current} />
    </section>
  );
}
