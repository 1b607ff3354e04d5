#!/usr/bin/env bash
# Installs zeroscope into .venv if need be, then runs `zeroscope demo` with these arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bash "$root/scripts/install.sh"
export PATH="$root/.venv/bin:$PATH"
exec zeroscope demo "$@"
