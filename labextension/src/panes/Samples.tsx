// The Samples tab: each rank's first sample indices in each epoch, and digests of what its model was called on.
import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { type Cell, type EpochTable, epochTables, inputRows, type SampleRow } from "../model/samples";
import { counted } from "../model/text/formatting";
import { innermostUserFrame } from "../model/trace";
import { useStore } from "./context";

const MOST_RANKS = 16;
const MOST_CELLS = 128;

function Rows({ rows, cell }: { rows: SampleRow[]; cell: (cell: Cell, rank: number) => ComponentChildren }) {
  return (
    <div class="sample-rows">
      <table>
        {rows.slice(0, MOST_RANKS).map(({ rank, groups }) => (
          <tr key={rank}>
            <th scope="row">rank {rank}</th>
            {groups.slice(0, Math.ceil(MOST_CELLS / (groups[0]?.length || 1))).map((group, at) => (
              <td key={at}>{group.slice(0, MOST_CELLS).map((one) => cell(one, rank))}</td>
            ))}
          </tr>
        ))}
      </table>
      {rows.length > MOST_RANKS && <p class="soft">and {counted(rows.length - MOST_RANKS, "more rank")}</p>}
    </div>
  );
}

function EpochSamples({ table: { epoch, stack, rows }, number }: { table: EpochTable; number: number }) {
  const site = innermostUserFrame(useStore().trace.stack(stack));
  const { size, subset_size } = epoch.source;
  const length = subset_size < 0 ? size : subset_size;
  const facts = [
    site && `the loop at line ${site.line}`,
    length > 0 && counted(length, "sample"),
    ...epoch.splits.map((split) => `${counted(split.parts, "part")} by ${split.by}`),
  ];
  return (
    <section>
      <h3>
        Epoch {number} <span class="soft">{facts.filter(Boolean).join(", ")}</span>
      </h3>
      {epoch.indices.length ? (
        <Rows rows={rows} cell={({ value, shared }) => <span class={shared ? "shared" : ""}>{value}</span>} />
      ) : (
        <p class="soft">This loader's samples have no indices.</p>
      )}
    </section>
  );
}

export function Samples() {
  const store = useStore();
  const { ranks } = store.trace;
  const [epochs, inputs] = useMemo(() => [epochTables(ranks), inputRows(ranks)] as const, [ranks]);
  const digest = ({ value, shared, position }: Cell, rank: number) => (
    <button type="button" class={shared ? "shared" : ""} onClick={() => store.jump({ rank, position })}>
      {value.toString(16).padStart(8, "0").slice(0, 4)}
    </button>
  );
  return (
    <div class="samples">
      <p class="soft">
        The start of what each rank trained on, batch by batch. <span class="shared">Marked</span>: another rank had it
        too.
      </p>
      {epochs.map((table, at) => (
        <EpochSamples key={at} table={table} number={at + 1} />
      ))}
      {inputs.length > 0 && (
        <section>
          <h3>
            Model inputs <span class="soft">a digest for each call</span>
          </h3>
          <Rows rows={inputs} cell={digest} />
        </section>
      )}
    </div>
  );
}
