// A place in the source, as a link to its notebook cell where an open notebook has it, and otherwise to the Source tab.
import { useContext } from "preact/hooks";
import { fileText, isCell } from "../../model/text/formatting";
import type { Frame } from "../../trace/schema";
import { ViewerContext } from "../context";
import { Icon } from "../controls/Icon";

export function SourceLink({ frame, named }: { frame: Frame; named?: boolean }) {
  const { store, report } = useContext(ViewerContext);
  const inNotebook = window.zeroscopeNotebooks && isCell(frame.file) && report.document.sources.has(frame.file);
  const go = () => {
    store.pickedFrame.value = frame;
    if (!window.zeroscopeNotebooks?.reveal(report, frame)) store.showTab("source");
  };
  return (
    <span class="where">
      <button
        type="button"
        class="link"
        onClick={go}
        title={inNotebook ? "Go to this line in the notebook" : `Show the source of ${fileText(frame.file)}`}
      >
        <span class="file">
          <bdi>{fileText(frame.file)}</bdi>
        </span>
        {`, line ${frame.line}`}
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
