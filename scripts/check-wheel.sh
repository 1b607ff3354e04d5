#!/usr/bin/env bash
# Builds the wheel from the source archive, and uses it away from the checkout, with .venv's dependencies.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m build --outdir "$scratch" "$root" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
cd "$scratch"
"$python" -m pip install --quiet --disable-pip-version-check --no-deps --target site ./zeroscope-*.whl
# The scripts' names hold hashes, so JupyterLab must get exactly the files that the manifest was built with.
diff -r "$root/zeroscope/labextension" site/share/jupyter/labextensions/zeroscope

export PYTHONPATH="$scratch/site"
"$python" -c 'import os, zeroscope; assert zeroscope.__file__.startswith(os.environ["PYTHONPATH"]), zeroscope.__file__'
"$python" -m zeroscope demo -o demo.html >demo.log || { cat demo.log; exit 1; }
"$python" -m zeroscope report demo.html | grep 'unguarded-read'
