"""Shortens the schedule of Transformers' `Trainer`, and so that of TRL's trainers."""

from __future__ import annotations

import inspect
import math
import os
from functools import partial
from types import ModuleType
from typing import Any, Final

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.simulate.rehearsal.schedule.generation import MOST_TOKENS
from zeroscope.simulate.rehearsal.schedule.shortening import INTERVAL, MOST_ACCUMULATION, Shortening
from zeroscope.trace.events import JobStage
from zeroscope.trace.rehearsal_notes import STEPS_COMPARED

declare_role(__name__, CallerRole.DISPATCH)

_MOST_BATCH: Final = 2
_MOST_LENGTH: Final = 128
"""Tokens in a row. The vocabulary stays whole, so the logits take most of a step's time."""
_STEPS_IN_EPOCH: Final = 4
"""At most, once the data is cut."""
_FOLLOW_ARGUMENTS: Final = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "scheduler.params.total_num_steps": "",
    "scheduler.params.warmup_num_steps": "",
    "train_batch_size": "",
}
"""Numbers in DeepSpeed's configuration that must agree with the arguments. Some can be checked against the true one."""
_TRUE_ARGUMENTS: dict[str, int] = {}


def _cut_arguments(shortening: Shortening, arguments: Any) -> None:
    """Before DeepSpeed's configuration is filled from them, and before TRL prepares the data."""
    for name in filter(None, _FOLLOW_ARGUMENTS.values()):
        _TRUE_ARGUMENTS.setdefault(name, getattr(arguments, name))
    cut = partial(shortening.cut_field, arguments)
    cut("gradient_accumulation_steps", MOST_ACCUMULATION)
    if os.environ.get(variable := "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "").isdecimal():
        os.environ[variable] = str(min(int(os.environ[variable]), MOST_ACCUMULATION))
    if not shortening.context.has_values:
        return  # A dry run sizes the true batch.
    cut("per_device_train_batch_size", _MOST_BATCH)
    if not shortening.kept.data:
        cut("per_device_eval_batch_size", _MOST_BATCH)
    if not shortening.kept.length:
        cut("max_length", _MOST_LENGTH)
    if hasattr(arguments, "num_generations"):  # A batch holds whole groups of completions.
        for name in ("num_generations", "num_generations_eval"):
            cut(name, _MOST_BATCH)
        cut("max_completion_length", MOST_TOKENS + 1)
        arguments.generation_batch_size = arguments.steps_per_generation = None


def _patch_arguments(shortening: Shortening, module: ModuleType) -> None:
    def initializing(original: Function) -> Function:
        def post_init(arguments: Any) -> Any:
            _cut_arguments(shortening, arguments)
            return original(arguments)

        return post_init

    shortening.patches.wrap(module.TrainingArguments, "__post_init__", initializing)


def _patch_deepspeed(shortening: Shortening, module: ModuleType) -> None:
    def matching(original: Function) -> Function:
        def fill_match(config: Any, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
            section, name = config.find_config_node(key)
            if key in _FOLLOW_ARGUMENTS and section is not None and name in section:
                true = _TRUE_ARGUMENTS.get(_FOLLOW_ARGUMENTS[key], section[name])
                section[name] = "auto" if section[name] == true else section[name]
            return original(config, key, value, *args, **kwargs)

        return fill_match

    shortening.patches.wrap(module.HfTrainerDeepSpeedConfig, "fill_match", matching)
    shortening.patches.set(
        module.HfTrainerDeepSpeedConfig, "fill_only", lambda config, *args: config.fill_match(*args, must_match=False)
    )


def _steps_in_epoch(arguments: Any, loader: Any) -> float:
    try:
        return float(math.ceil(len(loader) / arguments.gradient_accumulation_steps))
    except TypeError:  # a stream
        return math.inf


def _cut_schedule(shortening: Shortening, arguments: Any, loader: Any) -> None:
    """One epoch, and the start of the next if the job has one."""
    epoch = _steps_in_epoch(arguments, loader)
    is_one_epoch = arguments.max_steps <= 0 and arguments.num_train_epochs <= 1
    after = 0 if is_one_epoch else STEPS_COMPARED if arguments.save_strategy == "epoch" else 1
    steps = shortening.steps or int(min(epoch, _STEPS_IN_EPOCH)) + after
    if arguments.max_steps > 0:
        shortening.cut_field(arguments, "max_steps", steps)
    elif epoch < math.inf and (is_one_epoch or epoch * arguments.num_train_epochs > steps):
        shortening.notes.cut(
            "num_train_epochs", math.ceil(arguments.num_train_epochs), math.ceil(steps / max(epoch, 1))
        )
        arguments.max_steps = steps
    for kind, interval in (("logging", 1), ("eval", INTERVAL), ("save", INTERVAL)):
        if getattr(arguments, f"{kind}_strategy") == "steps" and (true := getattr(arguments, name := f"{kind}_steps")):
            # A number below 1 is a share of the whole run.
            setattr(arguments, name, shortening.notes.cut(name, int(true), interval) if true >= 1 else interval)
    arguments.eval_delay = 0


def _patch_trainer(shortening: Shortening, module: ModuleType) -> None:
    stages, wrap = shortening.stages, partial(shortening.patches.wrap, module.Trainer)

    def training(original: Function) -> Function:
        def train(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            checkpoint, folder = resume_from_checkpoint, trainer.args.output_dir
            if checkpoint is True and os.path.isdir(folder):
                checkpoint = module.get_last_checkpoint(folder) or True
            if isinstance(checkpoint, str | os.PathLike):
                checkpoint = shortening.files.in_place_of(checkpoint)
            with shortening.under(trainer, trainer.args.gradient_accumulation_steps):
                result = original(trainer, checkpoint, *args, **kwargs)
            stages.enter(JobStage.EXPORT)
            return result

        return train

    def planning(original: Function) -> Function:
        def set_initial_training_values(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            _cut_schedule(shortening, given["args"], given["dataloader"])
            return original(*args, **kwargs)

        return set_initial_training_values

    def evaluating(original: Function) -> Function:
        def evaluate(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            with stages.evaluating(), shortening.under(trainer, 0):
                return original(trainer, *args, **kwargs)

        return evaluate

    def saving(original: Function) -> Function:
        def save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            with stages.saving(os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")):
                return original(trainer, *args, **kwargs)

        return save_checkpoint

    def loading_best(original: Function) -> Function:
        def load_best_model(trainer: Any) -> Any:
            stages.enter(JobStage.EXPORT)
            return original(trainer)

        return load_best_model

    wrap("train", training)
    wrap("set_initial_training_values", planning)
    wrap("evaluate", evaluating)
    wrap("predict", evaluating)
    wrap("_save_checkpoint", saving, optional=True)
    wrap("_load_best_model", loading_best, optional=True)


def install(shortening: Shortening) -> None:
    when_imported = shortening.patches.when_imported
    when_imported("transformers.training_args", partial(_patch_arguments, shortening))
    when_imported("transformers.integrations.deepspeed", partial(_patch_deepspeed, shortening))
    when_imported("transformers.trainer", partial(_patch_trainer, shortening))
