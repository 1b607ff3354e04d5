// The Source tab: the source at the cursor, beside the stack and the shapes of the tensors that the event saw.
import { useSignal } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { counted, fileText, shapeText } from "../../model/text/formatting";
import type { Store } from "../../store";
import { type Frame, Kind } from "../../trace/schema";
import { useStore } from "../context";
import { VirtualList } from "../controls/VirtualList";
import { Code, expressionSpan } from "./Code";
import { SourceLink } from "./SourceLink";

function shapesAt({ rank: { value: rank }, cursor, trace }: Store): [string, number[][]][] {
  if (!rank) return [];
  const { position } = cursor.value;
  const detail = rank.detail(position);
  const id = rank.weightAt(position);
  const found: [string, (number[] | undefined)[]][] = [];
  if (detail.type === "Call") {
    const entering = rank.events.kind[position] === Kind.ENTER;
    found.push([detail.backward ? "gradients" : entering ? "inputs" : "outputs", detail.shapes]);
  }
  if (detail.type === "Use") found.push(["saw", [detail.seen]], ["operands", detail.operands]);
  if (detail.type === "Collective" && detail.numel > 0) found.push(["sends", [[detail.numel]]]);
  if (id >= 0) found.push(["weight", [rank.shapeOf(id)]]);
  if (trace.document.parameters[id]?.shards > 1) found.push(["shard", [rank.shards.get(id)?.shape]]);
  return found.filter(([, shapes]) => shapes[0]) as [string, number[][]][];
}

function Stack({ frames, current }: { frames: Frame[]; current: Frame | undefined }) {
  const store = useStore();
  const showAll = useSignal(false);
  const shown = frames.toReversed().filter((frame, at) => showAll.value || frame.user || !at);
  return (
    <div class="stack">
      {shown.map((frame, at) => (
        <button
          type="button"
          key={at}
          class={frame.user ? "" : "soft"}
          aria-pressed={frame.file === current?.file && frame.line === current.line}
          title={`${frame.file}:${frame.line}`}
          onClick={() => (store.pickedFrame.value = frame)}
        >
          <code>
            <bdi>{frame.function || "?"}</bdi>
          </code>
          <span class="soft">
            {fileText(frame.file).split("/").at(-1)}:{frame.line}
          </span>
        </button>
      ))}
      {shown.length < frames.length && (
        <button type="button" class="link" onClick={() => (showAll.value = true)}>
          {counted(frames.length - shown.length, "library frame")}
        </button>
      )}
    </div>
  );
}

/** Scrolls sideways, but only when the marked expression would otherwise be mostly cut off. */
function keepMarkVisible(row: HTMLElement | null) {
  const observer = new ResizeObserver(() => {
    const [list, mark] = [row?.closest(".list"), row?.querySelector("mark")];
    if (!list || !mark) return;
    const origin = list.getBoundingClientRect().left - list.scrollLeft;
    const { left, right } = mark.getBoundingClientRect();
    const width = list.clientWidth;
    list.scrollLeft = left - origin > width * 0.7 ? Math.min(right + 12 - width, left - width * 0.4) - origin : 0;
  });
  queueMicrotask(() => {
    const list = row?.closest(".list");
    if (list) observer.observe(list);
  });
  return () => observer.disconnect();
}

function Listing({ frame }: { frame: Frame }) {
  const store = useStore();
  const source = store.trace.document.sources.get(frame.file);
  const lines = useMemo(() => source?.replace(/\n$/, "").split("\n") ?? [], [source]);
  const whole = frame.line >= 1 && frame.line <= lines.length;
  const finding = store.finding.value;
  const atSite = finding?.site?.file === frame.file && finding.site.line === frame.line;
  if (!whole && !frame.text) return <p class="empty">This trace does not hold that source.</p>;
  const line = (index: number) => {
    const number = whole ? index + 1 : frame.line;
    const here = number === frame.line;
    return (
      <div
        key={here ? `${number} ${frame.column}` : number}
        class={here ? "line here" : "line"}
        data-line={number}
        ref={here ? keepMarkVisible : undefined}
      >
        <span>
          {here && frame.text ? <Code text={frame.text} span={expressionSpan(frame)} /> : <Code text={lines[index]} />}
        </span>
      </div>
    );
  };
  const attributes = { class: "code", "aria-label": "Source", "data-severity": atSite ? finding.severity : undefined };
  return (
    <VirtualList
      count={whole ? lines.length : 1}
      height={19}
      row={line}
      current={whole ? frame.line - 1 : 0}
      scrollKey={frame}
      attributes={attributes}
    />
  );
}

export function Source() {
  const store = useStore();
  const frame = store.frame.value;
  const { frames, exact } = store.stack.value;
  const shapes = shapesAt(store);
  return (
    <div class="source">
      <div class="listing">
        {frame ? (
          <>
            <header>
              <SourceLink frame={frame} named />
              {!exact && !store.pickedFrame.value && <span class="soft"> · the last line known before this event</span>}
            </header>
            <Listing frame={frame} />
          </>
        ) : (
          <p class="empty">No line is known for this event.</p>
        )}
      </div>
      <aside>
        {shapes.length > 0 && <h3>Shapes</h3>}
        <dl class="shapes">
          {shapes.map(([name, list]) => (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{list.map(shapeText).join(" ")}</dd>
            </div>
          ))}
        </dl>
        {frames.length > 0 && <h3>Stack</h3>}
        <Stack frames={frames} current={frame} />
      </aside>
    </div>
  );
}
