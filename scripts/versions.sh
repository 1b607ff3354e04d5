#!/usr/bin/env bash
# Checks capture, the dry run, --verify, fix and the stand-in for CUDA against the releases that docs/versions.md lists.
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
    tests/integration/capture/test_patches_land.py
    tests/integration/dry/test_sizes.py::test_a_read_is_an_error_on_a_large_weight_and_quiet_on_a_persistent_one
    tests/integration/dry/test_sizes.py::test_from_pretrained_needs_only_a_models_configuration
    tests/integration/verify/test_twin.py::test_a_finding_says_what_it_cost
    tests/integration/verify/test_twin.py::test_a_fault_that_no_rule_knows
    tests/integration/fix/test_fix.py::test_the_demo_gets_the_patch_that_the_readme_shows
    tests/integration/emulation/test_shims.py::test_deepspeeds_adam_makes_torchs_updates
    tests/integration/emulation/test_libraries.py::test_deepspeed_in_fp16_skips_a_step_that_overflows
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
        # It fails by itself on a module that returns a dataclass, and on gathering a new embedding.
        deepspeed==0.14.4) chosen="not custom and not (resize and engine)" ;;
        # Its loader lacks the fault that this program shows in Transformers 5.
        transformers==4.*) chosen="not initialisation" ;;
        *) chosen="" ;;
    esac
    # .venv's huggingface_hub announces a pytest plugin that an older one lacks.
    PYTHONPATH="$folder" bash scripts/test.sh -q -p no:huggingface_hub -k "$chosen" "${tests[@]}" "$@" || failed=1
done
exit "$failed"
