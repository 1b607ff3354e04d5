// The JupyterLab plugin that shows the ranks' output whole, while the notebook holds and saves the filtered text.
// The kernel sends the whole text in a message's `transient` part, which no notebook keeps. It lives in this page only.

// The few members of JupyterLab's application and of a notebook's or a console's session that are used here.
interface Signal<T> {
  connect(listener: (sender: unknown, value: T) => void): void;
}
interface Whole {
  /** The same for all redraws of one output. */
  key: string;
  html: string;
}
interface Message {
  content: { transient?: { zeroscope?: Whole } };
}
interface Panel {
  sessionContext?: { iopubMessage: Signal<Message> };
}
interface Application {
  shell: { widgets(area: string): Iterable<Panel>; currentChanged?: Signal<unknown>; layoutModified?: Signal<unknown> };
  commands: { commandExecuted: Signal<unknown> };
  restored: Promise<unknown>;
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

function activate({ shell, commands, restored }: Application): void {
  customElements.define(
    TAG,
    class extends HTMLElement {
      connectedCallback(): void {
        // Its children are not all there while it is being inserted.
        queueMicrotask(() => show(this));
      }
    },
  );
  const heard = new WeakSet<object>();
  const listen = () => {
    for (const { sessionContext } of shell.widgets("main")) {
      if (!sessionContext || heard.has(sessionContext)) continue;
      heard.add(sessionContext);
      sessionContext.iopubMessage.connect((_, { content }) => {
        if (content.transient?.zeroscope) keep(content.transient.zeroscope);
      });
    }
  };
  // Jupyter Notebook's shell has fewer signals than JupyterLab's, and in both a command runs a cell.
  for (const signal of [shell.currentChanged, shell.layoutModified, commands.commandExecuted]) signal?.connect(listen);
  restored.then(listen);
}

export const wholeOutputPlugin = {
  id: "zeroscope:whole-output",
  description: "Shows the ranks' output whole, while the notebook saves it filtered.",
  autoStart: true,
  activate,
};
