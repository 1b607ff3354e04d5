// The Charts tab: a choice of figures, and the one chosen.
import { useSignal } from "@preact/signals";
import { Chart } from "./Chart";
import { CHARTS, type ChartName } from "./figures";

export function Charts() {
  const name = useSignal<ChartName>("resident");
  return (
    <div class="charts">
      <div class="choices">
        {Object.entries(CHARTS).map(([key, { title }]) => (
          <button
            type="button"
            key={key}
            aria-pressed={name.value === key}
            onClick={() => (name.value = key as ChartName)}
          >
            {title}
          </button>
        ))}
      </div>
      <Chart key={name.value} draw={CHARTS[name.value].draw} />
    </div>
  );
}
