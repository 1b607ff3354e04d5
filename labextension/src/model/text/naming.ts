// What a run is called: in the names of its files, and in the title of its page.
import type { Document } from "../../trace/schema";

/** Such as `train-20270314-091502-3fa2`: the script or cell, when it started by this machine's clock, and its id's start. */
export function fileStem({
  about: { command, started, run_id },
  sources,
}: Pick<Document, "about" | "sources">): string {
  const cells = [...sources.keys()].map((file) => Number(/^<cell (\d{1,6})>$/.exec(file)?.[1] ?? 0));
  const cell = cells.reduce((last, one) => Math.max(last, one), 0);
  const script = /([\w-]{1,60})\.py\b/.exec(command)?.[1] ?? (cell ? `cell${cell}` : "run");
  const date = new Date((started - new Date(started * 1000).getTimezoneOffset() * 60) * 1000);
  const time = started > 0 && date.toJSON()?.slice(0, 19).replace(/[-:+]/g, "").replace("T", "-");
  return [script, time, run_id.replace(/[^a-z\d]/gi, "").slice(0, 4)].filter(Boolean).join("-");
}

export function pageTitle(document: Document): string {
  return `${document.verdict.findings[0]?.title.replaceAll("`", "").slice(0, 200) ?? fileStem(document)} · zeroscope`;
}
