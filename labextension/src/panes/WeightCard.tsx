// One weight at the cursor: its shape, its tags, its shards and what its state means.

import { sizeOf } from "../model/sizes";
import { explainCut, explainState } from "../model/text/displayState";
import { bytesText, shapeText } from "../model/text/formatting";
import type { TrainingState } from "../model/training";
import { useStore } from "./context";
import { Icon } from "./controls/Icon";
import { Prose } from "./controls/Prose";
import { ShardBar, useDisplayState, useGatheredShape } from "./ShardBar";

const TRAINING_MEANINGS: Record<TrainingState, string> = {
  "": "",
  "gradient computed": "No step has applied it yet. ZeRO keeps it in the optimizer's partitions, and not in .grad",
  updated: "The last optimizer step applied its gradient",
  "step skipped": "The gradients overflowed, so the last step left it as it was",
};

export function WeightTags({ weight: id }: { weight: number }) {
  const store = useStore();
  const { names, persistent, offload, trainable, placement } = store.trace.document.parameters[id];
  const training = store.rank.value?.training.stateAt(id, store.cursor.value.position) ?? "";
  const tags = [
    [names.length > 1 && "tied", `One weight with several names: ${names.join(", ")}`],
    [persistent && "persistent", "It is small enough to be kept whole between uses"],
    [offload && `on ${offload}`, "Its shard is offloaded from the compute device"],
    [!trainable && "frozen", "It needs no gradient"],
    [training, TRAINING_MEANINGS[training]],
    [placement, "Its layout on the device mesh"],
  ].filter(([name]) => name) as string[][];
  return (
    <>
      {tags.map(([name, meaning]) => (
        <span key={name} class="tag" title={meaning}>
          {name}
        </span>
      ))}
    </>
  );
}

export function WeightCard({ weight: id }: { weight: number }) {
  const store = useStore();
  const weight = store.trace.document.parameters[id];
  const displayState = useDisplayState(id);
  const shard = store.rank.value?.shards.get(id);
  const { rank } = store.cursor.value;
  const shape = store.rank.value?.shapeOf(id) ?? weight.shape;
  const gathered = useGatheredShape(id);
  const cut = shard && explainCut(store.trace.document, weight, shard);
  const own = !shard
    ? ""
    : gathered
      ? ` This rank keeps ${shapeText(shard.shape)}, and has ${shapeText(gathered)} once gathered.`
      : displayState === "sharded"
        ? ` This rank's own slice is ${shapeText(shard.shape)}.`
        : "";
  return (
    <figure class="weight">
      <figcaption>
        <Prose text={`\`${store.trace.tree.nodesOfWeight[id][0].path}\``} />
        <span class="soft">
          {shapeText(shape)} · {weight.dtype} · {bytesText(sizeOf({ ...weight, shape }))}
        </span>
        <WeightTags weight={id} />
      </figcaption>
      <ShardBar weight={id} labelled />
      {cut && <p class="soft">{cut}</p>}
      <p data-longest={`in flight on rank ${rank}. ... ${explainState(weight, "partitioned")}${own}`}>
        <span>
          <b class="state" data-look={displayState}>
            <Icon name={displayState} />
            {displayState === "absent" ? "not there" : displayState} on rank {rank}.
          </b>{" "}
          {explainState(weight, displayState)}
          {own}
        </span>
      </p>
    </figure>
  );
}
