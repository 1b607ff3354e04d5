// Shows the ranks' output whole, while the notebook holds and saves the filtered text.
// The kernel sends the whole text in a message's `transient` part, which no notebook keeps. It lives in this page only.

import { forEachSession } from "./jupyter";

interface Whole {
  /** The same for all redraws of one output. */
  key: string;
  html: string;
}

/** zeroscope/api/display/cell_screen.py puts this element around filtered output. */
const TAG = "zeroscope-filtered";
const MOST_CHARACTERS = 50_000_000;
const wholes = new Map<string, string>();

function show(element: HTMLElement): void {
  const html = wholes.get(element.dataset.key ?? "");
  if (html !== undefined) element.innerHTML = html;
}

function keep({ key, html }: Whole): void {
  wholes.delete(key);
  wholes.set(key, html);
  let room = MOST_CHARACTERS;
  for (const [older, text] of [...wholes].reverse().slice(1)) {
    room -= text.length;
    if (room < 0) wholes.delete(older);
  }
  for (const element of document.querySelectorAll<HTMLElement>(TAG)) if (element.dataset.key === key) show(element);
}

export function showWholeOutput(): void {
  customElements.define(
    TAG,
    class extends HTMLElement {
      connectedCallback(): void {
        // Its children are not all there while it is being inserted.
        queueMicrotask(() => show(this));
      }
    },
  );
  forEachSession(({ iopubMessage }) =>
    iopubMessage.connect((_, { content }) => {
      const whole = (content.transient as { zeroscope?: Whole } | undefined)?.zeroscope;
      if (whole) keep(whole);
    }),
  );
}
