// A line of Python from a trace, highlighted. It only ever becomes text nodes.
import type { Frame } from "../../trace/schema";

const MAX_LINE_LENGTH = 2000;
const KEYWORDS =
  "and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|global|if|import|in|is|" +
  "lambda|nonlocal|not|or|pass|raise|return|try|while|with|yield|None|True|False";
const TOKEN = new RegExp(`(#.*)|("[^"]*"|'[^']*')|\\b(${KEYWORDS})\\b|\\b(\\d[\\d_.]*(?:e-?\\d+)?)\\b`, "g");
const TOKEN_CLASSES = ["", "comment", "string", "keyword", "number"];

function coloured(line: string, from: number, to: number) {
  const pieces = [];
  let at = from;
  for (const found of line.matchAll(TOKEN)) {
    const [start, stop] = [Math.max(found.index, from), Math.min(found.index + found[0].length, to)];
    if (start >= stop) continue;
    const kind = TOKEN_CLASSES[found.findIndex((group, index) => index > 0 && group)];
    pieces.push(line.slice(at, start), <span class={kind}>{line.slice(start, stop)}</span>);
    at = stop;
  }
  return [...pieces, line.slice(at, to)];
}

/** Python counts columns in code points, and JavaScript in UTF-16 units. */
export function expressionSpan({ text, column, end_column }: Frame): [number, number] {
  const points = [...text.slice(0, MAX_LINE_LENGTH)];
  if (column < 0 || column >= end_column) return [text.length - text.trimStart().length, text.trimEnd().length];
  return [points.slice(0, column).join("").length, points.slice(0, end_column).join("").length];
}

/** One line of Python, less its first `skip` characters, with `span` marked. */
export function Code({ text, span, skip = 0 }: { text: string; span?: [number, number]; skip?: number }) {
  const line = text.length > MAX_LINE_LENGTH ? `${text.slice(0, MAX_LINE_LENGTH)} …` : text;
  if (!span) return <>{coloured(line, skip, line.length)}</>;
  const [from, to] = [Math.max(span[0], skip), Math.max(span[1], skip)];
  return (
    <>
      {coloured(line, skip, from)}
      <mark>{coloured(line, from, to)}</mark>
      {coloured(line, to, line.length)}
    </>
  );
}
