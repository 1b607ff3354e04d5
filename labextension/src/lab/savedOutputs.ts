// The JupyterLab plugin that keeps a paused run's outputs up to date after the page or the tab was opened anew.
// JupyterLab finds an output to redraw by its display id, which it does not save. The kernel marks ours in their metadata.

// The few members of JupyterLab's application and of a notebook that are used here.
interface Signal<T> {
  connect(listener: (sender: unknown, value: T) => void): void;
}
interface Content {
  data?: object;
  metadata?: { "zeroscope-output"?: { key: string; version: string } };
}
interface Outputs {
  length: number;
  get(index: number): Content;
  set(index: number, output: Content & { output_type: string }): void;
}
interface Panel {
  sessionContext?: { iopubMessage: Signal<{ content: Content }> };
  model?: { cells?: Iterable<{ outputs?: Outputs }> } | null;
}
interface Application {
  shell: { widgets(area: string): Iterable<Panel>; currentChanged?: Signal<unknown>; layoutModified?: Signal<unknown> };
  restored: Promise<unknown>;
}

/** JupyterLab has had its turn by now, so an output of another version is one that it has lost track of. */
function redraw(panel: Panel, { data, metadata }: Content): void {
  const mark = metadata?.["zeroscope-output"];
  if (!mark) return;
  for (const { outputs } of panel.model?.cells ?? []) {
    for (let index = 0; outputs && index < outputs.length; index++) {
      const own = outputs.get(index).metadata?.["zeroscope-output"];
      if (own?.key === mark.key && own.version !== mark.version) {
        outputs.set(index, { output_type: "display_data", data, metadata });
      }
    }
  }
}

function activate({ shell, restored }: Application): void {
  const heard = new WeakSet<object>();
  const listen = () => {
    for (const panel of shell.widgets("main")) {
      if (!panel.sessionContext || heard.has(panel)) continue;
      heard.add(panel);
      panel.sessionContext.iopubMessage.connect((_, { content }) => redraw(panel, content));
    }
  };
  for (const signal of [shell.currentChanged, shell.layoutModified]) signal?.connect(listen);
  restored.then(listen);
}

export const savedOutputsPlugin = {
  id: "zeroscope:saved-outputs",
  description: "Brings a paused run's output and report to its cell after the page was reloaded.",
  autoStart: true,
  activate,
};
