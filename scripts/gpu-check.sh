#!/usr/bin/env bash
# Checks the CUDA path on a machine with one GPU or more, with no network and nothing installed into its Python.
#   scripts/gpu-check.sh --prepare   where there is a network: puts the wheels that it needs into .wheels/
#   scripts/gpu-check.sh             on the GPU machine, whose python3 is 3.12 with torch, Transformers and pytest
#   scripts/gpu-check.sh --rehearse  the same programs on CPU ranks
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if [ "${1:-}" = --prepare ]; then
    rm -rf .wheels
    DS_BUILD_OPS=0 DS_ACCELERATOR=cpu "$python" -m pip wheel --quiet --no-deps -w .wheels -c scripts/tested.txt deepspeed
    "$python" -m pip download --quiet --only-binary :all: --python-version 3.12 -d .wheels -c scripts/tested.txt \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        cloudpickle einops executing hjson landlock msgpack msgspec psutil py-cpuinfo pydantic pytest-timeout pyyaml xxhash
    du -sh .wheels
    exit
fi

device=$([ "${1:-}" = --rehearse ] && echo cpu || echo cuda)
[ -d .wheels ] || { echo "There is no .wheels/. Run scripts/gpu-check.sh --prepare where there is a network." >&2; exit 2; }
[ "$device" = cpu ] || "$python" -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m pip install --quiet --no-index --no-deps --target "$scratch/site-packages" .wheels/*.whl
export PYTHONPATH="$PWD:$scratch/site-packages"

failed=0
timeout 330 "$python" -m pytest -q tests/gpu -k "$device" --timeout 100 -p no:cacheprovider || failed=1
timeout 120 "$python" benchmarks/gpu.py "$device" || failed=1
echo "The check on $device took $SECONDS s and $([ $failed = 0 ] && echo passed || echo FAILED)."
exit "$failed"
