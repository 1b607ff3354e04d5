// Builds the prebuilt extension. Its viewer and its plotly.js also serve the page, the cell's HTML and the widget.
import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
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
const shared = { bundle: true, minify: true, format: "iife", target: "es2022", legalComments: "none", write: false };
const bundle = async (options) => (await build({ ...shared, ...options })).outputFiles[0].text;

const files = { "page.html": read("src/hosts/page.html") };

/** JupyterLab lets browsers keep an extension's files for a year, so a script that changes needs a new name. */
function addScript(stem, text) {
  const name = `${stem}.${createHash("sha256").update(text).digest("hex").slice(0, 16)}.js`;
  files[name] = text;
  return name;
}

const viewer = await bundle({
  entryPoints: ["src/index.ts"],
  globalName: "viewer",
  // One function holds it all, so that a running viewer can put its own source into a page that it saves.
  banner: { js: "function zeroscopeViewer() {" },
  footer: { js: `${["preact", "@preact/signals"].map(licence).join("\n")}\nreturn viewer;\n}` },
  loader: { ".html": "text" },
  plugins: [styles],
});

// plotly.js sets `window.Plotly`, which may belong to the user's own, fuller plotly: give it a name of ours.
const plotly = read("node_modules/plotly.js-basic-dist-min/plotly-basic.min.js");
const renamed = plotly.replace("window.Plotly = Plotly;", "");
if (renamed === plotly) throw new Error("plotly.js no longer sets window.Plotly in the way that this script expects");

const scripts = {
  "viewer.js": addScript("viewer", viewer),
  "plotly.js": addScript(
    "plotly",
    `(function (module) {\n${renamed}\nwindow.zeroscopePlotly = module.exports;\n})({ exports: {} });\n${licence("plotly.js-basic-dist-min")}\n`,
  ),
};
// The entry holds the other two names, so its own changes with either.
const entry = addScript(
  "remoteEntry",
  await bundle({ entryPoints: ["src/lab/remoteEntry.ts"], define: { SCRIPTS: JSON.stringify(scripts) } }),
);

rmSync(`${target}/static`, { recursive: true, force: true });
mkdirSync(`${target}/static`, { recursive: true });
for (const [name, text] of Object.entries(files)) writeFileSync(`${target}/static/${name}`, text);

const manifest = {
  name: "zeroscope",
  version: read("../zeroscope/version.py").match(/__version__ = "(.+)"/)[1],
  description: JSON.parse(read("package.json")).description,
  jupyterlab: { _build: { load: `static/${entry}`, extension: "./extension", mimeExtension: "./mimeExtension" } },
  zeroscope: { scripts },
};
writeFileSync(`${target}/package.json`, `${JSON.stringify(manifest, null, 2)}\n`);
