// What the Share menu offers. Python writes every report; the viewer hands them on, and can save itself.

import { fileStem, pageTitle } from "../model/text/naming";
import type { ViewerContextValue } from "../panes/context";
import { type Bytes, gzip, isGzip, toBase64, unpack } from "../trace/bytes";
import { copy } from "./clipboard";
import template from "./page.html";

/** `tell` says what is being waited for. */
export type Sharing = ViewerContextValue & { tell(progress: string): void };

interface ShareAction {
  name: string;
  purpose: string;
  /** The `--format` of a report that only Python can write. */
  format?: string;
  /** Resolves to a sentence on what was done. */
  run(context: Sharing): Promise<string>;
}

/** A gzipped trace file. */
interface Shared {
  file: Bytes;
  isPart: boolean;
}

const ONLY_PART = " It holds the part of the run that this output has, as no kernel here has the rest.";

function save({ store }: Sharing, ending: string, content: string | Bytes, isPart = false): string {
  const download = `${fileStem(store.trace.document)}${isPart ? "-part" : ""}${ending}`;
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return `Saved \`${download}\`.${isPart ? ONLY_PART : ""}`;
}

async function sharedTrace({ store: { trace }, payload, host, tell }: Sharing): Promise<Shared> {
  if (payload.note && host.whole) {
    tell("Waiting for the notebook's kernel, which has the whole run…");
    const file = await host.whole(payload.document);
    if (file) return { file, isPart: false };
  }
  return { file: isGzip(trace.file) ? trace.file : await gzip(trace.file), isPart: Boolean(payload.note) };
}

function fromPython({ host, tell }: Sharing, format: string, { file }: Shared): Promise<string> {
  tell("Python is writing it…");
  return host.report?.(format, file) ?? Promise.reject(new Error("there is no Python here"));
}

async function reportText(context: Sharing, format: string): Promise<[text: string, isPart: boolean]> {
  const packed = context.payload.reports.find((one) => one.format === format)?.text;
  if (packed) return [await unpack(packed), false];
  const shared = await sharedTrace(context);
  return [await fromPython(context, format, shared), shared.isPart];
}

/** The page with the reports that came with this viewer. Python's has them all. */
async function ownPage({ host, payload, store }: Sharing, { file, isPart }: Shared): Promise<string> {
  const plotly = await host.plotly?.();
  // The keys are the slots of page.html, which zeroscope/report/html.py fills in too.
  const parts: Record<string, string> = {
    title: pageTitle(store.trace.document).replaceAll("&", "&amp;").replaceAll("<", "&lt;"),
    fallback: "This page needs JavaScript.",
    document: toBase64(file),
    envelope: JSON.stringify({ reports: payload.reports, note: isPart ? payload.note : "" }).replaceAll("<", "\\u003c"),
    plotly: plotly ? toBase64(await gzip(new TextEncoder().encode(plotly))) : "",
    viewer: zeroscopeViewer.toString(),
  };
  return template.replace(/\{\{(\w+)\}\}/g, (_, name) => parts[name]);
}

async function savePage(context: Sharing): Promise<string> {
  const shared = await sharedTrace(context);
  const own = () => ownPage(context, shared);
  const page = await (shared.isPart ? own() : fromPython(context, "html", shared).catch(own));
  return save(context, ".zeroscope.html", page, shared.isPart);
}

export function isOffered({ format }: ShareAction, { host, payload }: ViewerContextValue): boolean {
  return !format || Boolean(host.report) || payload.reports.some((one) => one.format === format);
}

export const SHARE_ACTIONS: ShareAction[] = [
  {
    name: "Copy as Markdown",
    purpose: "to paste into an issue",
    format: "markdown",
    async run(context) {
      const [text] = await reportText(context, "markdown");
      return copy(text).then(
        () => "Copied the report as Markdown.",
        () => save(context, ".md", text),
      );
    },
  },
  {
    name: "Save the trace file",
    purpose: "to attach to an issue",
    async run(context) {
      const { file, isPart } = await sharedTrace(context);
      return save(context, ".zeroscope.json.gz", file, isPart);
    },
  },
  { name: "Save as a page", purpose: "this viewer in one HTML file", run: savePage },
  {
    name: "Save a picture",
    purpose: "SVG of the first finding",
    format: "svg",
    run: async (context) => save(context, ".svg", ...(await reportText(context, "svg"))),
  },
  {
    name: "Save for Perfetto",
    purpose: "opens in ui.perfetto.dev",
    format: "perfetto",
    run: async (context) => save(context, ".perfetto.json", ...(await reportText(context, "perfetto"))),
  },
];
