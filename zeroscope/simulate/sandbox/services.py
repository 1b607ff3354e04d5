"""Switches experiment trackers off, and answers uploads to the Hugging Face hub locally.

None of this guards anything: their requests would be held back anyway. It lets the program run on past them.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.sandbox.settings import Sandbox

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # Its native client could upload too, so downloads take the plain HTTP path.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_ERROR_REPORTING": "false",
}
_NO_COMMIT = "0" * 40


def _switch_off_wandb(patches: Patches, sandbox: Sandbox, wandb: ModuleType) -> None:
    def initialising(original: Function) -> Function:
        def init(*args: Any, **kwargs: Any) -> Any:
            sandbox.note("tracker", "wandb")
            return original(*args, **kwargs | {"mode": "disabled"})

        return init

    # A folder named `wandb` in the working directory imports as an empty package.
    patches.wrap(wandb, "init", initialising, optional=True)
    patches.wrap(wandb, "login", lambda _: lambda *args, **kwargs: True, optional=True)


def _keep_mlflow_local(patches: Patches, sandbox: Sandbox, tracking: ModuleType) -> None:
    """New runs go to a folder of the trial. Earlier runs, which may hold a model to load, are read from the server."""

    def choosing(original: Function) -> Function:
        def get_store(*args: Any, **kwargs: Any) -> Any:
            from mlflow.exceptions import MlflowException
            from mlflow.store.tracking.file_store import FileStore

            real = original(*args, **kwargs)
            if not hasattr(real, "get_host_creds"):  # It is a file or a database, and no server.
                return real

            class LocalStore(FileStore):
                def get_run(self, run_id: str) -> Any:
                    try:
                        return super().get_run(run_id)
                    except MlflowException:
                        return real.get_run(run_id)

            sandbox.note("tracker", "mlflow")
            return LocalStore(f"{sandbox.scratch}/mlflow")

        return get_store

    patches.wrap(tracking, "_get_store", choosing, optional=True)


def _answer_hub(patches: Patches, sandbox: Sandbox, hub: ModuleType) -> None:
    def repository_url(arguments: dict[str, Any]) -> str:
        name, kind = arguments["repo_id"], arguments.get("repo_type") or "model"
        prefix = "" if kind == "model" else f"{kind}s/"
        return f"{arguments['self'].endpoint}/{prefix}{name if '/' in name else f'trial/{name}'}"

    def created(arguments: dict[str, Any]) -> Any:
        return hub.RepoUrl(repository_url(arguments), endpoint=arguments["self"].endpoint)

    def committed(arguments: dict[str, Any]) -> Any:
        url = f"{repository_url(arguments)}/commit/{_NO_COMMIT}"
        given = {"commit_url": url, "commit_message": "", "commit_description": "", "oid": _NO_COMMIT}
        if "_endpoint" in hub.CommitInfo.__dataclass_fields__:  # from release 1.0
            given["_endpoint"] = arguments["self"].endpoint
        return hub.CommitInfo(**given)

    def answering(answer: Callable[[dict[str, Any]], Any], original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
            sandbox.note("upload", str(arguments["repo_id"]))
            if not arguments.get("run_as_future"):
                return answer(arguments)
            future: Future[Any] = Future()
            future.set_result(answer(arguments))
            return future

        return call

    answers: dict[str, Callable[[dict[str, Any]], Any]] = {
        "create_repo": created,
        **dict.fromkeys(("create_commit", "upload_folder"), committed),
        **dict.fromkeys(("preupload_lfs_files", "upload_large_folder"), lambda _: None),
    }
    for name, answer in answers.items():
        # The module's functions are methods of one `HfApi`, bound when it was imported.
        if patches.wrap(hub.HfApi, name, partial(answering, answer), optional=True):
            patches.wrap_everywhere(hub.__name__, name, lambda _, name=name: partial(getattr(hub.api, name)))  # type: ignore[misc]


def switch_off_services(patches: Patches, sandbox: Sandbox) -> None:
    os.environ.update(_VARIABLES)
    patches.when_imported("wandb", partial(_switch_off_wandb, patches, sandbox))
    patches.when_imported("mlflow.tracking._tracking_service.utils", partial(_keep_mlflow_local, patches, sandbox))
    patches.when_imported("huggingface_hub.hf_api", partial(_answer_hub, patches, sandbox))
    # The warm start may have imported the hub before those variables were set.
    for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
        patches.when_imported("huggingface_hub.constants", partial(patches.set, name=name, value=True))
