"""What `accelerate launch` makes of its options and its configuration file: variables for the ranks."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import yaml

from zeroscope.errors import LaunchError
from zeroscope.patching.patches import Function, Patches

_OURS = ("MASTER_", "OMP_", "KMP_", "CCL_", "PYTHONPATH")
"""Prefixes of variables to leave alone: zeroscope sets the rendezvous, the thread counts and the path itself."""


def _unused_section(options: Any) -> str:
    """A sentence for the report, if the file configures a system that its `distributed_type` does not switch on."""
    if not options.config_file:
        return ""
    with open(options.config_file, "rb") as file:
        settings = yaml.safe_load(file)
    for system, is_on in (("DeepSpeed", options.use_deepspeed), ("FSDP", options.use_fsdp)):
        section, kind = f"{system.lower()}_config", settings.get("distributed_type")
        if settings.get(section) and not is_on:
            return (
                f"The program ran without {system}: {options.config_file} has a `{section}`, but its "
                f"`distributed_type` is {f'`{kind}`' if kind else 'empty'}. Set that to `{system.upper()}`."
            )
    return ""


def intercept(patches: Patches, module: ModuleType, launch: Callable[[Any], None]) -> None:
    """`launch_command` then sets the variables in this process, and calls `launch` with the options."""
    from accelerate.utils import launch as environments

    def on_this_machine(original: Function) -> Function:
        def validate(options: Any) -> Any:
            options.num_processes = int(os.environ["WORLD_SIZE"])
            options.num_machines, options.machine_rank, options.gpu_ids = 1, 0, "all"
            options.multi_gpu = options.multi_gpu and options.num_processes > 1
            validated = original(options)
            options.unused_section = _unused_section(options)
            options.enable_cpu_affinity, options.mpirun_hostfile = False, None
            return validated

        return validate

    def launcher(prepare: Function) -> Function:
        def launch_here(options: Any) -> None:
            prepared = prepare(options)
            variables = prepared if isinstance(prepared, dict) else prepared[1]
            os.environ.update({name: text for name, text in variables.items() if not name.startswith(_OURS)})
            launch(options)

        return launch_here

    def refuse(*_: Any) -> None:
        raise ValueError("it is for TPUs or SageMaker")

    patches.wrap(module, "_validate_launch_command", on_this_machine)
    patches.replace(environments, "is_port_in_use", lambda *_: False)
    patches.replace(module, "multi_gpu_launcher", launcher(environments.prepare_multi_gpu_env))
    patches.replace(module, "deepspeed_launcher", launcher(environments.prepare_deepspeed_cmd_env))
    patches.replace(module, "simple_launcher", launcher(environments.prepare_simple_launcher_cmd_env))
    for name in ("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"):
        patches.replace(module, name, refuse)


def apply_config_file(path: str) -> Any:
    """Set the file's variables in this process. Returns the options that accelerate read from it."""
    from accelerate.commands import launch as module

    patches, found = Patches(), list[Any]()
    intercept(patches, module, found.append)
    try:
        module.launch_command(module.launch_command_parser().parse_args(["--config_file", path, "program"]))
    except Exception as error:
        raise LaunchError(f"accelerate cannot use {path}: {' '.join(str(error).split())}") from None
    finally:
        patches.undo()
    return found[0]
