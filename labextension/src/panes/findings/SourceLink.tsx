// A place in the source, as a link to its notebook cell where the host has one, and otherwise to the Source tab.

import { canReveal, revealCell } from "../../lab/reveal";
import { isCell, locationText } from "../../model/formatting";
import type { Frame } from "../../trace/schema";
import { useStore } from "../context";
import { Icon } from "../controls/Icon";

export function SourceLink({ frame, named }: { frame: Frame; named?: boolean }) {
  const store = useStore();
  const source = store.trace.document.sources.get(frame.file);
  const inNotebook = canReveal() && isCell(frame.file) && source !== undefined;
  const go = (event: MouseEvent) => {
    store.pickedFrame.value = frame;
    store.tab.value = "source";
    if (inNotebook) revealCell(event.currentTarget as Element, { source, line: frame.line, file: frame.file });
  };
  return (
    <span class="where">
      <button
        type="button"
        class="link"
        onClick={go}
        title={inNotebook ? "Go to this line in the notebook" : "Show the source"}
      >
        {locationText(frame)}
        {inNotebook && <Icon name="away" />}
      </button>
      {named && frame.function && frame.function !== "<module>" && (
        <span class="soft">
          {" "}
          in <code>{frame.function}</code>
        </span>
      )}
    </span>
  );
}
