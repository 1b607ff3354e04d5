// Numbers, ranks, shapes and names as text. What zeroscope/formatting.py formats too must match it.
import type { Document, Frame, Phase, Skipped } from "../../trace/schema";

const GROUPED = new Intl.NumberFormat("en");

export function numberText(count: number): string {
  return GROUPED.format(count);
}

export function counted(count: number, noun: string): string {
  return `${numberText(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function ranksText(ranks: readonly number[]): string {
  const ordered = [...new Set(ranks)].sort((a, b) => a - b);
  const spans = [];
  for (let first = 0, last = 0; last < ordered.length; last++) {
    if (ordered[last + 1] === ordered[last] + 1) continue;
    spans.push(first === last ? ordered[first] : `${ordered[first]}-${ordered[last]}`);
    first = last + 1;
  }
  return `${ordered.length === 1 ? "rank" : "ranks"} ${spans.join(", ")}`;
}

export function shapeText(shape: readonly number[]): string {
  return `[${shape.join(", ")}]`;
}

const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, roundingMode: "halfEven" } as object);

export function bytesText(bytes: number): string {
  let count = bytes;
  for (const unit of ["B", "kB", "MB", "GB"]) {
    // Twenty digits show on which side of a tie the binary value lies, so that this rounds as Python does.
    if (count < 999.5) return `${THREE_DIGITS.format(count.toPrecision(20) as unknown as number)} ${unit}`;
    count /= 1000;
  }
  return `${count.toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 })} TB`;
}

export function namesText(names: readonly string[]): string {
  return names.length <= 2 ? names.join(" and ") : `${names[0]} and ${counted(names.length - 1, "more weight")}`;
}

export function durationText(microseconds: number): string {
  if (microseconds < 999.5) return `${Math.round(microseconds)} µs`;
  if (microseconds < 999_500) return `${THREE_DIGITS.format(microseconds / 1e3)} ms`;
  return `${THREE_DIGITS.format(microseconds / 1e6)} s`;
}

export function phaseText(phase: Phase): string {
  return phase === "between" ? "your code" : phase;
}

export function gapText({ first_step, last_step, iterations, events }: Skipped): string {
  if (iterations) return `${counted(iterations, "iteration")} left out`;
  if (first_step === last_step) return `${counted(events, "event")} left out`;
  return `steps ${numberText(first_step)} to ${numberText(last_step)} left out`;
}

export function isCell(file: string): boolean {
  return file.startsWith("<cell ") && file.endsWith(">");
}

export function sourceName(file: string): string {
  return isCell(file) ? file.slice(1, -1) : file;
}

export function fileText(file: string): string {
  return isCell(file) ? file.slice(1, -1) : (file.split("-packages/").at(-1) as string);
}

export function locationText(frame: Frame): string {
  return `${fileText(frame.file)}, line ${frame.line}`;
}

export function moduleName({ modules, models }: Document, module: number): string {
  const found = modules[module];
  return found ? found.path || models[found.model].label : "a module";
}

export function weightName({ parameters }: Document, weight: number): string {
  const found = parameters[weight];
  return found ? (found.names[0] ?? found.key) : "a weight";
}

/** What the trace contains, for whoever is about to share it. */
export function contentsText({ sources, output, frames }: Document): string {
  const files = [...sources.keys()].map(fileText).sort();
  const named = files.length > 3 ? counted(files.length, "file") : files.join(", ");
  const lines = frames.some((frame) => frame.text) ? "single lines of source" : "no source";
  const printed = output.length ? `${counted(output.length, "line")} of output` : "no output";
  return `Holds names, shapes, timings, ${named ? `source (${named})` : lines} and ${printed}. No tensor values.`;
}
