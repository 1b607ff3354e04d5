// What lies under the pointer: the event to jump to, and the text of a tooltip.

import type { Rank } from "../model/rank";
import { OPEN_END, type Spans } from "../model/spans";
import { bytesText, counted, durationText } from "../model/text/formatting";
import type { Trace } from "../model/trace";
import type { Moment } from "../trace/schema";
import { gapAt } from "./gaps";
import type { PlacedMark } from "./marks";
import { type Row, soleWeightOf } from "./rows";
import type { Scale } from "./scale";

export interface Hit {
  text: string;
  detail: string;
  moment?: Moment;
  finding?: number;
}

/** Nothing is known to last through events that were left out. */
function lengthText({ gaps, events: { time } }: Rank, start: number, end: number): string {
  const gap = gaps.find((at) => at > start && at < end);
  if (gap !== undefined) return `lasts ${durationText(time[gap] - time[start])}, up to the gap`;
  return end === OPEN_END ? "until the trace ends" : `lasts ${durationText((time[end] ?? time[start]) - time[start])}`;
}

export function hitTest(trace: Trace, scale: Scale, row: Row, marks: PlacedMark[], pixel: number): Hit | null {
  const { rank, node } = row;
  const { time } = rank.events;
  const eventHit = (position: number | undefined, end?: number): Hit | null => {
    if (position === undefined) return null;
    const lasts = end ? ` · ${lengthText(rank, position, end)}` : "";
    return {
      text: trace.tell(rank, position),
      detail: `step ${rank.stepAt(position).step} · at ${durationText(time[position])}${lasts}`,
      moment: { rank: rank.number, position },
    };
  };
  const pointHit = (positions: number[]) => {
    const position = positions[scale.indexAt(rank, positions, pixel + 4)];
    return position !== undefined && scale.pixelOf(rank, position) >= pixel - 4 ? eventHit(position) : null;
  };
  const spanHit = (spans: Spans | undefined) => {
    const index = spans ? scale.indexAt(rank, spans.starts, pixel) : -1;
    const inside = spans && index >= 0 && scale.pixelOf(rank, spans.ends[index]) >= pixel - 2;
    return inside ? eventHit(spans.starts[index], spans.ends[index]) : null;
  };
  const intervalHit = (starts: number[]) => {
    const index = scale.indexAt(rank, starts, pixel);
    return eventHit(starts[index], starts[index + 1] ?? OPEN_END);
  };

  const mark = marks.find(({ x }) => Math.abs(x - pixel) <= 8);
  if (mark) {
    const sentence = mark.detail ?? trace.tell(mark.rank, mark.moment.position);
    return { text: mark.text || sentence, detail: mark.text && sentence, moment: mark.moment, finding: mark.finding };
  }
  const gap = gapAt(scale, rank, pixel);
  if (gap !== undefined) return eventHit(gap, gap + 1);
  if (row.kind === "head") return intervalHit(rank.phases);
  if (row.kind === "stages") return intervalHit(rank.stages);
  if (row.kind === "calls") return spanHit(rank.calls[row.depth]);
  if (row.kind === "collectives") return spanHit(rank.waits) ?? pointHit(rank.collectives);
  const weight = soleWeightOf(trace, row);
  if (weight >= 0)
    return pointHit(rank.usesOf(weight)) ?? pointHit(rank.training.of(weight)) ?? intervalHit(rank.changesOf(weight));
  if (node && row.open) return spanHit(rank.callsOf(node.module));
  const weights = node ? trace.tree.weightsOf(node) : [];
  const { positions, values } = node ? rank.gathered(node.key, () => weights) : rank.resident;
  const value = values[scale.indexAt(rank, positions, pixel)] ?? 0;
  if (node)
    return { text: `\`${node.path}\``, detail: `${value} of ${counted(weights.length, "weight")} gathered or whole` };
  return {
    text: `rank ${rank.number} holds ${bytesText(value)} of weights`,
    detail: `the unsharded size is ${bytesText(trace.unshardedBytes)}`,
  };
}
