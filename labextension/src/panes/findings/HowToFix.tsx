// A finding's advice, the button that has a patch found and proven, and that patch.
import { type Signal, signal } from "@preact/signals";
import { useContext, useEffect } from "preact/hooks";
import type { Fixes, FoundFix, PatchTarget } from "../../hosts/host";
import { patchStatus } from "../../model/text/patchStatus";
import type { Store } from "../../store";
import type { Advice, Finding, Patch } from "../../trace/schema";
import { ViewerContext } from "../context";
import { CopyButton } from "../controls/CopyButton";
import { Icon, type IconName } from "../controls/Icon";
import { asSentence, Prose } from "../controls/Prose";
import { Code } from "./Code";
import { Diff } from "./Diff";
import { SearchStage } from "./SearchStage";

interface Search {
  patch?: Patch | null;
  busy?: boolean;
  found?: FoundFix;
  error?: string;
}

/** A patch is for the whole program, so all findings of a report share it. */
const searches = new WeakMap<Store["trace"], Signal<Search>>();

/** Renders again at each edit of the notebook, so that what is said of a patch follows the cells' text. */
function useTargets(fixes: Fixes | undefined, search: Signal<Search>): PatchTarget[] {
  const { report } = useContext(ViewerContext);
  const { found, patch } = search.value;
  useEffect(
    () => found && fixes?.onEdit(() => (search.value = { ...search.peek(), error: undefined })),
    [fixes, found, search],
  );
  if (fixes && found) return fixes.targetsOf(report, found);
  const files = new Set(patch?.hunks.map(({ file }) => file));
  return [...files].map((file) => ({ file, state: "unpatched", isOwn: false }));
}

function useSearch() {
  const { store, host, report, attached } = useContext(ViewerContext);
  const { about } = store.trace.document;
  const search = searches.get(store.trace) ?? signal<Search>({ patch: about.patch });
  searches.set(store.trace, search);
  // A fix is proven by values, which a dry run does not have.
  const canSearch = about.command.startsWith("%%zeroscope") && !about.dry;
  const fixes = canSearch && attached.value && host.fixes?.available() ? host.fixes : undefined;
  const ask = async (action: "find" | "apply" | "take back") => {
    if (!fixes || search.value.busy) return;
    let { patch, found } = search.value;
    search.value = { patch, found, busy: true };
    try {
      const wasShown = Boolean(found);
      found ??= await fixes.find(about.run_id);
      patch = found.patch;
      // A cell that has changed takes the patch only once the reader was told of that.
      const isAsRun = fixes.targetsOf(report, found).every(({ state }) => state !== "edited" && state !== "conflict");
      if (action === "apply" && (wasShown || isAsRun)) await fixes.apply(report, about.run_id, found);
      if (action === "take back") await fixes.takeBack(report, found);
      search.value = { patch, found };
    } catch (error) {
      const message = (error as Error).message.replace(/^the kernel said: $/, "it was interrupted");
      search.value = { patch, found, error: message };
    }
  };
  return { ...search.value, targets: useTargets(fixes, search), ask: fixes && ask };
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
  const { patch, busy, targets, error, ask } = finding.severity === "note" ? ({} as typeof search) : search;
  const found = Boolean(patch?.hunks.length);
  const heading = patch?.outcome === "proven" ? "A proven fix" : "A fix that runs clean, but is not proven";
  if (!finding.advice.length && !patch) return null;
  const hasEdit = finding.advice.some((advice) => advice.hunks.length > 0);
  const status = found ? patchStatus(targets) : undefined;
  return (
    <section class="fix">
      <header>
        <h3>{found ? heading : "How to fix it"}</h3>
        {ask && status?.canTakeBack && (
          <button type="button" class="action quiet" disabled={busy} onClick={() => ask("take back")}>
            Take back
          </button>
        )}
        {ask && (status?.apply || (!patch && hasEdit)) && (
          <button type="button" class="action" disabled={busy} onClick={() => ask(found ? "apply" : "find")}>
            {status?.apply ?? (busy ? "Running edits…" : "Find a proven fix")}
          </button>
        )}
      </header>
      {busy && !found && <SearchStage />}
      <p role="status" class={error ? "failed" : status?.look}>
        <Prose text={error ? asSentence(`nothing was changed: ${error}`) : (status?.text ?? "")} />
      </p>
      {patch && <PatchItem patch={patch} home={finding.site?.file} />}
      {!found && finding.advice.map((advice, at) => <AdviceItem key={at} advice={advice} home={finding.site?.file} />)}
    </section>
  );
}
