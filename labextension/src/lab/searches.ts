// Follows the kernel's search for a patch, of which zeroscope/api/fixing/cells.py tells a few times a second.
import type { Searches } from "../hosts/host";
import type { Message } from "./jupyter";
import { notebookKernel } from "./python";

type Transient = { "zeroscope-search"?: { run: string; text: string } } | undefined;

export function searchesFor(element: HTMLElement): Searches {
  return {
    follow(runId, onStage) {
      const kernel = notebookKernel(element);
      const hear = (_: unknown, { msg }: { msg: Message }) => {
        const stage = (msg.content.transient as Transient)?.["zeroscope-search"];
        if (stage?.run === runId) onStage(stage.text);
      };
      kernel?.anyMessage.connect(hear);
      return () => kernel?.anyMessage.disconnect(hear);
    },
    cancel: () => notebookKernel(element)?.interrupt(),
  };
}
