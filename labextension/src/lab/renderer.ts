// The MIME extension, which renders a cell's output, opens it as a tab, and opens trace files.
import type { IRenderMime } from "@jupyterlab/rendermime-interfaces";
import type { Widget } from "@lumino/widgets";
import type { Host } from "../hosts/host";
import type { Mounted } from "../hosts/mount";
import { type CellIds, cellIdsOf, originOf, setOrigin } from "./cells";
import { MIME, takeArrival } from "./executions";
import { fixesFor } from "./fixes";
import { jupyter } from "./jupyter";
import { land } from "./landing";
import { wholeTrace, writeReport } from "./python";
import { searchesFor } from "./searches";
import { announce, followCell } from "./tabs";

const FILE_TYPE = "zeroscope-trace";

/** An output's metadata is saved with the notebook, and may hold anything. */
function savedIds({ metadata }: IRenderMime.IMimeModel): CellIds {
  const saved = (metadata[MIME] as { cells?: object } | undefined)?.cells;
  return Object.fromEntries(Object.entries(saved ?? {}).filter(([, id]) => typeof id === "string"));
}

/** `folder` is the address of the extension's files. The viewer is fetched when the first trace is shown. */
export function mimeExtension(Base: typeof Widget, folder: string): IRenderMime.IExtension {
  const address = (script: keyof typeof SCRIPTS) => new URL(SCRIPTS[script], folder);
  let loading: Promise<ReturnType<typeof zeroscopeViewer>> | undefined;
  const load = () =>
    new Promise((onload, reject) => {
      const onerror = () => {
        loading = undefined;
        reject(new Error("zeroscope's viewer could not be fetched from the Jupyter server"));
      };
      document.head.append(
        Object.assign(document.createElement("script"), { src: address("viewer.js"), onload, onerror }),
      );
    }).then(() => zeroscopeViewer());
  const plotly = async () => {
    const response = await fetch(address("plotly.js"));
    if (!response.ok) throw new Error(`the Jupyter server answered ${response.status}`);
    return response.text();
  };

  class Renderer extends Base implements IRenderMime.IRenderer {
    private readonly element = this.node.appendChild(document.createElement("div"));
    private mounted?: Mounted;
    private shown?: unknown;
    private tab?: Renderer;

    async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
      const data = model.data[MIME];
      // Saving the cells' ids, below, brings the same output here again.
      if (JSON.stringify(data) === JSON.stringify(this.shown)) return;
      const isNew = takeArrival(data);
      setOrigin(this.element, { ids: savedIds(model) });
      await this.open(data, typeof data === "string");
      const trace = this.mounted?.store.value?.trace;
      if (!isNew || !trace || this.isDisposed) return;
      const ids = cellIdsOf({ element: this.element, document: trace.document });
      setOrigin(this.element, { ids });
      if (Object.keys(ids).length) model.setData({ metadata: { ...model.metadata, [MIME]: { cells: ids } } });
      announce(this.element, data);
      land(
        this.element,
        trace.findings.every(({ severity }) => severity === "note"),
      );
    }

    /** A file arrives as base64, and a cell's output as a viewer payload. */
    private async open(data: unknown, fill: boolean, previous?: Mounted): Promise<void> {
      this.shown = data;
      loading ??= load();
      const viewer = await loading;
      if (this.isDisposed) return;
      if (!this.mounted) {
        if (fill) this.element.style.height = "100%";
        this.addClass("zeroscope-viewer");
        const openTab = fill || !jupyter().shell.layoutModified ? undefined : () => this.openTab();
        const host: Host = {
          fill,
          plotly,
          openTab,
          report: (format, file) => writeReport(this.element, format, file),
          fixes: fixesFor(this.element),
          searches: searchesFor(this.element),
          whole: (excerpt) => wholeTrace(this.element, excerpt),
        };
        this.mounted = viewer.mount(this.element, host, previous?.store.value ?? undefined);
      }
      await (typeof data === "string" ? this.mounted.show({}, data) : this.mounted.show(data));
    }

    private async openTab(): Promise<void> {
      const { shell, docRegistry } = jupyter();
      if (!this.tab || this.tab.isDisposed) {
        const origin = originOf(this.element);
        this.tab = new Renderer();
        this.tab.id = `zeroscope-${Math.random()}`;
        this.tab.title.label = origin.panel ? `Report of ${origin.panel.title.label}` : "zeroscope";
        this.tab.title.icon = docRegistry.getFileType(FILE_TYPE)?.icon;
        this.tab.title.closable = true;
        setOrigin(this.tab.element, origin);
        this.tab.followCell();
        shell.add(this.tab, "main", { ref: origin.panel?.id });
        await this.tab.open(this.shown, true, this.mounted);
      }
      shell.activateById(this.tab.id);
    }

    private followCell(): void {
      const unfollow = followCell(this.element, (newer, data) => {
        const origin = originOf(newer);
        this.mounted?.offerNewer(() => {
          setOrigin(this.element, origin);
          this.open(data, true);
        });
      });
      this.disposed.connect(unfollow);
    }

    protected onActivateRequest(): void {
      this.element.shadowRoot?.querySelector<HTMLElement>(".app")?.focus({ preventScroll: true });
    }

    protected onCloseRequest(): void {
      this.dispose();
    }

    dispose(): void {
      this.mounted?.dispose();
      super.dispose();
    }
  }

  return {
    id: "zeroscope:viewer",
    description: "Shows zeroscope traces.",
    rank: 0,
    dataType: "string",
    // Safe in an untrusted notebook: nothing from a trace is ever run, or parsed as markup.
    rendererFactory: { safe: true, mimeTypes: [MIME], createRenderer: () => new Renderer() },
    fileTypes: [
      {
        name: FILE_TYPE,
        displayName: "zeroscope trace",
        mimeTypes: [MIME],
        extensions: [".zeroscope.json", ".zeroscope.json.gz"],
        // A browser numbers a second download before one of its endings. Jupyter Notebook matches the name as a URL.
        pattern: String.raw`\.zeroscope(( |%20)?\(\d+\)\.json(\.gz)?|\.json( |%20)?\(\d+\)\.gz)$`,
        fileFormat: "base64",
        icon: "ui-components:bug",
      },
    ],
    documentWidgetFactoryOptions: {
      name: "zeroscope",
      modelName: "base64",
      primaryFileType: FILE_TYPE,
      fileTypes: [FILE_TYPE],
      defaultFor: [FILE_TYPE],
    },
  };
}
