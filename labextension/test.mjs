// Runs tests/**/*.test.ts under node's test runner. Node 20 cannot load TypeScript, so esbuild bundles them first.
import { spawnSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { build } from "esbuild";

// One bundle, because the runner starts a process for each file, which takes longer than the tests do.
const outfile = "lib/tests.mjs";
const files = readdirSync("tests", { recursive: true }).filter((file) => file.endsWith(".test.ts"));
const imports = files.sort().map((file) => `import ${JSON.stringify(`./${file}`)};`);
await build({
  stdin: { contents: imports.join("\n"), resolveDir: "tests" },
  outfile,
  bundle: true,
  platform: "node",
  format: "esm",
  sourcemap: "inline",
});

// Arguments go to the runner: `npm test -- --test-name-pattern=lane`.
const command = ["--enable-source-maps", "--test", "--test-reporter=spec", ...process.argv.slice(2), outfile];
process.exit(spawnSync(process.execPath, command, { stdio: "inherit" }).status ?? 1);
