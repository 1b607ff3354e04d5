// Puts the panes together, in a box that fits the window: the findings beside the run, or above it.
import { useContext, useRef } from "preact/hooks";
import { contentsText } from "../model/text/formatting";
import type { Tab } from "../store";
import { Timeline } from "../timeline/Timeline";
import { ViewerContext } from "./context";
import { Icon } from "./controls/Icon";
import { Splitter, sized } from "./controls/Splitter";
import { Findings } from "./findings/Findings";
import { Header } from "./Header";
import { handleKey, keepFocus } from "./keys";
import { Stepper } from "./Stepper";
import { Tabs } from "./Tabs";
import { TreePane } from "./TreePane";
import { useViewport } from "./viewport";

/** The least width at which two panes stand side by side. */
const TWO_COLUMNS = 820;
const TREE_BESIDE_FIGURES = 1400;
/** These cannot be read a few rows at a time, so they take room from the timeline. */
const TALL_TABS = new Set<Tab>(["charts", "memory"]);

function RunPanes() {
  const { store, sizes } = useContext(ViewerContext);
  const element = useRef<HTMLDivElement>(null);
  const isTall = TALL_TABS.has(store.tab.value);
  const roomForTree = useViewport(element).value.width >= (isTall ? TREE_BESIDE_FIGURES : TWO_COLUMNS);
  return (
    <div class={isTall ? "run-panes tall-tab" : "run-panes"} ref={element}>
      <div class="upper" style={sized(sizes.timeline)}>
        <Stepper />
        <Timeline />
      </div>
      <Splitter name="the timeline" size={sizes.timeline} />
      <div class="lower">
        {roomForTree && <TreePane />}
        {roomForTree && <Splitter name="the tree" size={sizes.tree} upright />}
        <Tabs withTree={!roomForTree} />
      </div>
    </div>
  );
}

export function App() {
  const { store, host, sizes, showNewer } = useContext(ViewerContext);
  const element = useRef<HTMLElement>(null);
  const wide = useViewport(element).value.width >= TWO_COLUMNS;
  const hasProblems = store.trace.findings.some((finding) => finding.severity !== "note");
  // A dry run always has much to say, which above the run would leave its figures no height.
  const beside = wide && (hasProblems || store.trace.hasMemoryTable);
  const { report, findingsBeside, findingsAbove } = sizes;
  const findingsSize = beside ? findingsBeside : findingsAbove;
  return (
    <>
      <section
        class={`app${beside ? " beside" : ""}${hasProblems || beside ? "" : " clean"}`}
        style={report.value === null ? undefined : { height: `${report.value}px` }}
        ref={element}
        aria-label="zeroscope"
        // biome-ignore lint/a11y/noNoninteractiveTabindex: the viewer as a whole takes the stepping keys
        tabIndex={0}
        onKeyDown={(event) => handleKey(store, event)}
        onFocusIn={keepFocus}
      >
        <Header />
        {showNewer.value && (
          <p class="banner warning" role="status">
            <Icon name="warning" />
            <span>The cell has run again since this report.</span>
            <button type="button" class="link" onClick={showNewer.value}>
              Show the new report
            </button>
          </p>
        )}
        <div class="body">
          <Findings style={sized(findingsSize)} />
          <Splitter name="the findings" size={findingsSize} upright={beside} />
          <RunPanes />
        </div>
        {host.fill && <footer class="soft">{contentsText(store.trace.document)}</footer>}
      </section>
      {!host.fill && <Splitter name="the report" size={report} last />}
    </>
  );
}
