// Puts the panes together.

import { contentsText } from "../model/formatting";
import type { Tab } from "../store";
import { Timeline } from "../timeline/Timeline";
import { Charts } from "./Charts";
import { useStore } from "./context";
import { EventList } from "./EventList";
import { Findings } from "./findings/Findings";
import { Source } from "./findings/Source";
import { Header } from "./Header";
import { handleKey } from "./keys";
import { Output } from "./Output";
import { RunPane } from "./RunPane";
import { Stepper } from "./Stepper";
import { TreePane } from "./TreePane";

const TABS = {
  source: ["Source", Source],
  events: ["Events", EventList],
  charts: ["Charts", Charts],
  output: ["Output", Output],
  run: ["Run", RunPane],
} as const satisfies Record<Tab, unknown>;

function Tabs() {
  const { tab } = useStore();
  const [title, Pane] = TABS[tab.value];
  return (
    <section class="tabs">
      <div class="bar" role="tablist">
        {Object.entries(TABS).map(([key, [name]]) => (
          <button
            type="button"
            key={key}
            role="tab"
            aria-selected={tab.value === key}
            onClick={() => (tab.value = key as Tab)}
          >
            {name}
          </button>
        ))}
      </div>
      <div class="panel" role="tabpanel" aria-label={title}>
        <Pane />
      </div>
    </section>
  );
}

export function App() {
  const store = useStore();
  const hasProblems = store.trace.findings.some((finding) => finding.severity !== "note");
  return (
    <section
      class={hasProblems ? "app" : "app clean"}
      aria-label="zeroscope"
      // biome-ignore lint/a11y/noNoninteractiveTabindex: the viewer as a whole takes the stepping keys
      tabIndex={0}
      onKeyDown={(event) => handleKey(store, event)}
    >
      <Header />
      <Findings />
      <Stepper />
      <Timeline />
      <TreePane />
      <Tabs />
      <footer class="soft">{contentsText(store.trace.document)}</footer>
    </section>
  );
}
