// The top line: the outcome at a glance, and the menus for sharing and for the keys.
import { useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useContext } from "preact/hooks";
import { isOffered, SHARE_ACTIONS } from "../hosts/share";
import { contentsText, counted, durationText } from "../model/text/formatting";
import type { Ending } from "../trace/schema";
import { ViewerContext } from "./context";
import { Icon, type IconName } from "./controls/Icon";
import { Prose } from "./controls/Prose";
import { KEY_BINDINGS } from "./keys";

const ENDINGS = new Map<Ending, string>([
  ["deadlock", "ended in a deadlock"],
  ["hang", "ended by --hang-after"],
  ["timeout", "ended by --timeout"],
  ["unknown", "still running, or killed"],
]);

/** How the remark begins that zeroscope/trace/streams/merge.py adds when a rank's CUDA code ran on the CPU. */
const STOOD_IN = "The CPU stood in for CUDA";

function Menu({ icon, name, children }: { icon: IconName; name: string; children: ComponentChildren }) {
  const open = useSignal(false);
  const closeOnBlur = (event: FocusEvent) => {
    if (!(event.currentTarget as Element).contains(event.relatedTarget as Element)) open.value = false;
  };
  const closeOnEscape = (event: KeyboardEvent) => {
    if (event.key !== "Escape" || !open.value) return;
    event.stopPropagation();
    open.value = false;
    (event.currentTarget as Element).querySelector("button")?.focus();
  };
  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: it only hears what bubbles up from its buttons
    <div class="menu" onFocusOut={closeOnBlur} onKeyDown={closeOnEscape}>
      <button type="button" class="action" aria-expanded={open.value} onClick={() => (open.value = !open.value)}>
        <Icon name={icon} />
        <span class="wording">{name}</span>
      </button>
      {open.value && (
        <div class="popup" tabIndex={-1}>
          {children}
        </div>
      )}
    </div>
  );
}

function ShareMenu() {
  const context = useContext(ViewerContext);
  const outcome = useSignal("");
  const tell = (text: string) => (outcome.value = text);
  const missing = SHARE_ACTIONS.filter((action) => !isOffered(action, context));
  return (
    <>
      {SHARE_ACTIONS.filter((action) => !missing.includes(action)).map(({ name, purpose, run }) => (
        <button
          type="button"
          key={name}
          class="choice"
          onClick={() => run({ ...context, tell }).then(tell, (error) => tell(`That failed: ${error.message}.`))}
        >
          {name}
          <span class="soft">{purpose}</span>
        </button>
      ))}
      {missing.length > 0 && (
        <p class="soft">
          <Prose
            text={`From the trace file, Python writes more: \`zeroscope report FILE --format ${missing.map(({ format }) => format).join("|")}\``}
          />
        </p>
      )}
      <p class="soft" role="status">
        <Prose text={outcome.value || contentsText(context.store.trace.document)} />
      </p>
    </>
  );
}

export function Header() {
  const { store, host } = useContext(ViewerContext);
  const { about, verdict, details } = store.trace.document;
  const engines = details.flatMap((one) =>
    one.type !== "Engine" ? [] : one.stage < 0 ? one.name : `ZeRO-${one.stage}`,
  );
  const seen = about.outside && [`${counted(about.world_size, "rank")}, seen only in the ${about.outside.source}`];
  const stoodIn = about.remarks.some((remark) => remark.startsWith(STOOD_IN));
  const device = stoodIn ? "CPU, standing in for GPUs" : about.device.toUpperCase();
  const summary = seen || [
    ...new Set(engines),
    about.dry
      ? `a dry run of ${counted(about.world_size, "rank")}`
      : `${about.rehearsal ? "a rehearsal of " : ""}${counted(about.world_size, "rank")} on ${device}`,
    `${ENDINGS.get(about.ending) ?? about.ending}${about.seconds ? ` after ${durationText(about.seconds * 1e6)}` : ""}`,
  ];
  return (
    <header class="top">
      <span class="brand">
        <Icon name="logo" />
        zeroscope
      </span>
      {(["error", "warning", "note"] as const).map((severity) => {
        const count = verdict.findings.filter((finding) => finding.severity === severity).length;
        return (
          count > 0 && (
            <span key={severity} class={`tag ${severity}`}>
              {counted(count, severity)}
            </span>
          )
        );
      })}
      <span class="setting soft" title={summary.join(" · ")}>
        {summary.join(" · ")}
      </span>
      {host.openTab && (
        <button type="button" class="action" onClick={host.openTab}>
          <Icon name="away" />
          <span class="wording">Open in a tab</span>
        </button>
      )}
      <Menu icon="share" name="Share">
        <ShareMenu />
      </Menu>
      <Menu icon="keys" name="Keys">
        {KEY_BINDINGS.map(({ keys, description }) => (
          <div key={description} class="binding">
            <span>
              {keys.map((key) => (
                <kbd key={key}>{key}</kbd>
              ))}
            </span>
            {description}
          </div>
        ))}
      </Menu>
    </header>
  );
}
