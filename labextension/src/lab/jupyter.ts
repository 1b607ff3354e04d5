// The few members of JupyterLab's application, notebooks and kernels that the extension uses.
import type { Widget } from "@lumino/widgets";

export interface Signal<T> {
  connect(listener: (sender: unknown, value: T) => void): void;
  disconnect(listener: (sender: unknown, value: T) => void): void;
}

export interface Message<Content = Record<string, unknown>> {
  header: { msg_id: string; msg_type: string };
  parent_header: { msg_id?: string };
  metadata: { cellId?: string };
  content: Content;
}

export interface Kernel {
  name: string;
  status: string;
  anyMessage: Signal<{ msg: Message }>;
  requestExecute(content: object): { done: Promise<Message> };
  interrupt(): Promise<void>;
  shutdown(): Promise<void>;
}

type Position = { line: number; column: number };

export interface Editor {
  /** CodeMirror's view. */
  editor: { dispatch(transaction: object): void };
  injectExtension(extension: unknown): void;
  focus(): void;
  setSelection(range: { start: Position; end: Position }): void;
  revealPosition(position: Position): void;
}

export interface Cell extends Widget {
  model: {
    id: string;
    type: string;
    executionCount?: number | null;
    sharedModel: { getSource(): string; updateSource(from: number, to: number, text: string): void };
  };
  inputHidden: boolean;
  ready: Promise<void>;
  editor: Editor | null;
}

export interface Notebook extends Widget {
  widgets: Cell[];
  activeCellIndex: number;
  mode: string;
  /** The element that scrolls. */
  outerNode: HTMLElement;
  model: { cells: { changed: Signal<unknown> }; contentChanged: Signal<unknown> };
  scrollToItem(index: number): Promise<void>;
}

export interface Session {
  session: { kernel: Kernel | null } | null;
  kernelChanged: Signal<unknown>;
  iopubMessage: Signal<Message>;
}

export type Panel = Widget & { content?: Partial<Notebook>; sessionContext?: Session };
export type NotebookPanel = Widget & { content: Notebook; sessionContext: Session };

export interface Application {
  shell: {
    widgets(area: string): Iterable<Panel>;
    add(widget: Widget, area: string, options: object): void;
    activateById(id: string): void;
    currentChanged?: Signal<unknown>;
    layoutModified?: Signal<unknown>;
  };
  commands: { commandExecuted: Signal<unknown> };
  serviceManager: { kernels: { startNew(options: { name?: string }): Promise<Kernel> } };
  docRegistry: { getFileType(name: string): { icon?: Widget["title"]["icon"] } | undefined };
  restored: Promise<unknown>;
}

let application: Application;

export function setApplication(running: Application): void {
  application = running;
}

export function jupyter(): Application {
  return application;
}

export function openNotebooks(): NotebookPanel[] {
  return [...application.shell.widgets("main")].filter(
    (panel) => panel.content?.scrollToItem && panel.content.widgets,
  ) as NotebookPanel[];
}

/** Calls `meet` once for each notebook and console, now or when it is opened. */
export function forEachSession(meet: (session: Session, panel: Panel) => void): void {
  const { shell, commands, restored } = application;
  const met = new WeakSet<Session>();
  const look = () => {
    for (const panel of shell.widgets("main")) {
      if (!panel.sessionContext || met.has(panel.sessionContext)) continue;
      met.add(panel.sessionContext);
      meet(panel.sessionContext, panel);
    }
  };
  // Jupyter Notebook's shell has fewer signals than JupyterLab's, and in both a command runs a cell.
  for (const signal of [shell.currentChanged, shell.layoutModified, commands.commandExecuted]) signal?.connect(look);
  restored.then(look);
}
