// What the search for a patch is running now, for how long it has run, and the button that cancels it.
import { useSignal } from "@preact/signals";
import { useContext, useEffect } from "preact/hooks";
import { ViewerContext } from "../context";
import { Prose } from "../controls/Prose";

export function SearchStage() {
  const { store, host } = useContext(ViewerContext);
  const runId = store.trace.document.about.run_id;
  const text = useSignal("");
  const cancelled = useSignal(false);
  useEffect(() => host.searches?.follow(runId, (told) => (text.value = told)), [host, runId, text]);
  const [stage, ranks] = text.value.split("\n");
  const cancel = () => {
    cancelled.value = true;
    host.searches?.cancel();
  };
  return (
    <div class="search-stage">
      <button type="button" class="action" disabled={!stage || cancelled.value} onClick={cancel}>
        Cancel
      </button>
      <div>
        <Prose text={cancelled.value ? "Ending the search…" : stage || "Waiting for the kernel…"} />
        <div class="soft">{ranks || "\u00a0"}</div>
      </div>
    </div>
  );
}
