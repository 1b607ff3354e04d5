// What differs between the places in which the viewer is mounted.

export interface Host {
  /** It fills its element, as a page or a document tab does, rather than take the height that it needs. */
  fill: boolean;
  /** Opens the same report as a tab of the application. */
  openTab?: () => void;
  /** The source of plotly.js. */
  plotly?: () => Promise<string>;
  /** Has Python write a report. Only a widget has a kernel to ask. */
  report?: (format: string) => Promise<string>;
}
