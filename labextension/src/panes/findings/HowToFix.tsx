// A finding's advice, the button that has a patch found and proven, and that patch.
import { type Signal, signal } from "@preact/signals";
import { useContext } from "preact/hooks";
import type { Store } from "../../store";
import type { Advice, Finding, Patch } from "../../trace/schema";
import { ViewerContext } from "../context";
import { CopyButton } from "../controls/CopyButton";
import { Icon, type IconName } from "../controls/Icon";
import { asSentence, Prose } from "../controls/Prose";
import { Code } from "./Code";
import { Diff, sourceName } from "./Diff";
import { SearchStage } from "./SearchStage";

interface Search {
  patch?: Patch | null;
  busy?: boolean;
  applied?: string;
  error?: string;
}

/** A patch is for the whole program, so all findings of a report share it. */
const searches = new WeakMap<Store["trace"], Signal<Search>>();

function useSearch() {
  const { store, host, report } = useContext(ViewerContext);
  const { about } = store.trace.document;
  const search = searches.get(store.trace) ?? signal<Search>({ patch: about.patch });
  searches.set(store.trace, search);
  const fixes = about.command.startsWith("%%zeroscope") && host.fixes?.available() ? host.fixes : undefined;
  const ask = async (applies: boolean) => {
    if (!fixes || search.value.busy) return;
    const { patch } = search.value;
    search.value = { patch, busy: true };
    try {
      const found = await fixes.find(about.run_id);
      search.value = { patch: found.patch, applied: applies ? await fixes.apply(report, about.run_id, found) : "" };
    } catch (error) {
      search.value = { patch, error: (error as Error).message.replace(/^the kernel said: $/, "it was interrupted") };
    }
  };
  return { ...search.value, ask: fixes && ask };
}

function AdviceItem({ advice, home }: { advice: Advice; home?: string }) {
  return (
    <div class="advice">
      <Prose text={asSentence(advice.text)} />
      {advice.hunks.length > 0 ? (
        <Diff hunks={advice.hunks} home={home} copy={advice.code} />
      ) : (
        advice.code && (
          <div class="snippet">
            <div class="code">
              {advice.code.split("\n").map((line, at) => (
                <div key={at}>
                  <Code text={line || " "} wraps />
                </div>
              ))}
            </div>
            <CopyButton text={advice.code} />
          </div>
        )
      )}
    </div>
  );
}

function Claim({ icon, label, text }: { icon: IconName; label: string; text: string }) {
  return (
    <li>
      <Icon name={icon} />
      <span>
        <b>{label}</b> <Prose text={text} />
      </span>
    </li>
  );
}

function PatchItem({ patch, home }: { patch: Patch; home?: string }) {
  const label = patch.hunks.length ? "Not shown:" : patch.outcome === "declined" ? "No patch:" : "Not seen:";
  return (
    <div class="advice patch">
      <Prose text={patch.titles.map((title) => `${title}.`).join(" ")} />
      {patch.hunks.length > 0 && <Diff hunks={patch.hunks} home={home} />}
      <ul class="proof">
        {patch.outcome === "nothing to fix" && <Claim icon="note" label="No patch:" text="another run was clean" />}
        {patch.shown.map((text) => (
          <Claim key={text} icon="check" label="Shown:" text={text} />
        ))}
        {patch.not_shown.map((text) => (
          <Claim key={text} icon="note" label={label} text={text} />
        ))}
      </ul>
    </div>
  );
}

export function HowToFix({ finding }: { finding: Finding }) {
  const search = useSearch();
  const { patch, busy, applied, error, ask } = finding.severity === "note" ? ({} as typeof search) : search;
  const found = Boolean(patch?.hunks.length);
  const heading = patch?.outcome === "proven" ? "A proven fix" : "A fix that runs clean, but is not proven";
  if (!finding.advice.length && !patch) return null;
  const targets = [...new Set(patch?.hunks.map(({ file }) => sourceName(file)))].join(" and ");
  return (
    <section class="fix">
      <header>
        <h3>{found ? heading : "How to fix it"}</h3>
        {ask && (found ? !applied : !patch) && (
          <button type="button" class="action" disabled={busy} onClick={() => ask(found)}>
            {found ? `Apply to ${targets}` : busy ? "Running edits…" : "Find a proven fix"}
          </button>
        )}
      </header>
      {busy && !found && <SearchStage />}
      <p role="status" class={error ? "failed" : "applied"}>
        <Prose text={error ? asSentence(`nothing was changed: ${error}`) : (applied ?? "")} />
      </p>
      {patch && <PatchItem patch={patch} home={finding.site?.file} />}
      {!found && finding.advice.map((advice, at) => <AdviceItem key={at} advice={advice} home={finding.site?.file} />)}
    </section>
  );
}
