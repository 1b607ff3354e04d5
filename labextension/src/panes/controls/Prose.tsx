// Text from a trace, set as prose. It only ever becomes text nodes.

const MAX_PROSE_LENGTH = 10_000;

/** Lets a long dotted name break at its dots, and keeps a shape or a size on one line. */
function breakable(text: string) {
  return text.split(/(\[[-\d, ]{1,30}\]|\b\d[\d.]{0,8} [kMGT]?B\b)/).map((part, index) => {
    if (index % 2)
      return (
        <span key={index} class="unbroken">
          {part}
        </span>
      );
    return part.split(/(?<=\w\.)(?=\w)(?<=\S{24})/).flatMap((piece, at) => (at ? [<wbr key={at} />, piece] : piece));
  });
}

/** `backticks` mark code. */
export function Prose({ text }: { text: string }) {
  const pieces = text.slice(0, MAX_PROSE_LENGTH).split(/`([^`\n]+)`/);
  return <>{pieces.map((piece, at) => (at % 2 ? <code key={at}>{breakable(piece)}</code> : breakable(piece)))}</>;
}

/** A clause from a finding, as a sentence of its own. A leading name keeps its case. */
export function asSentence(clause: string): string {
  return clause.replace(/^[a-z](?=[a-z]*[ ,])/, (first) => first.toUpperCase()).replace(/[\w`)\]]$/, "$&.");
}
