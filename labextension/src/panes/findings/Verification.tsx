// What came of `--verify`: the outcome, and a way to the first difference.
import type { Outcome, Verification } from "../../trace/schema";
import { useStore } from "../context";
import { Icon } from "../controls/Icon";
import { asSentence, Prose } from "../controls/Prose";

const OUTCOMES = {
  equal: ["Equal to", "clean"],
  different: ["Differs from", "error"],
  inconclusive: ["Not verified", "warning"],
} as const satisfies Record<Outcome, unknown>;

export function VerificationBanner({ verification: { outcome, against, summary } }: { verification: Verification }) {
  const store = useStore();
  const [label, look] = OUTCOMES[Object.hasOwn(OUTCOMES, outcome) ? outcome : "inconclusive"];
  const moment = store.trace.firstDifference;
  return (
    <p class={`banner verification ${look}`}>
      <Icon name={look} />
      <span>
        <b>{look === "warning" ? label : `${label} ${against}`}.</b> <Prose text={asSentence(summary)} />{" "}
        {moment && (
          <button
            type="button"
            class="stop"
            title="Move the cursor to this moment"
            aria-pressed={Boolean(store.differenceAtCursor.value)}
            onClick={() => store.showFirstDifference()}
          >
            <i>Δ</i>
            first difference
          </button>
        )}
      </span>
    </p>
  );
}
