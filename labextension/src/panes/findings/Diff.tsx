// An edit of the user's source, line by line.
import { asTyped, diffLines, placeOfAdded, trimmed, unified } from "../../model/text/diff";
import { sourceName } from "../../model/text/formatting";
import type { Hunk } from "../../trace/schema";
import { CopyButton } from "../controls/CopyButton";
import { Code } from "./Code";

const MAX_HUNKS = 30;
const LOOKS = { " ": "same", "-": "removed", "+": "added", "→": "moved", "←": "moved" };

/** `home` is the file that needs no naming. The button copies `copy`, or else the diff. */
export function Diff({ hunks: given, home, copy }: { hunks: Hunk[]; home?: string; copy?: string }) {
  const hunks = given.map(asTyped);
  const shown = hunks.slice(0, MAX_HUNKS).map((hunk, at) => {
    const file = hunk.file === (hunks[at - 1]?.file ?? home) ? "" : sourceName(hunk.file);
    return { heading: [file, placeOfAdded(hunk)].filter(Boolean).join(", "), lines: trimmed(diffLines(hunk), 1) };
  });
  const texts = shown.flatMap(({ lines }) => lines.map(({ text }) => text).filter((text) => text.trim()));
  const skip = Math.min(...texts.map((text) => text.length - text.trimStart().length), 80);
  return (
    <div class="snippet diff">
      <div class="code">
        {shown.map(({ heading, lines }, at) => (
          <div key={at} class="hunk">
            {heading && <div class="file">{heading}</div>}
            {lines.map(({ sign, number, text }, row) => (
              <div key={row} class={LOOKS[sign]} data-number={number} data-sign={sign}>
                <Code text={text.trim() ? text : " ".repeat(skip + 1)} skip={skip} wraps />
              </div>
            ))}
          </div>
        ))}
      </div>
      <CopyButton text={copy || unified(hunks)} label={copy ? "Copy" : "Copy the diff"} />
    </div>
  );
}
