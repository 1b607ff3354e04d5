// What the build provides: styles and the page's template as strings, and the function that wraps the bundle.
declare module "*.css" {
  const text: string;
  export default text;
}

declare module "*.html" {
  const text: string;
  export default text;
}

declare function zeroscopeViewer(): typeof import("./index");

/** The names that the built scripts have, each with a hash of its content. Only the JupyterLab entry has them. */
declare const SCRIPTS: Record<"viewer.js" | "plotly.js", string>;
