// The Output tab: what the program printed.
import { useSignal } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { counted, ranksText } from "../model/text/formatting";
import { useStore } from "./context";
import { VirtualList } from "./controls/VirtualList";

// biome-ignore lint/suspicious/noControlCharactersInRegex: these are the terminal's escape sequences
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function Output() {
  const { output } = useStore().trace.document;
  const showAll = useSignal(false);
  const all = showAll.value;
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
      <VirtualList
        count={lines.length}
        height={19}
        row={row}
        current={-1}
        attributes={{ class: "log code", "aria-label": "Output" }}
      />
      {lines.length < output.length && (
        <button type="button" class="link more" onClick={() => (showAll.value = true)}>
          Show {counted(output.length - lines.length, "line")} from libraries
        </button>
      )}
    </>
  );
}
