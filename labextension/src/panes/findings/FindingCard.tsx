// One finding in full: the line, what to do, why it went wrong, and where the weight was gathered and released.

import { counted, ranksText } from "../../model/text/formatting";
import { innermostUserFrame } from "../../model/trace";
import { numberedPlaces } from "../../timeline/marks";
import type { Finding, Frame, Moment, Place, Side } from "../../trace/schema";
import { useStore } from "../context";
import { asSentence, Prose } from "../controls/Prose";
import { WeightCard } from "../WeightCard";
import { Code, expressionSpan } from "./Code";
import { HowToFix } from "./HowToFix";
import { SourceLink } from "./SourceLink";

const MAX_NAMES = 6;
const MAX_SIDES = 8;

function SourceExcerpt({ site, label }: { site: Frame; label: string }) {
  const store = useStore();
  const lines = store.trace.document.sources.get(site.file)?.split("\n") ?? [];
  const known = lines[site.line - 1]?.trim() === site.text.trim();
  const above: [number, string][] = [];
  for (let line = site.line - 1; known && line > site.line - 3 && lines[line - 1]?.trim(); line--) {
    above.unshift([line, lines[line - 1]]);
  }
  const skip = Math.min(
    ...[site.text, ...above.map(([, text]) => text)].map((text) => text.length - text.trimStart().length),
  );
  const span = expressionSpan(site);
  return (
    <div class="excerpt">
      <header>
        <SourceLink frame={site} named />
        {!store.findingAtCursor.value && (
          <button type="button" class="link" onClick={() => store.selectFinding(store.findingIndex.value)}>
            Back to this moment
          </button>
        )}
      </header>
      <div class="code">
        {above.map(([line, text]) => (
          <div key={line} class="line before" data-line={line}>
            <span>
              <Code text={text} skip={skip} />
            </span>
          </div>
        ))}
        {site.text.trim() && (
          <div class="line here" data-line={site.line}>
            <span>
              <Code text={site.text} span={span} skip={skip} wraps />
            </span>
          </div>
        )}
      </div>
      {label && (
        <p class="seen">
          <Prose text={label} />
        </p>
      )}
    </div>
  );
}

function useJump(moment: Moment | null, frame: Frame | null | undefined) {
  const store = useStore();
  const cursor = store.cursor.value;
  return {
    "aria-pressed": moment?.rank === cursor.rank && moment.position === cursor.position,
    title: "Move the cursor to this moment",
    onClick: () => {
      if (moment) store.jump(moment);
      if (frame) store.pickedFrame.value = frame;
    },
  };
}

function PlaceItem({ place, number }: { place: Place; number: number }) {
  const jump = useJump(place.moment, place.frame);
  return (
    <li>
      {place.moment ? (
        <button type="button" class="stop" {...jump}>
          <i>{number}</i>
          {place.label}
        </button>
      ) : (
        <span class="stop">
          <i />
          {place.label}
        </span>
      )}{" "}
      <Prose text={place.text} />
      {place.text && place.frame && (place.text.endsWith(".") ? " " : ", ")}
      {place.frame && <SourceLink frame={place.frame} />}
    </li>
  );
}

function SideCard({ side, site }: { side: Side; site: Frame | null }) {
  const frame = innermostUserFrame(side.stack);
  const jump = useJump(side.moment, frame);
  const elsewhere = frame && (frame.file !== site?.file || frame.line !== site.line);
  return (
    <div class="side">
      <button type="button" class="stop" disabled={!side.moment && !frame} {...jump}>
        {ranksText(side.ranks)}
      </button>
      <br />
      <Prose text={side.text} />
      {elsewhere && (
        <div class="code">
          <Code text={frame.text.trim()} />
        </div>
      )}
      {elsewhere && <SourceLink frame={frame} named />}
    </div>
  );
}

function WeightNames({ finding }: { finding: Finding }) {
  const store = useStore();
  const { tree } = store.trace;
  const ids = finding.parameter_ids;
  return (
    <p class="names">
      {ids.slice(0, MAX_NAMES).map((id) => (
        <button
          type="button"
          key={id}
          class="tag"
          aria-pressed={store.selection.value?.weight === id}
          onClick={() => store.select(tree.nodesOfWeight[id][0])}
        >
          {tree.nodesOfWeight[id][0].path}
        </button>
      ))}
      {ids.length > MAX_NAMES && (
        <span class="soft">and {counted(ids.length - MAX_NAMES, "more weight")}, marked in the tree</span>
      )}
    </p>
  );
}

export function FindingCard({ finding }: { finding: Finding }) {
  const store = useStore();
  const ids = finding.parameter_ids;
  const selected = store.selection.value?.weight ?? -1;
  const numbered = numberedPlaces(finding);
  const label = finding.sides.some((side) => finding.label.includes(side.text)) ? "" : finding.label;
  return (
    <div class="card">
      <div class="column">
        {finding.site ? (
          <SourceExcerpt site={finding.site} label={label} />
        ) : (
          label && (
            <p class="seen">
              <Prose text={label} />
            </p>
          )
        )}
        <HowToFix finding={finding} />
      </div>
      <div class="column">
        {finding.sides.length > 0 && (
          <div class="sides">
            {finding.sides.slice(0, MAX_SIDES).map((side, at) => (
              <SideCard key={at} side={side} site={finding.site} />
            ))}
          </div>
        )}
        {finding.sides.length > MAX_SIDES && (
          <p class="soft">and {counted(finding.sides.length - MAX_SIDES, "more set")} of ranks</p>
        )}
        {finding.why && (
          <section>
            <h3>Why</h3>
            <p class="why">
              <Prose text={asSentence(finding.why)} />
            </p>
          </section>
        )}
        {ids.length > 0 && <WeightCard weight={ids.includes(selected) ? selected : ids[0]} />}
        {ids.length > 1 && <WeightNames finding={finding} />}
        {finding.places.length > 0 && (
          <ol class="story">
            {finding.places.map((place, at) => (
              <PlaceItem key={at} place={place} number={numbered.indexOf(place) + 1} />
            ))}
          </ol>
        )}
      </div>
    </div>
  );
}
