#!/usr/bin/env bash
# Installs zeroscope and its test tools into .venv if need be, then runs pytest with these arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh test
export PATH="$PWD/.venv/bin:$PATH"
exec python -m pytest "$@"
