"""The errors with which the libraries refuse a call, each with its cause and its cures.

Each row has a trial of its name in `tests/support/refused_calls.py`, which raises it and follows all of its advice.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Final, NamedTuple

from zeroscope.formatting import counted
from zeroscope.trace.events import EngineName
from zeroscope.trace.verdict import Advice


class LibraryError(NamedTuple):
    modules: tuple[str, ...]
    """The exception passed through one of these modules or packages, below the user's innermost frame, if any are
    given."""
    type_name: str
    pattern: str
    """Searched for in the message, with its white space made single spaces. Its groups fill `why` and `advice`."""
    why: str
    advice: tuple[Advice, ...]
    function: str = ""
    """The function of those modules that it passed through, where that matters."""
    engine: EngineName | None = None
    on_some_ranks: bool = False
    """Other ranks did not raise it."""
    own_words: bool = True
    """The message alone tells this error from all others."""
    derive: Callable[[re.Match[str]], dict[str, object]] | None = None
    """More to fill in, worked out from the groups."""


def _batch_sizes(found: re.Match[str]) -> dict[str, object]:
    total, per_rank, ranks = int(found["total"]), int(found["micro"]) * int(found["steps"]), int(found["ranks"])
    fits = f". These settings are for {counted(total // per_rank, 'rank')}" if total % per_rank == 0 else ""
    if fits and ranks == 1:
        fits += ". If the job has that many, DeepSpeed did not see them: call `deepspeed.init_distributed()` first"
    return {"product": per_rank * ranks, "on": counted(ranks, "rank"), "fits": fits}


_COUNT = r"[1-9]\d{0,8}"
_DEEPSPEED = ("deepspeed",)
_C10D = ("torch.distributed.distributed_c10d",)
_DDP = ("torch.nn.parallel.distributed",)
_FSDP = ("torch.distributed.fsdp",)
_TENSOR_PARALLEL = ("torch.distributed.tensor.parallel",)
_ACCELERATE = ("accelerate",)

_GIVE_OPTIMIZER = (
    Advice("To train, give the optimizer with the model, to `deepspeed.initialize` or to `accelerator.prepare`."),
    Advice(
        "Or have `deepspeed.initialize` build one from the configuration:",
        '"optimizer": {{"type": "AdamW", "params": {{"lr": 1e-4}}}}',
    ),
)
_ROOT_FIRST = Advice(
    "Call the whole model once, on every rank, before any part of it is used alone:",
    "with torch.no_grad():\n    model(batch)",
)

ERRORS: Final = {
    # DeepSpeed's configuration
    "batch_sizes_disagree": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        rf"train_batch_size is not equal to micro_batch_per_gpu \* gradient_acc_step \* world_size "
        rf"(?P<total>{_COUNT}) != (?P<micro>{_COUNT}) \* (?P<steps>{_COUNT}) \* (?P<ranks>{_COUNT})",
        "`train_batch_size` is {total}, but micro-batches of {micro}, accumulated {steps} at a time on {on}, make "
        "{product}{fits}",
        (
            Advice(
                "Remove `train_batch_size`, so that it follows the number of ranks, and give only:",
                '"train_micro_batch_size_per_gpu": {micro}, "gradient_accumulation_steps": {steps}',
            ),
            Advice("Or, for {on} only, set `train_batch_size` to {product}."),
        ),
        derive=_batch_sizes,
    ),
    "no_batch_size": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        "Either train_batch_size or train_micro_batch_size_per_gpu needs to be provided",
        "DeepSpeed needs a batch size in its configuration, even when it builds no data loader",
        (Advice("Set `train_micro_batch_size_per_gpu` to the size of the batches that one rank's loader gives."),),
    ),
    "batch_too_small": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        "Micro batch size per gpu: 0 has to be greater than 0",
        "the micro-batch size is set to 0, or is worked out as 0: `train_batch_size` is less than the number of ranks "
        "times `gradient_accumulation_steps`",
        (Advice("Remove `train_batch_size`, and set `train_micro_batch_size_per_gpu` to 1 or more."),),
    ),
    "auto_batch_size": LibraryError(
        ("deepspeed.runtime.config",),
        "TypeError",
        "'str'",
        'a batch setting in the configuration is a string. DeepSpeed does not fill in "auto": only the Trainer and '
        "accelerate do, before they start it",
        (
            Advice(
                "Give whole numbers for those of `train_batch_size`, `train_micro_batch_size_per_gpu` and "
                "`gradient_accumulation_steps` that the configuration has."
            ),
        ),
        function="_configure_train_batch_size",
        own_words=False,
    ),
    "two_configurations": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        "we were given deepspeed configs in the deepspeed arguments and deepspeed.initialize",
        "`deepspeed.initialize` got one configuration in `args.deepspeed_config`, and another as an argument",
        (Advice("Give only one. To keep the argument, put this before the call:", "args.deepspeed_config = None"),),
    ),
    "configuration_not_found": LibraryError(
        _DEEPSPEED,
        "ValueError",
        "Expected a string path to an existing deepspeed config",
        "the configuration is neither a dict nor the path of a file that DeepSpeed can read. A relative path starts "
        "at the rank's working directory, not at the script",
        (Advice("Give the absolute path of a JSON file that every rank can read, or a dict."),),
    ),
    "unknown_setting": LibraryError(
        ("deepspeed.runtime.config_utils",),
        "ValidationError",
        r"for (?P<section>DeepSpeed\w{1,60}) (?P<key>[\w.]{1,80}) Extra inputs are not permitted",
        "`{section}` has no setting `{key}`: it is misspelt, in the wrong section, or of another DeepSpeed release",
        (Advice("Correct `{key}` in the configuration, or remove it."),),
    ),
    # DeepSpeed's optimizer, scheduler, loop and checkpoints
    "stage_needs_optimizer": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        r"zero stage (?P<stage>[12]) requires an optimizer",
        "ZeRO stage {stage} shards an optimizer's state, and this engine was given no optimizer",
        (*_GIVE_OPTIMIZER, Advice('For a model that is not trained, use a configuration with `"stage": 0`.')),
    ),
    "engine_without_optimizer": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        "must provide optimizer during init in order to use",
        "this engine was built with no optimizer, so it can only run forward",
        _GIVE_OPTIMIZER,
    ),
    "untested_optimizer": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        "You are using an untested ZeRO Optimizer",
        "ZeRO gives the optimizer flat pieces of the weights, and takes only the classes that it knows to work on them",
        (
            Advice(
                "If the optimizer updates each element on its own, as SGD and RMSprop do, allow it. One that uses a "
                "weight's shape or norm, as Adafactor and LAMB do, would compute something else:",
                '"zero_allow_untested_optimizer": true',
            ),
        ),
    ),
    "offload_with_own_optimizer": LibraryError(
        _DEEPSPEED,
        "ZeRORuntimeException",
        "You are using ZeRO-Offload with a client provided optimizer",
        "with `offload_optimizer` the step runs on the CPU, where DeepSpeed expects its own, faster `DeepSpeedCPUAdam`",
        (
            Advice(
                "To keep your optimizer, add at the top level of the configuration:",
                '"zero_force_ds_cpu_optimizer": false',
            ),
            Advice("Or remove `offload_optimizer`, if the optimizer's state fits on the device."),
        ),
    ),
    "empty_group_dropped": LibraryError(
        ("torch.optim.lr_scheduler",),
        "ValueError",
        r"zip\(\) argument 2 is longer than argument 1",
        "the scheduler has more learning rates than the optimizer has parameter groups. `deepspeed.initialize` drops "
        "each empty group, such as the no-decay group under LoRA, and a scheduler built before still counts it. A "
        "scheduler's state that was saved with more groups has the same effect",
        (
            Advice(
                "Leave the empty groups out before you build the optimizer and the scheduler:",
                'groups = [group for group in groups if group["params"]]',
            ),
        ),
        function="_update_lr",
        engine=EngineName.DEEPSPEED,
        own_words=False,
    ),
    "no_sync_under_zero": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        r"no_sync context manager is incompatible with gradient partitioning logic of ZeRO stage (?P<stage>\d)",
        "ZeRO stage {stage} keeps only a shard of the gradients on each rank, so it reduces them in every backward",
        (
            Advice(
                "Remove the `no_sync` block. Set `gradient_accumulation_steps` in the configuration, and call "
                "`engine.backward` and `engine.step` for every micro-batch."
            ),
        ),
    ),
    "loss_is_no_scalar": LibraryError(
        _DEEPSPEED,
        "AssertionError",
        r"loss must be a scalar tensor\. If you need to pass output gradients",
        "`engine.backward` takes a tensor of one element that has a graph. This loss has several elements, is no "
        "tensor, or has no graph: it was detached, made under `no_grad`, or comes from frozen weights only",
        (Advice("Compute the loss from trainable weights with gradients on, and reduce it to one element."),),
    ),
    "checkpoint_of_other_world": LibraryError(
        _DEEPSPEED,
        "ZeRORuntimeException",
        rf"used a DP world size of (?P<saved>{_COUNT}) but the current world size is (?P<ranks>{_COUNT})",
        "a ZeRO checkpoint has one shard for each data-parallel rank. This one has {saved}, and the job needs {ranks}",
        (
            Advice("Resume with a data-parallel size of {saved}."),
            Advice(
                "Or take only the weights, and start the optimizer anew. Load them into the unsharded model, before "
                "`deepspeed.initialize`:",
                "from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint\n"
                "model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder, tag))",
            ),
        ),
    ),
    "checkpoint_lacks_shards": LibraryError(
        _DEEPSPEED,
        "ValueError",
        rf"Expected (?P<saved>{_COUNT}) of '\*_optim_states\.pt' under .{{1,500}} but found (?P<found>\d{{1,9}}) files",
        "each of {saved} ranks wrote a shard of this checkpoint, and the folder has {found}. The ranks saved to "
        "different folders, as when each names one after its own clock, or to the disks of different machines",
        (
            Advice(
                "Save to the same folder on every rank, on a disk that all machines share. Have rank 0 choose it:",
                "names = [folder]\ntorch.distributed.broadcast_object_list(names)\nfolder = names[0]",
            ),
        ),
    ),
    "checkpoint_is_a_folder": LibraryError(
        ("torch.serialization", "lightning", "pytorch_lightning", "lightning_fabric"),
        "IsADirectoryError",
        "Is a directory",
        "this loads one file, and the path is a folder. A DeepSpeed checkpoint is a folder with a shard from each rank",
        (
            Advice(
                "If it is such a checkpoint, consolidate the shards, and load the result into the unsharded model:",
                "from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint\n"
                "model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder))",
            ),
        ),
        engine=EngineName.DEEPSPEED,
        own_words=False,
    ),
    # Process groups and DDP
    "file_not_yet_written": LibraryError(
        (),
        "FileNotFoundError",
        "No such file or directory",
        "not all ranks raised this. Either another rank writes the file and nothing made this one wait for it, or the "
        "path differs between the ranks",
        (
            Advice(
                "If another rank writes it, have all ranks meet between the write and the read:",
                "torch.distributed.barrier()  # or accelerator.wait_for_everyone()",
            ),
        ),
        on_some_ranks=True,
        own_words=False,
    ),
    "no_process_group": LibraryError(
        _C10D,
        "ValueError",
        "Default process group has not been initialized",
        "this call needs the process group, which has not been made yet in this process, or was destroyed already",
        (Advice("Make this call after `init_process_group` and before `destroy_process_group`."),),
    ),
    "second_process_group": LibraryError(
        _C10D,
        "ValueError",
        "trying to initialize the default process group twice",
        "the process group exists already: the program made it earlier, or a library did",
        (Advice("Put the call of `init_process_group` under:", "if not torch.distributed.is_initialized():"),),
    ),
    "ddp_with_nothing_to_train": LibraryError(
        _DDP,
        "RuntimeError",
        "DistributedDataParallel is not needed when a module doesn't have any parameter that requires a gradient",
        "DDP averages gradients, and this module has no weight that gets one: all are frozen, or it has none",
        (
            Advice("If the module is meant to stay frozen, do not wrap it in DDP: call it as it is."),
            Advice("If it is meant to train, set `requires_grad` on its weights before it is wrapped."),
        ),
    ),
    "ddp_with_lazy_weights": LibraryError(
        _DDP,
        "RuntimeError",
        "Modules with uninitialized parameters can't be used with",
        "a lazy layer makes its weights in its first forward, and DDP needs all weights when it wraps the model",
        (Advice("Call the model on one batch before you wrap it. That call must reach every lazy layer."),),
    ),
    # FSDP
    "container_given_to_fully_shard": LibraryError(
        _FSDP,
        "ValueError",
        "fully_shard does not support containers that do not implement forward",
        "FSDP2 gathers a unit when its module is called, and a `ModuleList` or `ModuleDict` is never called",
        (Advice("Shard the modules in it:", "for layer in container.children():\n    fully_shard(layer, ...)"),),
    ),
    "scalar_weight": LibraryError(
        _FSDP,
        "ValueError",
        r"doesn't support scalar parameters\. Change (?P<name>[\w.]{1,120}) to a 1D tensor",
        "FSDP cuts a weight along a dimension, and `{name}` has none",
        (Advice("Give `{name}` the shape (1,) where it is made:", "nn.Parameter(value.reshape(1))"),),
    ),
    "sharded_twice": LibraryError(
        ("torch.distributed._composable",),
        "AssertionError",
        "fully_shard has already been applied to the following module",
        "this module was given to `fully_shard` before: two loops reach it, it stands twice in the model, or a "
        "library has sharded it",
        (Advice("Call `fully_shard` once for each module, the inner ones first and the whole model last."),),
    ),
    "root_not_called_first": LibraryError(
        _FSDP,
        "RuntimeError",
        "FSDP requires running forward through the root module first",
        "the first unit that is called becomes FSDP2's root. An inner unit was called alone before the whole model "
        "was, or it belongs to a second model too",
        (_ROOT_FIRST,),
    ),
    "fsdp1_root_not_called_first": LibraryError(
        _FSDP,
        "AssertionError",
        "Non-root FSDP instance's `_is_root` should not have been set yet",
        "the first wrapper that is used becomes FSDP1's root, and an inner wrapper was used before the outermost one",
        (_ROOT_FIRST,),
    ),
    "weights_still_on_meta": LibraryError(
        _FSDP,
        "RuntimeError",
        "FSDP parameters should be materialized from meta device before training",
        "these weights were built on the meta device, and `fully_shard` gives them no memory",
        (
            Advice(
                "After `fully_shard`, give memory to the module that holds them. That leaves all its weights and "
                "buffers with no values, so load or initialise every one of them afterwards:",
                "module.to_empty(device=device)",
            ),
        ),
    ),
    # Meshes and tensor parallelism
    "mesh_larger_than_world": LibraryError(
        ("torch.distributed.device_mesh",),
        "RuntimeError",
        rf"Mesh should not be bigger than default world size (?P<ranks>{_COUNT}), but found (?P<needed>{_COUNT})",
        "the mesh's sizes multiply to {needed}, and the number of ranks is {ranks}",
        (Advice("Choose sizes whose product is the number of ranks, {ranks} here, or start {needed} ranks."),),
    ),
    "tensor_parallel_on_whole_mesh": LibraryError(
        _TENSOR_PARALLEL,
        "ValueError",
        r"Found placements length: 1, and device_mesh\.ndim: (?P<dimensions>[2-9])",
        "a tensor-parallel style works on a mesh of one dimension, and this mesh has {dimensions}",
        (
            Advice(
                "Give it only the tensor-parallel dimension, by its name:",
                'parallelize_module(model, mesh["tp"], plan)',
            ),
        ),
        own_words=False,
    ),
    "style_for_other_layer": LibraryError(
        _TENSOR_PARALLEL,
        "NotImplementedError",
        r"(?P<style>(Col|Row)wiseParallel) currently only support nn\.Linear and nn\.Embedding",
        "the plan gives `{style}` to a module that is neither an `nn.Linear` nor an `nn.Embedding`, such as a whole "
        "block, an adapter around a layer, or a layer of another class",
        (Advice("Name the `nn.Linear` or `nn.Embedding` layers inside it in the plan, or leave it out of the plan."),),
    ),
    # accelerate, the Trainer and Lightning
    "optimizer_in_code_and_file": LibraryError(
        _ACCELERATE,
        "ValueError",
        "You cannot specify an optimizer in the config file and in the code at the same time",
        "the DeepSpeed configuration has an `optimizer` section, and `prepare` got an optimizer as well",
        (
            Advice("To use the program's optimizer, remove the `optimizer` section."),
            Advice("To use the configuration's, give `prepare` a stand-in:", "accelerate.utils.DummyOptim(parameters)"),
        ),
    ),
    "scheduler_in_code_and_file": LibraryError(
        _ACCELERATE,
        "ValueError",
        "You cannot specify a scheduler in the config file and in the code at the same time",
        "the DeepSpeed configuration has a `scheduler` section, and `prepare` got a scheduler as well",
        (
            Advice("To use the program's scheduler, remove the `scheduler` section."),
            Advice(
                "To use the configuration's, give `prepare` a stand-in:", "accelerate.utils.DummyScheduler(optimizer)"
            ),
        ),
    ),
    "batch_size_unknown_to_prepare": LibraryError(
        _ACCELERATE,
        "ValueError",
        "requires you to pass at least one of training or evaluation dataloaders",
        'accelerate takes an "auto" micro-batch size from a data loader, and this call of `prepare` got none',
        (
            Advice("Give the data loader to the same call of `prepare` as the model."),
            Advice("Or set `train_micro_batch_size_per_gpu` to a number in the DeepSpeed configuration."),
        ),
    ),
    "several_models_prepared": LibraryError(
        _ACCELERATE,
        "AssertionError",
        "You can't use same `Accelerator\\(\\)` instance with multiple models when using DeepSpeed",
        "under DeepSpeed, `prepare` makes an engine of one model, and this call got several",
        (
            Advice("Leave a frozen model out of `prepare`, and move it yourself:", "teacher.to(accelerator.device)"),
            Advice("To train several models with one optimizer, prepare one module that holds them all."),
        ),
    ),
    "dispatched_batches_differ": LibraryError(
        _ACCELERATE,
        "RuntimeError",
        "You can't use batches of different size with `dispatch_batches=True`",
        "for an `IterableDataset`, rank 0 reads a batch for each rank and joins them before it sends them out. These "
        "batches differ in shape, as when each is padded to its own longest row",
        (
            Advice(
                "Have each rank read its own batches: set `dispatch_batches` to false, in accelerate's "
                "`DataLoaderConfiguration` or in the Trainer's `accelerator_config`."
            ),
            Advice("Or pad all batches to one length."),
        ),
    ),
    "trainer_disagrees_with_file": LibraryError(
        ("transformers.integrations.deepspeed",),
        "ValueError",
        r"config values that mismatch TrainingArguments values: - ds (?P<key>[\w.]{1,80})=",
        "the DeepSpeed configuration and the Trainer give different values for `{key}`, and for any other setting "
        "that the message lists",
        (
            Advice('Set `{key}`, and each other listed setting, to "auto" in the DeepSpeed configuration.'),
            Advice("Or give each the same value in both places."),
        ),
    ),
    "own_batch_sampler": LibraryError(
        ("lightning", "pytorch_lightning"),
        "TypeError",
        r"Lightning can't inject a \(distributed\) sampler into your batch sampler",
        "Lightning divides the data by building the batch sampler again around a `DistributedSampler`, and this "
        "class is not a `BatchSampler`",
        (
            Advice(
                "Have the batch sampler give each rank its own batches, as many on every rank, and tell Lightning:",
                "Trainer(..., use_distributed_sampler=False)",
            ),
        ),
    ),
}
