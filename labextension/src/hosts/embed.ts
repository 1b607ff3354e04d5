// Mounts the viewer on the standalone page, and on a cell's HTML output where there is no extension.
import { unpack } from "../trace/bytes";
import { mount } from "./mount";

function parseJson(json: string | undefined): unknown {
  try {
    return JSON.parse(json ?? "");
  } catch {
    return null;
  }
}

/** The viewer hides the element's own children, which are what shows where no script runs. */
export function embed(): void {
  const ownElement = document.currentScript?.previousElementSibling;
  const elements = ownElement?.matches("[data-zeroscope]")
    ? [ownElement]
    : document.querySelectorAll("[data-zeroscope]");
  for (const element of elements as Iterable<HTMLElement>) {
    if (element.shadowRoot) continue;
    const text = (selector: string) => element.querySelector(selector)?.textContent ?? undefined;
    const plotly = text(".zeroscope-plotly");
    const host = { fill: element.dataset.zeroscope === "page", plotly: plotly ? () => unpack(plotly) : undefined };
    const focus = () =>
      host.fill && element.shadowRoot?.querySelector<HTMLElement>(".app")?.focus({ preventScroll: true });
    mount(element, host)
      .show(parseJson(text(".zeroscope-envelope")), text("#zeroscope-trace"))
      .then(focus);
  }
}
