// Two lists: the events around the cursor in words, and what the program printed.
import { useSignal } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { counted, numberText, ranksText } from "../model/formatting";
import { useStore } from "./context";
import { Prose } from "./Prose";
import { List } from "./VirtualList";

/** Browsers cap the height of an element, so the list holds only this many events on each side of the cursor's. */
const REACH = 50_000;
// biome-ignore lint/suspicious/noControlCharactersInRegex: these are the terminal's escape sequences
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function EventList() {
  const store = useStore();
  const rank = store.rank.value;
  if (!rank) return <p class="empty">No rank recorded an event.</p>;
  const { position } = store.cursor.value;
  const first = Math.max(Math.floor(position / REACH) - 1, 0) * REACH;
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
  const count = Math.min(rank.count - first, 3 * REACH);
  return (
    <List
      count={count}
      height={22}
      row={row}
      current={position - first}
      attributes={{ class: "log", "aria-label": "Events" }}
    />
  );
}

export function Output() {
  const { output } = useStore().trace.document;
  const everything = useSignal(false);
  const all = everything.value;
  const lines = useMemo(() => output.filter((line) => all || !line.chatter), [output, all]);
  const row = (index: number) => (
    <div key={index} class={lines[index].chatter ? "soft" : ""}>
      <span class="soft">{ranksText(lines[index].ranks)}</span>
      <span>{lines[index].text.replace(ESCAPES, "").slice(0, 2000)}</span>
    </div>
  );
  return (
    <>
      {!lines.length && <p class="empty">This trace holds no output of the program's own.</p>}
      <List
        count={lines.length}
        height={19}
        row={row}
        current={-1}
        attributes={{ class: "log code", "aria-label": "Output" }}
      />
      {lines.length < output.length && (
        <button type="button" class="link more" onClick={() => (everything.value = true)}>
          Show {counted(output.length - lines.length, "line")} from libraries
        </button>
      )}
    </>
  );
}
