#!/usr/bin/env bash
# Installs zeroscope and its test tools into .venv if need be, then runs pytest with these arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh test
export PATH="$PWD/.venv/bin:$PATH"
# Two workers, each with whole files, as a file's tests share their runs. `-n 0` overrides that.
exec python -m pytest -n 2 --dist loadfile "$@"
