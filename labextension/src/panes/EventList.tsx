// The Events tab: the events around the cursor, each as a sentence.
import { numberText } from "../model/text/formatting";
import { useStore } from "./context";
import { Prose } from "./controls/Prose";
import { VirtualList } from "./controls/VirtualList";

/** Browsers cap the height of an element, so the list holds only this many events on each side of the cursor's. */
const EVENT_WINDOW = 50_000;

export function EventList() {
  const store = useStore();
  const rank = store.rank.value;
  if (!rank) return <p class="empty">No rank recorded an event.</p>;
  const { position } = store.cursor.value;
  const first = Math.max(Math.floor(position / EVENT_WINDOW) - 1, 0) * EVENT_WINDOW;
  const row = (index: number) => {
    const at = first + index;
    const sentence = store.trace.tell(rank, at);
    return (
      <button
        type="button"
        key={at}
        tabIndex={-1}
        aria-pressed={at === position}
        title={sentence}
        onClick={() => store.jump({ rank: rank.number, position: at })}
      >
        <span class="soft">{numberText(at)}</span>
        <span>
          <Prose text={sentence} />
        </span>
      </button>
    );
  };
  const count = Math.min(rank.count - first, 3 * EVENT_WINDOW);
  return (
    <VirtualList
      count={count}
      height={22}
      row={row}
      current={position - first}
      attributes={{ class: "log", "aria-label": "Events" }}
    />
  );
}
