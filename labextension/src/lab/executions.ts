// Which cell each execution count came from, and which reports are new, as the kernels' messages tell this page.
import { forEachSession, type Kernel, type Message, type Panel } from "./jupyter";

export const MIME = "application/vnd.zeroscope+json";

const cellIds = new WeakMap<Panel, Map<number, string>>();
const arrivals = new Set<string>();

/** A packed trace ends with its checksum and its length. */
function fingerprint(payload: unknown): string {
  return String((payload as { document?: unknown })?.document).slice(-64);
}

/** The id of the cell that last ran under this count, if this page ran it. */
export function cellIdOf(panel: Panel, count: number): string | undefined {
  return cellIds.get(panel)?.get(count);
}

/** True, once, for a report that a kernel has just sent; false for one from a saved notebook or a copied cell. */
export function takeArrival(payload: unknown): boolean {
  return arrivals.delete(fingerprint(payload));
}

export function followExecutions(): void {
  forEachSession((session, panel) => {
    const ids = new Map<number, string>();
    const requests = new Map<string | undefined, string>();
    cellIds.set(panel, ids);
    const hear = (_: unknown, { msg: { header, parent_header, metadata, content } }: { msg: Message }) => {
      if (header.msg_type === "execute_request" && metadata.cellId) requests.set(header.msg_id, metadata.cellId);
      if (header.msg_type === "execute_input") {
        const id = requests.get(parent_header.msg_id);
        requests.delete(parent_header.msg_id);
        if (id) ids.set(Number(content.execution_count), id);
        else ids.delete(Number(content.execution_count));
      }
      const payload = (content.data as Record<string, unknown> | undefined)?.[MIME];
      if (payload) arrivals.add(fingerprint(payload));
    };
    let heard: Kernel | null | undefined;
    const listen = () => {
      heard?.anyMessage.disconnect(hear);
      heard = session.session?.kernel;
      heard?.anyMessage.connect(hear);
    };
    session.kernelChanged.connect(listen);
    listen();
  });
}
