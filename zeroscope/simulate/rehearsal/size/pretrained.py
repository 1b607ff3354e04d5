"""Has Transformers build a small model from a configuration, and load it from weights that are made up."""

from __future__ import annotations

import fcntl
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from zeroscope.capture.context import Context
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.rehearsal.files import OwnFiles
from zeroscope.simulate.rehearsal.forks import ForkFailed, in_fork
from zeroscope.simulate.rehearsal.notes import NoteWriter
from zeroscope.simulate.rehearsal.size import configs
from zeroscope.simulate.rehearsal.size.true_sizes import TrueSize
from zeroscope.trace.rehearsal_notes import Rehearsing, Shrunk

declare_role(__name__, CallerRole.DISPATCH)

T = TypeVar("T")
_READS_ONLY_THE_TYPE = re.compile(r"transformers/.*(tokenization|processing|feature_extraction)_\w+\.py$")


class Pretrained:
    """A configuration is shrunk as it is read, so that code which takes a width from it gets the small one."""

    def __init__(
        self, context: Context, rehearsing: Rehearsing, notes: NoteWriter, files: OwnFiles, true_size: TrueSize
    ) -> None:
        self._context, self._rehearsing, self._notes = context, rehearsing, notes
        self._files, self._true_size = files, true_size
        self._ranks = int(os.environ["WORLD_SIZE"])
        self._is_building = False

    def install(self, patches: Patches) -> None:
        def patch_configurations(module: ModuleType) -> None:
            patches.wrap(module.PretrainedConfig, "get_config_dict", self._reading_config)
            patches.wrap(module.PretrainedConfig, "from_dict", self._making_config)

        def patch_models(module: ModuleType) -> None:
            patches.wrap(module, "_get_resolved_checkpoint_files", self._finding_weights)
            patches.wrap(module.PreTrainedModel, "from_pretrained", self._building)
            patches.wrap(module.PreTrainedModel, "_from_config", self._shrinking_first)
            patches.wrap(module.PreTrainedModel, "_from_config", self._building)
            patches.wrap(module.PreTrainedModel, "post_init", self._constructing)

        patches.when_imported("transformers.configuration_utils", patch_configurations)
        patches.when_imported("transformers.modeling_utils", patch_models)

    def _once(self, key: str, compute: Callable[[ModuleType], T]) -> T:
        """One rank of one run computes it, in a fork, and all the others read the result."""

        def with_search() -> T:
            from zeroscope.simulate.rehearsal.size import search

            return compute(search)

        with open(self._rehearsing.shared / key, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                pickle.dump(in_fork(self._context, with_search), file)
            file.seek(0)
            result: T = pickle.load(file)
        return result

    def _shrink(self, config: Any, model_class: Any = None) -> None:
        if configs.is_settled(config) or self._context.local.inspecting:
            return
        ranks, kept = self._ranks, self._rehearsing.kept
        key = configs.fingerprint(config, model_class is None, ranks, kept)
        try:
            found = self._once(
                f"shrinking-{key}", lambda search: search.find_shrinking(config, model_class, ranks, kept)
            )
        except ForkFailed as error:
            if model_class is not None:
                self._context.recorder.remark(f"{model_class.__name__} was not shrunk, as building it raised {error}")
                configs.apply(config, {})
            return
        if found is not None:
            configs.apply(config, found.changes)
            self._true_size.add_widths(found.summary.widths)
            self._notes.write(Shrunk(found.summary))

    def _reading_config(self, original: Function) -> Function:
        def get_config_dict(kind: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
            fields, unused = original(kind, pretrained_model_name_or_path, **kwargs)
            if fields and self._is_own(pretrained_model_name_or_path, kwargs.get("subfolder")):
                fields.setdefault(configs.TRUE_VALUES, {})
            return fields, unused

        return get_config_dict

    def _is_own(self, folder: Any, subfolder: str | None) -> bool:
        """The rehearsal has saved this model, so it is small and its weights are there."""
        return folder is not None and self._files.has(os.path.join(folder, subfolder or "", "config.json"))

    def _making_config(self, original: Function) -> Function:
        def from_dict(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            if not any(map(_READS_ONLY_THE_TYPE.search, callers)):
                self._shrink(result[0] if isinstance(result, tuple) else result)
            return result

        return from_dict

    def _shrinking_first(self, original: Function) -> Function:
        def from_config(model_class: Any, config: Any, **kwargs: Any) -> Any:
            self._shrink(config, model_class)
            return original(model_class, config, **kwargs)

        return from_config

    def _finding_weights(self, original: Function) -> Function:
        def resolve(*args: Any, **kwargs: Any) -> Any:
            caller, name = sys._getframe(1), kwargs.get("pretrained_model_name_or_path")
            if caller.f_code.co_name != "from_pretrained" or not name:
                return original(*args, **kwargs)
            config, model_class, subfolder = (caller.f_locals[local] for local in ("config", "cls", "subfolder"))
            if self._is_own(name, subfolder):
                return original(*args, **kwargs)
            self._shrink(config, model_class)
            key = configs.fingerprint(config, model_class.__name__)
            path = self._rehearsing.shared / f"{key}.safetensors"
            self._once(f"weights-{key}", lambda search: search.make_up_checkpoint(config, model_class, path))
            return [str(path)], None

        return resolve

    def _building(self, original: Function) -> Function:
        def build(*args: Any, **kwargs: Any) -> Any:
            if self._is_building or self._context.local.inspecting:
                return original(*args, **kwargs)  # a part of a larger model
            self._is_building = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_building = False
            self._mark(result[0] if isinstance(result, tuple) else result)
            return result

        return build

    def _constructing(self, original: Function) -> Function:
        def post_init(model: Any) -> Any:
            """For a model whose class the program calls itself, with a configuration that it has read."""
            if not self._is_building and not self._context.local.inspecting:
                self._mark(model)
            return original(model)

        return post_init

    def _mark(self, model: Any) -> None:
        config, model_class = model.config, type(model)
        if any(vars(part).get(configs.TRUE_VALUES) for part in configs.parts_of(config).values()):
            key = f"sizes-{configs.fingerprint(config, model_class.__name__)}"
            try:
                sizes = self._once(key, lambda search: search.true_sizes(config, model_class))
            except ForkFailed:  # Its constructor takes more than a configuration. The widths then tell the sizes.
                return
            self._true_size.mark(model, sizes.numels, sizes.left_out)
