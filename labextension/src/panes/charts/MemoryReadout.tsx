// The memory chart's legend, with each part's size at the last sample up to the cursor.

import { PART_KEYS, PARTS, type Place, pointAt, pointsOf, total } from "../../model/memory";
import { bytesText, numberText } from "../../model/text/formatting";
import { useStore } from "../context";
import { COLOURS } from "./memoryFigure";

export function MemoryReadout({ place }: { place: Place }) {
  const { rank, cursor, trace } = useStore();
  const points = rank.value ? pointsOf(trace.document.verdict.memory?.samples ?? [], rank.value, place) : [];
  const { parts, position = cursor.value.position } = pointAt(points, cursor.value.position) ?? {};
  return (
    <div class="caption readout">
      <span>
        {position === cursor.value.position ? "At the cursor" : `At event ${numberText(position)}`}{" "}
        <b>{bytesText(parts ? total(parts) : 0)}</b>
      </span>
      {PART_KEYS.toReversed().map((key) => (
        <span key={key}>
          <i style={{ background: `var(--${COLOURS[key]})` }} />
          {PARTS[key]} <b>{bytesText(parts?.[key] ?? 0)}</b>
        </span>
      ))}
    </div>
  );
}
