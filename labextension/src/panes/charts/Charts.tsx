// The Charts tab: a choice of figures, and the one chosen.
import { useSignal } from "@preact/signals";
import { useStore } from "../context";
import { Chart } from "./Chart";
import { CHARTS, MEMORY_CHARTS } from "./figures";

export function Charts() {
  const charts = { ...(useStore().trace.document.verdict.memory && MEMORY_CHARTS), ...CHARTS };
  const name = useSignal(Object.keys(charts)[0]);
  return (
    <div class="charts">
      <div class="choices">
        {Object.entries(charts).map(([key, { title }]) => (
          <button type="button" key={key} aria-pressed={name.value === key} onClick={() => (name.value = key)}>
            {title}
          </button>
        ))}
      </div>
      <Chart key={name.value} {...charts[name.value]} />
    </div>
  );
}
