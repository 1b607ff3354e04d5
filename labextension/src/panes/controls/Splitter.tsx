// The edge between two panes, which the pointer or the arrow keys move. A double click puts it back.
import type { Signal } from "@preact/signals";
import { clamp } from "../../model/numeric";

const KEY_PIXELS = 24;
const SMALLEST = 60;

interface Props {
  /** Of the pane before it, whose size it sets. */
  name: string;
  /** In pixels; null leaves it to the style sheet. */
  size: Signal<number | null>;
  /** It stands between two columns. */
  upright?: boolean;
  /** No pane comes after it, so there is no limit. */
  last?: boolean;
}

export function Splitter({ name, size, upright, last }: Props) {
  const extent = (element: Element | null) => element?.getBoundingClientRect()[upright ? "width" : "height"] ?? 0;
  const resizer = (edge: Element) => {
    const before = extent(edge.previousElementSibling);
    const most = last ? Infinity : before + extent(edge.nextElementSibling) - SMALLEST;
    return (by: number) => (size.value = clamp(before + by, SMALLEST, most));
  };
  const onPointerDown = (down: PointerEvent) => {
    const edge = down.currentTarget as HTMLElement;
    const resize = resizer(edge);
    edge.setPointerCapture(down.pointerId);
    edge.onpointermove = (now) => resize(upright ? now.clientX - down.clientX : now.clientY - down.clientY);
    edge.onlostpointercapture = () => (edge.onpointermove = null);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const at = (upright ? ["ArrowLeft", "ArrowRight"] : ["ArrowUp", "ArrowDown"]).indexOf(event.key);
    if (at < 0) return;
    event.preventDefault();
    event.stopPropagation();
    resizer(event.currentTarget as Element)(at ? KEY_PIXELS : -KEY_PIXELS);
  };
  return (
    <hr
      class="splitter"
      tabIndex={0}
      aria-label={`Resize ${name}`}
      aria-orientation={upright ? "vertical" : "horizontal"}
      aria-valuenow={size.value ?? undefined}
      onPointerDown={onPointerDown}
      onKeyDown={onKeyDown}
      onDblClick={() => (size.value = null)}
    />
  );
}

/** The style of the pane before a splitter. */
export function sized({ value }: Signal<number | null>) {
  return value === null ? undefined : { flex: `0 1 ${value}px`, maxHeight: "none" };
}
