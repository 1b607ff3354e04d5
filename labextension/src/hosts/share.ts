// What the Share menu offers. Python writes every report; the viewer hands them on, and can save itself.

import type { ViewerContextValue } from "../panes/context";
import { type Bytes, gzip, isGzip, toBase64, unpack } from "../trace/bytes";
import { copy } from "./clipboard";
import template from "./page.html";

interface ShareAction {
  name: string;
  purpose: string;
  /** Resolves to a sentence on what was done. */
  run(context: ViewerContextValue): Promise<string>;
}

function save(name: string, content: string | Bytes): string {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return `Saved \`${name}\`.`;
}

/** An excerpt is never passed on as a trace: analyzed again, its gaps could look like faults. */
async function gzippedTrace({ store: { trace }, payload }: ViewerContextValue): Promise<Bytes> {
  if (payload.note) throw new Error("this output holds only a part of the run; `trace.save(FILE)` writes all of it");
  return isGzip(trace.file) ? trace.file : gzip(trace.file);
}

function reportAction(format: string, deliver: (text: string) => string | Promise<string>): ShareAction["run"] {
  return async ({ payload, host }) => {
    const packed = payload.reports.find((one) => one.format === format)?.text;
    const text = packed ? await unpack(packed) : await host.report?.(format);
    if (text !== undefined) return deliver(text);
    return `This one takes Python. On the trace file, run \`zeroscope report FILE --format ${format}\`.`;
  };
}

async function savePage(context: ViewerContextValue): Promise<string> {
  const plotly = await context.host.plotly?.();
  // The keys are the slots of page.html, which zeroscope/report/html.py fills in too.
  const parts: Record<string, string> = {
    title: "zeroscope",
    fallback: "This page needs JavaScript.",
    document: toBase64(await gzippedTrace(context)),
    envelope: JSON.stringify({ ...context.payload, document: "" }).replaceAll("<", "\\u003c"),
    plotly: plotly ? toBase64(await gzip(new TextEncoder().encode(plotly))) : "",
    viewer: zeroscopeViewer.toString(),
  };
  return save(
    "trace.zeroscope.html",
    template.replace(/\{\{(\w+)\}\}/g, (_, name) => parts[name]),
  );
}

export const SHARE_ACTIONS: ShareAction[] = [
  {
    name: "Copy as Markdown",
    purpose: "to paste into an issue",
    run: reportAction("markdown", (text) =>
      copy(text).then(
        () => "Copied the report as Markdown.",
        () => save("trace.md", text),
      ),
    ),
  },
  {
    name: "Save the trace file",
    purpose: "to attach to an issue",
    run: async (context) => save("trace.zeroscope.json.gz", await gzippedTrace(context)),
  },
  { name: "Save as a page", purpose: "this viewer in one HTML file", run: savePage },
  {
    name: "Save a picture",
    purpose: "SVG of the first finding",
    run: reportAction("svg", (text) => save("trace.svg", text)),
  },
  {
    name: "Save for Perfetto",
    purpose: "opens in ui.perfetto.dev",
    run: reportAction("perfetto", (text) => save("trace.perfetto.json", text)),
  },
];
