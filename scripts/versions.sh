#!/usr/bin/env bash
# Runs the faulty and the planted programs against each set of library versions that docs/versions.md lists.
# Each set is installed beside .venv, not into it. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! command -v numactl >/dev/null; then
    echo "DeepSpeed 0.14 runs numactl on the CPU. Install that program first." >&2
    exit 2
fi
bash scripts/install.sh test

sets=(
    "deepspeed==0.14.4"
    "deepspeed==0.16.0"
    "deepspeed==0.18.0"
    "transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 peft==0.17.1 trl==0.24.0 datasets==3.6.0"
    ""
)
tests=(
    tests/integration/analysis/test_misuses.py::test_the_misuse_is_the_first_finding
    tests/integration/analysis/test_planted.py
    tests/integration/analysis/test_ranks.py
    tests/integration/analysis/test_libraries.py::test_wrong_use_is_found_at_the_users_line
)
failed=0
for packages in "${sets[@]}"; do
    folder="$PWD/.venv/versions/$(echo "$packages" | cksum | cut -d' ' -f1)/site-packages"
    if [ -n "$packages" ] && [ ! -d "$folder" ]; then
        # shellcheck disable=SC2086
        .venv/bin/python -m pip install --quiet --no-deps --target "$folder" $packages
    fi
    printf '\n== %s\n' "${packages:-the versions in .venv}"
    case $packages in
        # It fails by itself on a module that returns a dataclass, and on gathering a new embedding. After a skipped
        # batch its ranks wait in two groups, and the finding stands at the other rank's line.
        deepspeed==0.14.4) chosen="not custom and not (resize and engine) and not skipped" ;;
        # Its loader lacks the fault that this program shows in Transformers 5.
        transformers==4.*) chosen="not initialisation" ;;
        *) chosen="" ;;
    esac
    # .venv's huggingface_hub announces a pytest plugin that an older one lacks.
    PYTHONPATH="$folder" bash scripts/test.sh -q -p no:huggingface_hub -k "$chosen" "${tests[@]}" "$@" || failed=1
done
exit "$failed"
