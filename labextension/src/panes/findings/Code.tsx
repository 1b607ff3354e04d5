// A line of Python from a trace, highlighted. It only ever becomes text nodes.
import type { Frame } from "../../trace/schema";

const MAX_LINE_LENGTH = 2000;
const MAX_INDENT = 12;
const KEYWORDS =
  "and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|global|if|import|in|is|" +
  "lambda|nonlocal|not|or|pass|raise|return|try|while|with|yield|None|True|False";
const TOKEN = new RegExp(`(#.*)|("[^"]*"|'[^']*')|\\b(${KEYWORDS})\\b|\\b(\\d[\\d_.]*(?:e-?\\d+)?)\\b`, "g");
const TOKEN_CLASSES = ["", "comment", "string", "keyword", "number"];

/** Lets a line break after an opening bracket, as its author would have broken it. */
function breakable(text: string) {
  return text
    .split(/(?<=[([])(?![)\]])/)
    .flatMap((piece, at) => (/[([]$/.test(piece) ? [piece, <wbr key={at} />] : piece));
}

function coloured(line: string, from: number, to: number, wraps?: boolean) {
  const plain = (start: number, stop: number) => (wraps ? breakable(line.slice(start, stop)) : line.slice(start, stop));
  const pieces = [];
  let at = from;
  for (const found of line.matchAll(TOKEN)) {
    const [start, stop] = [Math.max(found.index, from), Math.min(found.index + found[0].length, to)];
    if (start >= stop) continue;
    const kind = TOKEN_CLASSES[found.findIndex((group, index) => index > 0 && group)];
    pieces.push(plain(at, start), <span class={kind}>{line.slice(start, stop)}</span>);
    at = stop;
  }
  return [...pieces, plain(at, to)];
}

/** Python counts columns in code points, and JavaScript in UTF-16 units. */
export function expressionSpan({ text, column, end_column }: Frame): [number, number] {
  const points = [...text.slice(0, MAX_LINE_LENGTH)];
  if (column < 0 || column >= end_column) return [text.length - text.trimStart().length, text.trimEnd().length];
  return [points.slice(0, column).join("").length, points.slice(0, end_column).join("").length];
}

interface Props {
  text: string;
  span?: [number, number];
  skip?: number;
  /** What does not fit goes on below, further in than the line's own start. */
  wraps?: boolean;
}

/** One line of Python, less its first `skip` characters, with `span` marked. */
export function Code({ text, span, skip = 0, wraps }: Props) {
  const line = text.length > MAX_LINE_LENGTH ? `${text.slice(0, MAX_LINE_LENGTH)} …` : text;
  const [from, to] = (span ?? [line.length, line.length]).map((at) => Math.max(at, skip));
  const pieces = (
    <>
      {coloured(line, skip, from, wraps)}
      {span && <mark>{coloured(line, from, to, wraps)}</mark>}
      {coloured(line, to, line.length, wraps)}
    </>
  );
  if (!wraps) return pieces;
  const indent = Math.min(Math.max(line.length - line.trimStart().length - skip, 0), MAX_INDENT);
  return (
    <span class="wrapped" style={{ "--hang": `${indent + 2}ch` }}>
      {pieces}
    </span>
  );
}
