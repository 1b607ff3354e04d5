// The Run tab: how the run was made, what was checked, and what this trace holds.
import type { ComponentChildren } from "preact";
import { bytesText, contentsText, counted } from "../model/text/formatting";
import { useStore } from "./context";
import { Prose } from "./controls/Prose";

function indented(json: string): string {
  try {
    return JSON.stringify(JSON.parse(json), null, 2);
  } catch {
    return json;
  }
}

export function RunPane() {
  const { document, ranks, unshardedBytes } = useStore().trace;
  const { about, verdict } = document;
  const engines = document.details.filter((detail) => detail.type === "Engine");
  const sentences = (list: string[]) =>
    list.map((text) => (
      <p key={text}>
        <Prose text={text} />
      </p>
    ));
  const events = ranks.reduce((sum, rank) => sum + rank.count, 0);
  const entries: [string, ComponentChildren[]][] = [
    ["Command", about.command ? [<code key="">{about.command}</code>] : []],
    [
      "Recorded",
      [
        `${counted(events, "event")}, ${counted(document.parameters.filter((weight) => !weight.replaced).length, "weight")} of ${bytesText(unshardedBytes)}`,
      ],
    ],
    ["Checked", sentences(verdict.watched)],
    ["Remarks", sentences(about.remarks)],
    [
      "Versions",
      [[...about.versions.map((pair) => pair.join(" ")), `analysed by zeroscope ${verdict.analyser}`].join(", ")],
    ],
    [
      "Engines",
      engines.slice(0, 20).map(({ name, stage, config }, at) => (
        <details key={at}>
          <summary>{stage < 0 ? name : `${name}, ZeRO stage ${stage}`}</summary>
          <div class="code">{indented(config)}</div>
        </details>
      )),
    ],
    ["This trace", [contentsText(document)]],
  ];
  return (
    <dl class="run">
      {entries.map(
        ([name, values]) =>
          values.length > 0 && (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{values}</dd>
            </div>
          ),
      )}
    </dl>
  );
}
