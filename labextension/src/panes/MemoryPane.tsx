// The Memory tab of a dry run: the parts of a rank's peak, the largest tensors then, and each step's traffic.
import { bytesText, counted } from "../model/text/formatting";
import { originText, PART_NAMES, stepsText, tensorsText } from "../model/text/memoryText";
import type { MemoryAccount, Parts } from "../trace/schema";
import { COLOURS } from "./charts/memoryFigure";
import { useStore } from "./context";
import { Prose } from "./controls/Prose";
import { SourceLink } from "./findings/SourceLink";

const sizeText = (bytes: number) => (bytes ? bytesText(bytes) : "–");

function PartsTable({ memory }: { memory: MemoryAccount }) {
  const keys = Object.keys(PART_NAMES) as (keyof Parts)[];
  const largest = Math.max(...keys.map((key) => memory.parts[key]), 1);
  return (
    <table class="parts">
      <thead>
        <tr>
          <th>A rank's peak</th>
          <th class="size">GPU</th>
          <td />
          <th class="size">Host</th>
        </tr>
      </thead>
      <tbody>
        {keys.map((key) => (
          <tr key={key}>
            <td>{PART_NAMES[key]}</td>
            <td class="size">{sizeText(memory.parts[key])}</td>
            <td class="share">
              <i style={{ width: `${(100 * memory.parts[key]) / largest}%`, background: `var(--${COLOURS[key]})` }} />
            </td>
            <td class="size">{sizeText(memory.host_parts[key])}</td>
          </tr>
        ))}
      </tbody>
      <tfoot>
        <tr>
          <td>total</td>
          <td class="size">{sizeText(memory.peak_bytes)}</td>
          <td />
          <td class="size">{sizeText(memory.host_peak_bytes)}</td>
        </tr>
      </tfoot>
    </table>
  );
}

export function MemoryPane() {
  const memory = useStore().trace.document.verdict.memory as MemoryAccount;
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it
    <div class="list account" tabIndex={0}>
      <PartsTable memory={memory} />
      {memory.largest.length > 0 && (
        <table>
          <caption>The largest tensors at the peak</caption>
          <tbody>
            {memory.largest.map((tensors, at) => (
              <tr key={at}>
                <td class="size">{bytesText(tensors.nbytes)}</td>
                <td>
                  {PART_NAMES[tensors.part] ?? tensors.part} <code>{tensorsText(tensors)}</code>{" "}
                  <span class="soft">
                    from{" "}
                    {tensors.site?.user ? <SourceLink frame={tensors.site} /> : <Prose text={originText(tensors)} />}
                  </span>
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {memory.traffic.length > 0 && (
        <table class="traffic">
          <caption>Traffic</caption>
          <tbody>
            {memory.traffic.map((traffic, at, all) => (
              <tr key={at}>
                <td>{all[at - 1]?.first_step !== traffic.first_step && stepsText(traffic)}</td>
                <td>
                  <code>{traffic.operation}</code>
                </td>
                <td class="size">{bytesText(traffic.nbytes)}</td>
                <td class="soft">in {counted(traffic.calls, "call")}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      <p class="soft">Not counted: {memory.left_out}.</p>
    </div>
  );
}
