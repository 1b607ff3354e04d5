// What lies under the pointer: the event to jump to, and the words for a tooltip.

import { bytesText, counted, durationText } from "../model/formatting";
import { OPEN, type Spans } from "../model/spans";
import type { Trace } from "../model/trace";
import type { Moment } from "../trace/schema";
import type { Placed } from "./marks";
import { type Row, soleWeight } from "./rows";
import type { Scale } from "./scale";

export interface Hit {
  text: string;
  aside: string;
  moment?: Moment;
  finding?: number;
}

export function hitAt(trace: Trace, scale: Scale, row: Row, marks: Placed[], pixel: number): Hit | null {
  const { rank, node } = row;
  const { time } = rank.events;
  const event = (position: number | undefined, end?: number): Hit | null => {
    if (position === undefined) return null;
    const lasts =
      end === OPEN ? " · until the trace ends" : end ? ` · lasts ${durationText(time[end] - time[position])}` : "";
    return {
      text: trace.tell(rank, position),
      aside: `step ${rank.stepAt(position).step} · at ${durationText(time[position])}${lasts}`,
      moment: { rank: rank.number, position },
    };
  };
  const point = (positions: number[]) => {
    const position = positions[scale.index(rank, positions, pixel + 4)];
    return position !== undefined && scale.place(rank, position) >= pixel - 4 ? event(position) : null;
  };
  const span = (spans: Spans | undefined) => {
    const index = spans ? scale.index(rank, spans.starts, pixel) : -1;
    const inside = spans && index >= 0 && scale.place(rank, spans.ends[index]) >= pixel - 2;
    return inside ? event(spans.starts[index], spans.ends[index]) : null;
  };
  const stretch = (starts: number[]) => {
    const index = scale.index(rank, starts, pixel);
    return event(starts[index], starts[index + 1] ?? OPEN);
  };

  const mark = marks.find(({ x }) => Math.abs(x - pixel) <= 8);
  if (mark) {
    const sentence = trace.tell(mark.rank, mark.moment.position);
    return { text: mark.text || sentence, aside: mark.text && sentence, moment: mark.moment, finding: mark.finding };
  }
  if (row.kind === "head") return stretch(rank.phases);
  if (row.kind === "calls") return span(rank.calls[row.depth]);
  if (row.kind === "collectives") return span(rank.waits) ?? point(rank.collectives);
  const only = soleWeight(trace, row);
  if (only >= 0) return point(rank.usesOf(only)) ?? stretch(rank.changesOf(only));
  if (node && row.open) return span(rank.callsOf(node.module));
  const weights = node ? trace.tree.weightsOf(node) : [];
  const { positions, values } = node ? rank.gathered(node.key, () => weights) : rank.resident;
  const value = values[scale.index(rank, positions, pixel)] ?? 0;
  if (node)
    return { text: `\`${node.path}\``, aside: `${value} of ${counted(weights.length, "weight")} gathered or whole` };
  return {
    text: `rank ${rank.number} holds ${bytesText(value)} of weights`,
    aside: `the unsharded size is ${bytesText(trace.unsharded)}`,
  };
}
