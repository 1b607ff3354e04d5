#!/usr/bin/env bash
# Installs zeroscope from this checkout into .venv. Usage: scripts/install.sh [EXTRAS], such as "test,lint".
# Set PYTHON to choose the interpreter. A second run with nothing changed returns at once.
set -euo pipefail
cd "$(dirname "$0")/.."

TORCH=2.13.0
extras=${1:-}

find_python() {
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "zeroscope needs Python 3.11 or newer. Install one, or name it in PYTHON." >&2
    return 1
}

pip() {
    .venv/bin/python -m pip --disable-pip-version-check "$@"
}

install_torch() {
    if [ "$(uname -s)" != Linux ] || [ -e /dev/nvidiactl ] || [ -e /dev/dxg ]; then
        pip install --quiet "torch==$TORCH"
        return
    fi
    # PyPI's Linux build brings gigabytes of CUDA libraries. Look for a CPU build first: where pip
    # already looks, then in PyTorch's own index.
    pip install --quiet "torch==$TORCH+cpu" 2>/dev/null && return
    pip install --quiet --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$TORCH+cpu" && return
    echo "No CPU build of torch $TORCH was found, so the default build is installed." >&2
    pip install --quiet "torch==$TORCH"
}

# The extension is copied into .venv, so a change to it calls for a new install too.
wanted="$(cat pyproject.toml scripts/install.sh scripts/tested.txt zeroscope/labextension/package.json | cksum) $PWD"
stamps=(.venv/installed-plain)
for extra in ${extras//,/ }; do
    stamps+=(".venv/installed-$extra")
done
[ "$(cat "${stamps[@]}" 2>/dev/null | grep -cxF "$wanted")" = ${#stamps[@]} ] && exit 0

if ! pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv .venv
fi
if ! pip show --quiet torch 2>/dev/null; then
    echo "Installing torch into .venv" >&2
    install_torch
fi
echo "Installing zeroscope and its dependencies into .venv; this takes a few minutes" >&2
pip install --quiet --constraint scripts/tested.txt --editable ".${extras:+[$extras]}"
echo "$wanted" | tee "${stamps[@]}" >/dev/null
