// What came of `--rehearse`: each stage of the job with its result, what was made smaller, and what never ran.
import { counted } from "../../model/text/formatting";
import type { Check, Checklist, CheckResult } from "../../trace/schema";
import { useStore } from "../context";
import { Icon } from "../controls/Icon";
import { Prose } from "../controls/Prose";
import { SourceLink } from "./SourceLink";

const LOOKS = { passed: "clean", failed: "error", "not reached": "warning" } as const satisfies Record<
  CheckResult,
  unknown
>;

function Stage({ check: { stage, result, detail } }: { check: Check }) {
  const store = useStore();
  const look = Object.hasOwn(LOOKS, result) ? LOOKS[result] : "warning";
  const moment = store.trace.startOf(stage);
  return (
    <li class={look}>
      <button
        type="button"
        disabled={!moment}
        title={[result, detail.replaceAll("`", "")].filter(Boolean).join(": ")}
        aria-label={`${stage}: ${result}`}
        onClick={() => moment && store.jump(moment)}
      >
        <Icon name={look} />
        {stage}
      </button>
    </li>
  );
}

export function ChecklistBanner({ checklist }: { checklist: Checklist }) {
  const { checks, changes, never_ran, more_never_ran } = checklist;
  const missed = checks.filter((check) => check.result === "not reached");
  const lines = never_ran.length + more_never_ran;
  return (
    <div class="checklist">
      <ol aria-label="The stages of the rehearsal">
        {checks.map((check) => (
          <Stage key={check.stage} check={check} />
        ))}
      </ol>
      {missed.map(
        ({ stage, detail }) =>
          detail && (
            <p key={stage}>
              <b>{stage} not reached:</b> <Prose text={detail} />
            </p>
          ),
      )}
      {(changes.length > 0 || lines > 0) && (
        <details>
          <summary>
            {[changes.length && "What was made smaller", lines && `${counted(lines, "line")} never ran`]
              .filter(Boolean)
              .join(" · ")}
          </summary>
          {changes.map(([label, text]) => (
            <p key={label}>
              <b>{label}:</b> <Prose text={text} />
            </p>
          ))}
          {never_ran.map((frame) => (
            <p key={`${frame.file} ${frame.line}`}>
              <b>never ran:</b> <SourceLink frame={frame} /> <code>{frame.text.trim()}</code>
            </p>
          ))}
          {more_never_ran > 0 && <p>and {counted(more_never_ran, "more line")}</p>}
        </details>
      )}
    </div>
  );
}
