// Puts a viewer in an element. It lives in a shadow root, so that it and the page cannot style each other.
import { effect, type Signal, signal } from "@preact/signals";
import { Component, type ComponentChildren, render } from "preact";
import { Trace } from "../model/trace";
import { App } from "../panes/App";
import { unsetSizes, ViewerContext } from "../panes/context";
import { Icon } from "../panes/controls/Icon";
import { Store } from "../store";
import base from "../style/base.css";
import findings from "../style/findings.css";
import fixes from "../style/fixes.css";
import layout from "../style/layout.css";
import panes from "../style/panes.css";
import samples from "../style/samples.css";
import states from "../style/states.css";
import theme from "../style/theme.css";
import timeline from "../style/timeline.css";
import { type Bytes, fromBase64 } from "../trace/bytes";
import { TraceError } from "../trace/errors";
import type { ViewerPayload } from "../trace/schema";
import { validate } from "../trace/validate";
import type { Host } from "./host";
import { shieldKeys } from "./shortcuts";
import { watchTheme } from "./theme";

export interface Mounted {
  /** Null until a trace is on show. */
  store: Signal<Store | null>;
  /** Shows a viewer payload, or `file` in place of the payload's document. A second call keeps the reader's place. */
  show(payload: unknown, file?: Bytes | string): Promise<void>;
  /** Says that a newer report exists, with a button that calls `show`. */
  offerNewer(show: () => void): void;
  dispose(): void;
}

function OpenError({ error }: { error: unknown }) {
  const cause = error instanceof TraceError ? error.message : `the viewer failed on it (${error})`;
  return (
    <p class="banner error refusal" role="alert">
      <Icon name="error" />
      Cannot open this trace: {cause}.
    </p>
  );
}

class ErrorBoundary extends Component<{ children: ComponentChildren }, { error?: unknown }> {
  static getDerivedStateFromError = (error: unknown) => ({ error });

  render() {
    return this.state.error ? <OpenError error={this.state.error} /> : this.props.children;
  }
}

/** The reader starts at their place in `previous`. */
export function mount(element: HTMLElement, host: Host, previous?: Store): Mounted {
  const shadow = element.attachShadow({ mode: "open" });
  const frame = Object.assign(document.createElement("div"), { className: host.fill ? "frame fill" : "frame" });
  const textContent = [theme, base, states, layout, findings, fixes, timeline, panes, samples].join("");
  shadow.append(Object.assign(document.createElement("style"), { textContent }), frame);
  shieldKeys(element);
  const dark = signal(false);
  const sizes = unsetSizes();
  const store = signal<Store | null>(null);
  const unwatch = watchTheme((isDark) => {
    frame.classList.toggle("dark", isDark);
    dark.value = isDark;
  });
  render(<p class="empty">Opening the trace…</p>, frame);
  let latestRequest = 0;
  let unmark: (() => void) | undefined;
  const showNewer = signal<(() => void) | null>(null);
  const attached = signal(false);
  const observer = new ResizeObserver(() => {
    if (element.clientWidth) attached.value = true;
  });
  observer.observe(element);

  const mounted: Mounted = {
    store,
    async show(rawPayload, file) {
      const request = ++latestRequest;
      try {
        const payload = validate<ViewerPayload>("ViewerPayload", structuredClone(rawPayload));
        const packed = file ?? payload.document;
        const trace = await Trace.open(typeof packed === "string" ? fromBase64(packed) : packed);
        if (request !== latestRequest) return;
        const next = new Store(trace, store.value ?? previous);
        const report = { element, document: trace.document };
        const focused = shadow.activeElement;
        render(
          <ErrorBoundary key={request}>
            <ViewerContext.Provider value={{ store: next, host, report, payload, dark, sizes, attached, showNewer }}>
              <App />
            </ViewerContext.Provider>
          </ErrorBoundary>,
          frame,
        );
        store.value = next;
        showNewer.value = null;
        unmark?.();
        // Later, when the host has told the extension where this report came from.
        setTimeout(() => {
          if (request !== latestRequest || host.fill) return;
          unmark = effect(() => (attached.value ? window.zeroscopeNotebooks?.mark(report) : undefined));
        });
        if (focused) frame.querySelector<HTMLElement>(".app")?.focus({ preventScroll: true });
      } catch (error) {
        if (request === latestRequest) render(<OpenError error={error} />, frame);
      }
    },
    offerNewer(show) {
      showNewer.value = show;
    },
    dispose() {
      observer.disconnect();
      latestRequest++;
      unwatch();
      unmark?.();
      render(null, frame);
    },
  };
  // A handle for the browser's console, and for tests.
  return Object.assign(element, { zeroscope: mounted }).zeroscope;
}
