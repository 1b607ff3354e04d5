// What the Share menu offers. Python writes every report; the viewer hands them on, and can save itself.

import type { Surroundings } from "../panes/context";
import { type Bytes, gzip, isGzip, toBase64, unpack } from "../trace/bytes";
import { copy } from "./clipboard";
import template from "./page.html";

interface Export {
  name: string;
  purpose: string;
  /** Resolves to a sentence on what was done. */
  run(around: Surroundings): Promise<string>;
}

function save(name: string, content: string | Bytes): string {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return `Saved \`${name}\`.`;
}

/** An excerpt is never passed on as a trace: judged anew, its gaps could look like faults. */
async function zipped({ store: { trace }, envelope }: Surroundings): Promise<Bytes> {
  if (envelope.note) throw new Error("this output holds only a part of the run; `trace.save(FILE)` writes all of it");
  return isGzip(trace.file) ? trace.file : gzip(trace.file);
}

function report(format: string, deliver: (text: string) => string | Promise<string>): Export["run"] {
  return async ({ envelope, host }) => {
    const packed = envelope.reports.find((one) => one.format === format)?.text;
    const text = packed ? await unpack(packed) : await host.report?.(format);
    if (text !== undefined) return deliver(text);
    return `This one takes Python. On the trace file, run \`zeroscope report FILE --format ${format}\`.`;
  };
}

async function page(around: Surroundings): Promise<string> {
  const plotly = await around.host.plotly?.();
  const parts: Record<string, string> = {
    title: "zeroscope",
    fallback: "This page needs JavaScript.",
    document: toBase64(await zipped(around)),
    envelope: JSON.stringify({ ...around.envelope, document: "" }).replaceAll("<", "\\u003c"),
    plotly: plotly ? toBase64(await gzip(new TextEncoder().encode(plotly))) : "",
    viewer: zeroscopeViewer.toString(),
  };
  return save(
    "trace.zeroscope.html",
    template.replace(/\{\{(\w+)\}\}/g, (_, name) => parts[name]),
  );
}

export const EXPORTS: Export[] = [
  {
    name: "Copy as Markdown",
    purpose: "to paste into an issue",
    run: report("markdown", (text) =>
      copy(text).then(
        () => "Copied the report as Markdown.",
        () => save("trace.md", text),
      ),
    ),
  },
  {
    name: "Save the trace file",
    purpose: "to attach to an issue",
    run: async (around) => save("trace.zeroscope.json.gz", await zipped(around)),
  },
  { name: "Save as a page", purpose: "this viewer in one HTML file", run: page },
  {
    name: "Save a picture",
    purpose: "SVG of the first finding",
    run: report("svg", (text) => save("trace.svg", text)),
  },
  {
    name: "Save for Perfetto",
    purpose: "opens in ui.perfetto.dev",
    run: report("perfetto", (text) => save("trace.perfetto.json", text)),
  },
];
