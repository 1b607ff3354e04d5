// The first thing on show: what was not seen, then the findings, or what a clean run was checked for.
import { useSignal } from "@preact/signals";
import type { CSSProperties } from "preact";
import { useContext, useEffect, useRef } from "preact/hooks";
import { counted, numberText, ranksText } from "../../model/text/formatting";
import type { Finding } from "../../trace/schema";
import { useStore, ViewerContext } from "../context";
import { Icon } from "../controls/Icon";
import { Prose } from "../controls/Prose";
import { ChecklistBanner } from "./Checklist";
import { FindingCard } from "./FindingCard";
import { MemoryBanner } from "./MemoryBanner";
import { UnseenBanner } from "./Unseen";
import { VerificationBanner } from "./Verification";

const INITIALLY_LISTED = 4;
const PREVIOUS_TITLE_PIXELS = 24;

function scopeText({ ranks, step, times, repaired, model, title }: Finding, manyModels: boolean): string {
  const parts = [
    manyModels && model && !title.includes(model) && model,
    ranks.length && ranksText(ranks),
    step >= 0 && (times > 1 ? `${numberText(times)} times from step ${step}` : `step ${step}`),
  ];
  return [...parts, repaired && "repaired"].filter(Boolean).join(" · ");
}

function FindingEntry({ finding, index }: { finding: Finding; index: number }) {
  const store = useStore();
  const selected = store.findingIndex.value === index;
  const element = useRef<HTMLElement>(null);
  // A finding that is chosen from elsewhere comes to the top of its pane. The first stays below what was not seen.
  useEffect(() => {
    const [entry, pane] = [element.current, element.current?.parentElement];
    if (selected && entry && pane) pane.scrollTop = index ? entry.offsetTop - PREVIOUS_TITLE_PIXELS : 0;
  }, [selected, index]);
  return (
    <article class="finding" ref={element} data-severity={finding.severity}>
      <button
        type="button"
        class="title"
        aria-expanded={selected}
        onClick={() => store.selectFinding(selected && finding.severity === "note" ? -1 : index)}
      >
        <Icon name={finding.severity} />
        <span class="words">
          <Prose text={finding.title} />
        </span>
        <span class="scope">
          <span class="kind">
            {finding.severity}[{finding.kind}]
          </span>{" "}
          <span>{scopeText(finding, store.trace.tree.roots.filter((root) => root.to > root.from).length > 1)}</span>
        </span>
      </button>
      {selected && <FindingCard finding={finding} />}
    </article>
  );
}

function CleanSummary() {
  const { verdict, about } = useStore().trace.document;
  const whole = !verdict.unseen.length && about.ending === "finished" && about.verification?.outcome !== "different";
  return (
    <div class="checked">
      <h2>
        <Icon name={whole ? "clean" : "note"} />
        {verdict.stopped
          ? "Recording stopped early"
          : verdict.checked
            ? `No errors or warnings${whole ? "" : " in what was seen"}`
            : "Nothing was checked"}
      </h2>
      <ul>
        {verdict.watched.map((sentence) => (
          <li key={sentence}>
            <Icon name="check" />
            <span>
              <Prose text={sentence} />
            </span>
          </li>
        ))}
      </ul>
    </div>
  );
}

export function Findings({ style }: { style?: CSSProperties }) {
  const { store, payload } = useContext(ViewerContext);
  const { unseen, findings, ignored, memory, checklist } = store.trace.document.verdict;
  const { verification } = store.trace.document.about;
  const all = useSignal(findings.length <= INITIALLY_LISTED + 1);
  return (
    <section class="findings" aria-label="Findings" style={style}>
      {checklist && <ChecklistBanner checklist={checklist} />}
      {memory && <MemoryBanner memory={memory} />}
      {unseen.length > 0 && <UnseenBanner sentences={unseen} />}
      {payload.note && (
        <p class="banner note">
          <Icon name="note" />
          <span>
            <b>Part of the run:</b> <Prose text={payload.note} />
          </span>
        </p>
      )}
      {verification && <VerificationBanner verification={verification} />}
      {findings.every((finding) => finding.severity === "note") && <CleanSummary />}
      {findings.map(
        (finding, index) =>
          (all.value || index < INITIALLY_LISTED || index === store.findingIndex.value) && (
            <FindingEntry key={index} finding={finding} index={index} />
          ),
      )}
      {!all.value && (
        <button type="button" class="link more" onClick={() => (all.value = true)}>
          Show all {counted(findings.length, "finding")}
        </button>
      )}
      {ignored.length > 0 && (
        <details class="more">
          <summary>{counted(ignored.length, "finding")} set aside by allow() or --ignore</summary>
          {ignored.map((finding, at) => (
            <p key={at}>
              <span class="soft">{finding.kind}:</span> <Prose text={finding.title} />
            </p>
          ))}
        </details>
      )}
    </section>
  );
}
