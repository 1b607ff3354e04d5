// Brings a new report into view, unless the reader has turned to something else since they ran its cell.
import { originOf } from "./cells";
import { forEachSession, type Panel } from "./jupyter";

const GAP = 8;
/** Of what a run printed, which is its answer when nothing is wrong. */
const OUTPUT_PIXELS = 180;
/** For so long JupyterLab goes on scrolling to the active cell when outputs change size. */
const SETTLING_MILLISECONDS = 1000;
const READER_EVENTS = ["wheel", "touchmove", "pointerdown", "keydown"];
const undisturbed = new WeakSet<Panel>();

export function followReader(): void {
  forEachSession((session, panel) => {
    session.iopubMessage.connect((_, { header }) => header.msg_type === "execute_input" && undisturbed.add(panel));
    const disturb = ({ type, target }: Event) => {
      // A click in an output, as on a paused run's Continue, leaves the reader waiting for what comes of it.
      if (type === "pointerdown" && (target as Element).closest(".jp-OutputArea")) undisturbed.add(panel);
      else undisturbed.delete(panel);
    };
    for (const type of READER_EVENTS) panel.node.addEventListener(type, disturb, { capture: true, passive: true });
  });
}

export function land(element: HTMLElement, isClean: boolean): void {
  const { panel, own } = originOf(element);
  if (!panel) return;
  const { widgets, activeCellIndex, outerNode } = panel.content;
  // Shift+Enter goes on to the next cell. From further away, as after Run All, the page stays where it is.
  const ahead = activeCellIndex - widgets.findIndex((cell) => cell.model.id === own);
  if (ahead !== 0 && ahead !== 1) return;
  const until = performance.now() + SETTLING_MILLISECONDS;
  const scroll = () => {
    if (!undisturbed.has(panel) || !element.isConnected || performance.now() > until) return;
    const [report, window] = [element.getBoundingClientRect(), outerNode.getBoundingClientRect()];
    const output = element.closest(".jp-OutputArea")?.getBoundingClientRect() ?? report;
    const top = isClean ? Math.max(output.top, report.top - OUTPUT_PIXELS) : report.top;
    const by = Math.min(top - window.top - GAP, Math.max(report.bottom - window.bottom + GAP, 0));
    if (Math.abs(by) >= 1) outerNode.scrollTop += by;
    requestAnimationFrame(scroll);
  };
  scroll();
}
