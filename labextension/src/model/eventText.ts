// Fills in the sentence templates that a trace carries. zeroscope/analysis/narration.py describes their form.
import { type Document, Kind } from "../trace/schema";
import { bytesText, counted, moduleName, namesText, numberText, ranksText, shapeText, weightName } from "./formatting";
import type { Rank } from "./rank";
import { sizeOf } from "./sizes";

const KIND_NAMES = new Map<number, string>(Object.entries(Kind).map(([name, value]) => [value, name]));

function plain(value: unknown): string {
  return Array.isArray(value) ? value.map((one) => `[${one}]`).join(",") : String(value ?? null);
}

function list(value: unknown): never[] {
  return Array.isArray(value) ? (value as never[]) : [];
}

function format(document: Document, style: string | undefined, value: unknown): string {
  const number = Number(value);
  switch (style) {
    case "number":
      return numberText(number);
    case "bytes":
      return bytesText(number);
    case "shards":
      return counted(number || 1, "shard");
    case "shape":
      return shapeText(list(value));
    case "shapes":
      return list(value)
        .map((shape) => shapeText(list(shape)))
        .join(", ");
    case "group":
      return document.groups[number] ? ranksText(document.groups[number].ranks) : "the ranks";
    case "module":
      return moduleName(document, number);
    case "weight":
      return weightName(document, number);
    case "weights":
      return namesText(list(value).map((one) => `\`${weightName(document, Number(one))}\``)) || "no weights";
    default:
      return plain(value);
  }
}

export function tell(document: Document, rank: Rank, position: number): string {
  const weight = document.parameters[rank.weightAt(position)];
  const detail = rank.detail(position);
  const fields: Record<string, unknown> = {
    ...(weight && { size: sizeOf(weight), shards: weight.shards, shape: weight.shape, system: weight.system }),
    ...detail,
    kind: KIND_NAMES.get(rank.events.kind[position]),
    rank: rank.number,
    step: rank.stepAt(position).step,
    subject: rank.events.subject[position],
  };
  const holds = (condition: string) => {
    const [, name, not, value] = /^(\w+)(!?)=(.*)$/.exec(condition) ?? [];
    return !condition || (plain(fields[name]) === value) !== Boolean(not);
  };
  for (const template of document.verdict.sentences) {
    const bar = template.indexOf("|");
    if (bar < 0 || !template.slice(0, bar).split("&").every(holds)) continue;
    return template
      .slice(bar + 1)
      .replace(/\{(\w+)(?::(\w+))?\}/g, (_, name, style) => format(document, style, fields[name]));
  }
  return `rank ${rank.number} records an event of type ${detail.type}`;
}
