// Builds the prebuilt extension. Its viewer.js and plotly.js also serve the page, the cell's HTML and the widget.
import { readFileSync, writeFileSync } from "node:fs";
import { build, transformSync } from "esbuild";

const target = "../zeroscope/labextension";
const read = (path) => readFileSync(path, "utf8");
const licence = (name) => `/*! ${name}\n${read(`node_modules/${name}/LICENSE`).trim()}\n*/`;

// The viewer lives in a shadow root, so its styles travel as one string.
const styles = {
  name: "styles",
  setup: (bundler) =>
    bundler.onLoad({ filter: /\.css$/ }, ({ path }) => ({
      contents: transformSync(read(path), { loader: "css", minify: true, target: "chrome111" }).code,
      loader: "text",
    })),
};
const shared = { bundle: true, minify: true, format: "iife", target: "es2022", legalComments: "none" };

await build({
  ...shared,
  entryPoints: ["src/index.ts"],
  globalName: "viewer",
  outfile: `${target}/static/viewer.js`,
  // One function holds it all, so that a running viewer can put its own source into a page that it saves.
  banner: { js: "function zeroscopeViewer() {" },
  footer: { js: `${["preact", "@preact/signals"].map(licence).join("\n")}\nreturn viewer;\n}` },
  loader: { ".html": "text" },
  plugins: [styles],
});
await build({ ...shared, entryPoints: ["src/lab/remoteEntry.ts"], outfile: `${target}/static/remoteEntry.js` });

writeFileSync(`${target}/static/page.html`, read("src/hosts/page.html"));

// plotly.js sets `window.Plotly`, which may belong to the user's own, fuller plotly: give it a name of ours.
const plotly = read("node_modules/plotly.js-basic-dist-min/plotly-basic.min.js");
const renamed = plotly.replace("window.Plotly = Plotly;", "");
if (renamed === plotly) throw new Error("plotly.js no longer sets window.Plotly in the way that this script expects");
writeFileSync(
  `${target}/static/plotly.js`,
  `(function (module) {\n${renamed}\nwindow.zeroscopePlotly = module.exports;\n})({ exports: {} });\n${licence("plotly.js-basic-dist-min")}\n`,
);

const manifest = {
  name: "zeroscope",
  version: read("../zeroscope/version.py").match(/__version__ = "(.+)"/)[1],
  description: JSON.parse(read("package.json")).description,
  jupyterlab: { _build: { load: "static/remoteEntry.js", extension: "./extension", mimeExtension: "./mimeExtension" } },
};
writeFileSync(`${target}/package.json`, `${JSON.stringify(manifest, null, 2)}\n`);
