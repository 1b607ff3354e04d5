// A difference from the unsharded run, as a sentence.
import type { Difference } from "../../trace/schema";

export function differenceText({ quantity, rank, name, module, model, file, sharded, unsharded }: Difference): string {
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
