// How a viewer asks the JupyterLab extension to show a line of a cell. An event reaches it from any host on the page.

export interface CellLine {
  /** `<cell N>`. */
  file: string;
  /** The text that the cell had when it ran. */
  source: string;
  line: number;
}

const REVEAL = "zeroscope-reveal";

export function canReveal(): boolean {
  return "zeroscopeLab" in document.body.dataset;
}

export function revealCell(from: Element, detail: CellLine): void {
  from.dispatchEvent(new CustomEvent(REVEAL, { detail, bubbles: true, composed: true }));
}

export function onReveal(listener: (wanted: CellLine, from: Node) => void): void {
  document.body.dataset.zeroscopeLab = "";
  document.addEventListener(REVEAL, (event) => listener((event as CustomEvent<CellLine>).detail, event.target as Node));
}
