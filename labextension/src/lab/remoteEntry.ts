// The entry point that JupyterLab loads: a module federation container, whose whole interface is `init` and `get`.
// The extension borrows what it needs from JupyterLab, so it has no bundler runtime, and shares its viewer with Python.
import type * as widgets from "@lumino/widgets";
import { reveal } from "./cells";
import { markFindings } from "./editorMarks";
import { followExecutions } from "./executions";
import { type Application, setApplication } from "./jupyter";
import { followReader } from "./landing";
import { restoreLostOutputs } from "./lostOutputs";
import { mimeExtension } from "./renderer";
import { redrawSavedOutputs } from "./savedOutputs";
import { borrow, setScope } from "./shared";
import { showWholeOutput } from "./wholeOutput";

const folder = (document.currentScript as HTMLScriptElement).src;

const plugin = {
  id: "zeroscope:notebooks",
  description: "Ties zeroscope's reports to the cells that they are about, and shows the ranks' output whole.",
  autoStart: true,
  activate(application: Application): void {
    setApplication(application);
    followExecutions();
    followReader();
    showWholeOutput();
    redrawSavedOutputs();
    restoreLostOutputs();
    window.zeroscopeNotebooks = { reveal, mark: markFindings };
  },
};

const container = {
  init: setScope,
  async get(name: string): Promise<() => object> {
    const made =
      name === "./extension" ? plugin : mimeExtension((await borrow<typeof widgets>("@lumino/widgets")).Widget, folder);
    return () => ({ __esModule: true, default: made });
  },
};

const page = window as { _JUPYTERLAB?: Record<string, unknown> };
page._JUPYTERLAB ??= {};
page._JUPYTERLAB.zeroscope = container;
