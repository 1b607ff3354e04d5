// The buttons that step through the run, and the sentence that describes the event at the cursor.
import { useSignalEffect } from "@preact/signals";
import type { StepUnit } from "../model/stepping";
import { differenceText } from "../model/text/difference";
import { durationText, numberText, phaseText } from "../model/text/formatting";
import { ViewControls } from "../timeline/ViewControls";
import { Kind } from "../trace/schema";
import { useStore } from "./context";
import { IconButton } from "./controls/Icon";
import { Prose } from "./controls/Prose";

const MILLISECONDS_PER_STEP: Record<StepUnit, number> = { event: 350, module: 500, step: 900, finding: 2500 };

export function Stepper() {
  const store = useStore();
  const { stepUnit, playing, trace } = store;
  const rank = store.rank.value;
  const { position } = store.cursor.value;

  useSignalEffect(() => {
    if (!playing.value) return;
    const timer = setInterval(
      () => (playing.value = store.step(stepUnit.value, 1)),
      MILLISECONDS_PER_STEP[stepUnit.value],
    );
    return () => clearInterval(timer);
  });

  if (!rank) return <div class="bar soft">No rank recorded an event.</div>;
  const { step, phase } = rank.stepAt(position);
  const stepUnits: StepUnit[] = ["event", "module", "step", ...(trace.findings.length ? ["finding" as const] : [])];
  // A difference is found between two events, and the one before it is seldom about the same thing. A use is its cause.
  const difference = rank.events.kind[position] !== Kind.USE && store.differenceAtCursor.value;
  const sentence = difference ? `Δ ${differenceText(difference)}` : trace.tell(rank, position);
  return (
    <section class="stepper" aria-label="Step through the run">
      <div class="controls">
        <span class="group">
          <IconButton name="back" label={`Previous ${stepUnit.value}`} onClick={() => store.step(stepUnit.value, -1)} />
          <IconButton
            name={playing.value ? "pause" : "play"}
            label={playing.value ? "Pause" : "Play"}
            onClick={() => (playing.value = !playing.value)}
          />
          <IconButton name="forth" label={`Next ${stepUnit.value}`} onClick={() => store.step(stepUnit.value, 1)} />
        </span>
        <select
          aria-label="Step by"
          value={stepUnit.value}
          onChange={(event) => (stepUnit.value = event.currentTarget.value as StepUnit)}
        >
          {stepUnits.map((one) => (
            <option key={one} value={one}>
              by {one}
            </option>
          ))}
        </select>
        <select
          aria-label="Rank"
          value={rank.number}
          onChange={(event) => store.switchRank(trace.rank(Number(event.currentTarget.value)))}
        >
          {trace.ranks.map(({ number, count }) => (
            <option key={number} value={number} disabled={!count}>
              rank {number}
            </option>
          ))}
        </select>
      </div>
      <ViewControls />
      <div class="now">
        <p class="sentence" aria-live={playing.value ? "off" : "polite"} title={sentence.replaceAll("`", "")}>
          <Prose text={sentence} />
        </p>
        <div class="position soft">
          <span>{phase === "setup" ? "setup" : `step ${step} · ${phaseText(phase)}`}</span>
          <span>
            event {numberText(position)} · {durationText(rank.events.time[position])}
          </span>
        </div>
      </div>
    </section>
  );
}
