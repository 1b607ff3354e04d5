// A difference from the unsharded run or from one rank, as a sentence.
import type { Difference } from "../../trace/schema";

export function differenceText(difference: Difference): string {
  const { quantity, rank, name, module, model, file, sharded, unsharded } = difference;
  if (difference.on_one_rank) {
    if (quantity === "gradient") return `the gradient${name && ` of \`${name}\``} is ${sharded} the one-rank gradient`;
    return `the ${quantity === "schedule" ? "learning rate" : "program"} ${sharded}; on one rank it ${unsharded}`;
  }
  if (quantity === "printed") return `rank ${rank} prints ${sharded}; unsharded it prints ${unsharded}`;
  if (quantity === "ending") return `the program ${sharded}; unsharded it ${unsharded}`;
  const subject =
    quantity === "saved"
      ? `${name ? `\`${name}\`` : "the tensor"} in ${file}`
      : quantity === "weight" || quantity === "buffer"
        ? `\`${name}\``
        : `the ${quantity} of \`${name || module || model}\``;
  return `${subject} is ${sharded}; unsharded it is ${unsharded}`;
}
