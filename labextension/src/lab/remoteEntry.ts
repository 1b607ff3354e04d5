// The entry point that JupyterLab loads: a module federation container, whose whole interface is `init` and `get`.
// The extension borrows one class from JupyterLab, so it needs no bundler runtime, and shares its viewer with Python.
import type * as widgets from "@lumino/widgets";
import { cellPlugin } from "./cells";
import { mimeExtension } from "./renderer";
import { savedOutputsPlugin } from "./savedOutputs";
import { wholeOutputPlugin } from "./wholeOutput";

/** JupyterLab's shared packages, by name and version. */
type Scope = Record<string, Record<string, { loaded?: unknown; get(): Promise<() => unknown> }>>;

const folder = (document.currentScript as HTMLScriptElement).src;
let shared: Scope;

async function luminoWidgets(): Promise<typeof widgets> {
  const versions = Object.values(shared["@lumino/widgets"]);
  const factory = await (versions.find((version) => version.loaded) ?? versions[0]).get();
  return factory() as typeof widgets;
}

const container = {
  init(scope: Scope): void {
    shared = scope;
  },
  async get(name: string): Promise<() => object> {
    const plugin =
      name === "./extension"
        ? [cellPlugin, wholeOutputPlugin, savedOutputsPlugin]
        : mimeExtension((await luminoWidgets()).Widget, folder);
    return () => ({ __esModule: true, default: plugin });
  },
};

const page = window as { _JUPYTERLAB?: Record<string, unknown> };
page._JUPYTERLAB ??= {};
page._JUPYTERLAB.zeroscope = container;
