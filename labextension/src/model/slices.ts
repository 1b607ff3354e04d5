// Which rank holds which slice of a weight, and what a gather gives a rank where tensor parallelism cuts it too.
import type { Parameter, Shard } from "../trace/schema";
import { numel } from "./sizes";

/** From and to, as shares of the whole. */
type Range = [number, number];

export interface Slice {
  ranks: number[];
  shard: Shard;
  across: Range;
  /** Less than all only for a weight that is cut along two dimensions. */
  down: Range;
}

const MAX_SLICES = 256;

/** The dimension of a second cut, or -1. */
export function secondDim({ shape }: Parameter, shard: Shard): number {
  return shard.dim < 0 ? -1 : shard.shape.findIndex((size, at) => at !== shard.dim && size !== shape[at]);
}

export function slicesOf(weight: Parameter, shards: [rank: number, shard: Shard][]): Slice[] {
  const slices = new Map<string, Slice>();
  const share = (from: number, to: number, length: number): Range => [from / length, Math.min(to / length, 1)];
  for (const [index, [rank, shard]] of shards.entries()) {
    const second = secondDim(weight, shard);
    const first = share(shard.start, shard.stop, weight.shape[shard.dim] ?? numel(weight.shape));
    let [across, down]: Range[] = [first, [0, 1]];
    if (second >= 0) {
      // A trace without offsets does not say where the second cut lies, so ranks take its pieces in turn.
      const before = () => shards.slice(0, index).filter(([, other]) => other.start === shard.start).length;
      const start = shard.offsets[second] ?? (before() * shard.shape[second]) % weight.shape[second];
      [across, down] = [share(start, start + shard.shape[second], weight.shape[second]), first];
    }
    const slice = slices.get(`${across} ${down}`) ?? { ranks: [], shard, across, down };
    slice.ranks.push(rank);
    if (across[1] > across[0] && down[1] > down[0]) slices.set(`${across} ${down}`, slice);
  }
  return [...slices.values()].slice(0, MAX_SLICES);
}

/** The slices that a gather joins on a rank: all of them, or those of its own tensor-parallel piece. */
export function joinedOn(rank: number, weight: Parameter, slices: Slice[]): Slice[] {
  const piece = ({ across: [from, to] }: Slice) => Math.floor(((from + to) / 2) * weight.gathered_shards);
  const own = slices.find(({ ranks }) => ranks.includes(rank));
  return slices.filter((slice) => weight.gathered_shards <= 1 || (own && piece(slice) === piece(own)));
}

export function joinedShape(joined: Slice[]): number[] | undefined {
  const length = joined.reduce((sum, { shard }) => sum + shard.stop - shard.start, 0);
  return joined[0]?.shard.shape.map((size, at) => (at === joined[0].shard.dim ? length : size));
}
