// Loads plotly.js once for all the viewers on a page.

type Click = { points: { customdata?: string | number[] }[] };

export interface Plot extends HTMLElement {
  layout: { xaxis: { range: [number, number] } };
  on(event: "plotly_click" | "plotly_afterplot", listener: (click: Click) => void): void;
}

export interface Plotly {
  newPlot(element: HTMLElement, data: object[], layout: object, config: object): Promise<Plot>;
  purge(element: HTMLElement): void;
}

declare global {
  var zeroscopePlotly: Plotly | undefined;
}

export async function loadPlotly(source: () => Promise<string>): Promise<Plotly> {
  if (!window.zeroscopePlotly) {
    const textContent = await source();
    document.head.appendChild(Object.assign(document.createElement("script"), { textContent })).remove();
  }
  if (!window.zeroscopePlotly) throw new Error("this page does not let it run");
  return window.zeroscopePlotly;
}
