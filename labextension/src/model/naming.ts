// What a run is called: in the names of its files, and in the title of its page.
import type { About, Document } from "../trace/schema";

/** Such as `train-20270314-091502-3fa2`: the script, when it started by this machine's clock, and its id's start. */
export function fileStem({ command, started, run_id }: About): string {
  const script = /([\w-]{1,60})\.py\b/.exec(command)?.[1] ?? "run";
  const date = new Date((started - new Date(started * 1000).getTimezoneOffset() * 60) * 1000);
  const time = started > 0 && date.toJSON()?.slice(0, 19).replace(/[-:+]/g, "").replace("T", "-");
  return [script, time, run_id.replace(/[^a-z\d]/gi, "").slice(0, 4)].filter(Boolean).join("-");
}

export function pageTitle({ about, verdict }: Pick<Document, "about" | "verdict">): string {
  return `${verdict.findings[0]?.title.replaceAll("`", "").slice(0, 200) ?? fileStem(about)} · zeroscope`;
}
