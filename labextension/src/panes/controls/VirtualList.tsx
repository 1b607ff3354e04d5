// A scrolling list of equally tall rows that builds only those in view.
import type { ComponentChildren } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { scrollIntoViewport, useViewport } from "../viewport";

interface Props {
  count: number;
  height: number;
  row: (index: number) => ComponentChildren;
  /** The row to keep in view, or -1. It is scrolled to again whenever `scrollKey` changes. */
  current: number;
  scrollKey?: unknown;
  /** For the scrolling element. */
  attributes: Record<string, unknown>;
}

export function VirtualList({ count, height, row, current, scrollKey, attributes }: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  const viewport = useViewport(scroller).value;
  const wanted = useRef(current);
  wanted.current = current;
  const trigger = scrollKey ?? current;
  useEffect(() => {
    void trigger;
    if (wanted.current >= 0 && viewport.height) scrollIntoViewport(scroller.current, wanted.current * height, height);
  }, [trigger, height, viewport.height]);
  const first = Math.max(Math.floor(viewport.top / height) - 4, 0);
  const length = Math.max(Math.min(Math.ceil(viewport.height / height) + 9, count - first), 0);
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it
    <div tabIndex={0} {...attributes} class={`list ${attributes.class}`} ref={scroller}>
      <div style={{ height: `${count * height}px`, paddingTop: `${first * height}px`, "--row": `${height}px` }}>
        {Array.from({ length }, (_, at) => row(first + at))}
      </div>
    </div>
  );
}
