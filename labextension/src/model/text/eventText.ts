// Fills in the sentence templates that a trace carries. zeroscope/analysis/explain/event_text.py has their syntax.
import { type Document, Kind } from "../../trace/schema";
import type { Rank } from "../rank";
import { gatheredSizeOf, sizeOf } from "../sizes";
import { bytesText, counted, moduleName, namesText, numberText, ranksText, shapeText, weightName } from "./formatting";

const KIND_NAMES = new Map<number, string>(Object.entries(Kind).map(([name, value]) => [value, name]));

function valueText(value: unknown): string {
  return Array.isArray(value) ? value.map((one) => `[${one}]`).join(",") : String(value ?? null);
}

function asList(value: unknown): never[] {
  return Array.isArray(value) ? (value as never[]) : [];
}

function formatField(document: Document, style: string | undefined, value: unknown): string {
  const number = Number(value);
  switch (style) {
    case "number":
      return numberText(number);
    case "bytes":
      return bytesText(number);
    case "shards":
      return counted(number || 1, "shard");
    case "shape":
      return shapeText(asList(value));
    case "shapes":
      return asList(value)
        .map((shape) => shapeText(asList(shape)))
        .join(", ");
    case "group":
      return document.groups[number] ? ranksText(document.groups[number].ranks) : "the ranks";
    case "module":
      return moduleName(document, number);
    case "weight":
      return weightName(document, number);
    case "weights":
      return namesText(asList(value).map((one) => `\`${weightName(document, Number(one))}\``)) || "no weights";
    default:
      return valueText(value);
  }
}

export function tell(document: Document, rank: Rank, position: number): string {
  const weight = document.parameters[rank.weightAt(position)];
  const detail = rank.detail(position);
  const fields: Record<string, unknown> = {
    ...(weight && {
      size: sizeOf(weight),
      shards: weight.shards,
      shape: weight.shape,
      system: weight.system,
      gathered_size: gatheredSizeOf(weight),
      gathered_shards: weight.gathered_shards,
      joined_shards: Math.floor(weight.shards / Math.max(weight.gathered_shards, 1)),
    }),
    ...detail,
    kind: KIND_NAMES.get(rank.events.kind[position]),
    rank: rank.number,
    step: rank.stepAt(position).step,
    subject: rank.events.subject[position],
  };
  const conditionHolds = (condition: string) => {
    const [, name, not, value] = /^(\w+)(!?)=(.*)$/.exec(condition) ?? [];
    return !condition || (valueText(fields[name]) === value) !== Boolean(not);
  };
  for (const template of document.verdict.sentences) {
    const bar = template.indexOf("|");
    if (bar < 0 || !template.slice(0, bar).split("&").every(conditionHolds)) continue;
    return template
      .slice(bar + 1)
      .replace(/\{(\w+)(?::(\w+))?\}/g, (_, name, style) => formatField(document, style, fields[name]));
  }
  return `rank ${rank.number} records an event of type ${detail.type}`;
}
