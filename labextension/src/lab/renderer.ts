// The MIME extension, which renders a cell's output and opens trace files.
import type { IRenderMime } from "@jupyterlab/rendermime-interfaces";
import type { Widget } from "@lumino/widgets";
import type { Mounted } from "../hosts/mount";

const MIME = "application/vnd.zeroscope+json";
const FILE_TYPE = "zeroscope-trace";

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
    private mounted?: Mounted;

    /** A file arrives as base64, and a cell's output as a viewer payload. */
    async renderModel({ data: { [MIME]: data } }: IRenderMime.IMimeModel): Promise<void> {
      loading ??= load();
      const viewer = await loading;
      if (this.isDisposed) return;
      const isFile = typeof data === "string";
      if (!this.mounted) {
        const element = this.node.appendChild(document.createElement("div"));
        if (isFile) element.style.height = "100%";
        this.addClass("zeroscope-viewer");
        this.mounted = viewer.mount(element, { fill: isFile, plotly });
      }
      await (isFile ? this.mounted.show({}, data) : this.mounted.show(data));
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
