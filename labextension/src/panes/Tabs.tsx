// The tabs below the timeline. Where the tree has no room for a pane of its own, it is the first of them.
import { useEffect, useRef } from "preact/hooks";
import { hasSamples } from "../model/samples";
import type { Tab } from "../store";
import { Charts } from "./charts/Charts";
import { useStore } from "./context";
import { EventList } from "./EventList";
import { Source } from "./findings/Source";
import { MemoryPane } from "./MemoryPane";
import { Output } from "./Output";
import { RunPane } from "./RunPane";
import { Samples } from "./Samples";
import { TreeRows, TreeTools } from "./TreePane";

const TABS = {
  modules: ["Modules", TreeRows],
  memory: ["Memory", MemoryPane],
  source: ["Source", Source],
  events: ["Events", EventList],
  charts: ["Charts", Charts],
  samples: ["Samples", Samples],
  output: ["Output", Output],
  run: ["Run", RunPane],
} as const satisfies Record<Tab, unknown>;

export function Tabs({ withTree }: { withTree: boolean }) {
  const { tab, tabRequests, trace } = useStore();
  const element = useRef<HTMLElement>(null);
  const requests = tabRequests.value;
  useEffect(() => {
    if (requests) element.current?.scrollIntoView({ block: "nearest" });
  }, [requests]);
  const offered = (Object.keys(TABS) as Tab[])
    .filter((key) => withTree || key !== "modules")
    .filter((key) => key !== "samples" || hasSamples(trace.document))
    .filter((key) => trace.hasMemoryTable || key !== "memory");
  const current = offered.includes(tab.value) ? tab.value : withTree ? "modules" : "source";
  const [title, Pane] = TABS[current];
  return (
    <section class="tabs" ref={element}>
      <div class="bar">
        <div role="tablist">
          {offered.map((key) => (
            <button
              type="button"
              key={key}
              role="tab"
              aria-selected={current === key}
              onClick={() => (tab.value = key)}
            >
              {TABS[key][0]}
            </button>
          ))}
        </div>
        {current === "modules" && <TreeTools />}
      </div>
      <div class="panel" role="tabpanel" aria-label={title}>
        <Pane />
      </div>
    </section>
  );
}
