// What came of `--dry`: whether the job fits, and a way to its peak.

import { positionAt } from "../../model/memory";
import { locationText, phaseText } from "../../model/text/formatting";
import type { MemoryAccount } from "../../trace/schema";
import { useStore } from "../context";
import { Icon } from "../controls/Icon";
import { asSentence, Prose } from "../controls/Prose";

export function MemoryBanner({ memory }: { memory: MemoryAccount }) {
  const store = useStore();
  const [rank] = store.trace.ranks;
  const undecided = memory.outcome === "tight" ? "warning" : "note";
  const look = memory.fits === null ? undecided : memory.fits ? "clean" : "error";
  const position = rank && positionAt(rank, memory.time);
  const where = [`step ${memory.step}`, phaseText(memory.phase), memory.module && `in \`${memory.module}\``];
  const go = () => {
    store.jump({ rank: rank.number, position });
    store.pickedFrame.value = memory.site;
    store.showTab("charts");
  };
  return (
    <p class={`banner verification ${look}`}>
      <Icon name={look} />
      <span>
        <b title={`Left out: ${memory.left_out}`}>Memory:</b> <Prose text={asSentence(memory.headline)} />{" "}
        {rank && (
          <button type="button" class="stop" aria-pressed={store.cursor.value.position === position} onClick={go}>
            <i>↑</i>
            peak
          </button>
        )}{" "}
        <Prose text={[...where, memory.site && locationText(memory.site)].filter(Boolean).join(", ")} />
      </span>
    </p>
  );
}
