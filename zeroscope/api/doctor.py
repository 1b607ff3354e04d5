"""Checks an installation: versions, devices, the JupyterLab extension, and a real gather on two ranks."""

from __future__ import annotations

import json
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Final, Literal, NamedTuple

from zeroscope.api.run import run
from zeroscope.errors import LaunchError
from zeroscope.formatting import counted
from zeroscope.launch.environment import count_gpus
from zeroscope.report.pieces.terminal import Styler
from zeroscope.trace.events import Change, State
from zeroscope.version import __version__

_TESTED: Final = {"torch": "2.13", "deepspeed": "0.20"}
"""The releases that the test suite runs on. zeroscope reads private names of both."""
_RANGES: Final = {"torch": ("2.8", "2.16"), "deepspeed": ("0.14", "0.20")}
"""The oldest and the newest release that the tests have passed on."""
_REINSTALL: Final = "install zeroscope again, from the same place, with `pip install --force-reinstall --no-deps`"
_GATHER: Final = """\
import deepspeed
import torch

deepspeed.init_distributed()
layer = torch.nn.Linear(8, 8, bias=False)
torch.nn.init.eye_(layer.weight)
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
deepspeed.initialize(model=layer, config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero})
with deepspeed.zero.GatheredParameters(layer.weight):
    assert torch.equal(layer.weight.cpu(), torch.eye(8)), "the gathered weight is not the one that was partitioned"
"""
_CURES: Final = (
    ("UnsupportedVersion", "install the tested releases of torch and DeepSpeed"),
    ("ModuleNotFoundError|ImportError", "install what is missing into this environment; `pip check` lists conflicts"),
    ("CUDA_HOME|nvcc", "install the CUDA toolkit and set CUDA_HOME, or run with `--device cpu`"),
    ("NCCL|CUDA", "run again with NCCL_DEBUG=INFO for the cause, or run with `--device cpu`"),
    ("[Gg]loo|[Cc]onnect|socket", "bring the loopback interface up, and let processes connect to 127.0.0.1"),
)


class Check(NamedTuple):
    subject: str
    status: Literal["ok", "warning", "error"]
    found: str
    cure: str = ""

    def render(self, color: bool, width: int) -> str:
        styler, style = Styler(color, width), "good" if self.status == "ok" else self.status
        lines = styler.hang(f"{self.status:<8}{self.subject:<14}", self.found, style)
        lines += styler.hang(f"{'to mend: ':>22}", self.cure, "dim") if self.cure else []
        return "\n".join(lines) + "\n"


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def check_library(package: str) -> Check:
    version, tested = _installed(package), _TESTED.get(package)
    install = f"`pip install '{package}=={tested}.*'`" if tested else f"`pip install {package}`"
    if version is None:
        return Check(package, "error" if tested else "warning", "not installed", install)
    if tested and not _release(_RANGES[package][0]) <= _release(version) <= _release(_RANGES[package][1]):
        cure = f"if the gather below fails, {install}"
        return Check(package, "warning", f"{version}; zeroscope is tested with {' to '.join(_RANGES[package])}", cure)
    return Check(package, "ok", version)


def check_devices() -> Check:
    gpus = count_gpus()
    if gpus >= 2:
        return Check("devices", "ok", f"{counted(gpus, 'GPU')}; ranks use one each, over NCCL")
    if not gpus and Path("/dev/nvidia0").exists():
        cure = "install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES"
        return Check("devices", "warning", "there is an NVIDIA GPU, but torch cannot use it", cure)
    shared = ", or share the GPU with `--device cuda`" if gpus else ""
    return Check(
        "devices", "ok", f"{'1 GPU' if gpus else 'no GPU'}; two or more ranks run on the CPU, over gloo{shared}"
    )


def check_extension() -> Check:
    if _installed("jupyterlab") is None:
        return Check("extension", "warning", "JupyterLab is not installed", "`pip install jupyterlab`")
    from jupyter_core.paths import jupyter_config_path, jupyter_path

    for folder in jupyter_config_path():
        settings = _read_json(Path(folder, "labconfig", "page_config.json")).get("disabledExtensions")
        if isinstance(settings, dict) and settings.get("zeroscope"):
            return Check("extension", "warning", "disabled", "`jupyter labextension enable zeroscope`")
    for folder in jupyter_path("labextensions", "zeroscope"):
        if package := _read_json(Path(folder, "package.json")):
            if package.get("version") != __version__:
                found = f"version {package.get('version')} in {folder}, but zeroscope is {__version__}"
                return Check("extension", "warning", found, f"remove that folder and {_REINSTALL}")
            return Check("extension", "ok", f"in {folder}")
    return Check("extension", "warning", "JupyterLab cannot find it, so it will not open trace files", _REINSTALL)


def _read_json(path: Path) -> dict[str, object]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def check_gather() -> Check:
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "gather.py").write_text(_GATHER)
            trace = run(Path(folder, "gather.py"), 2, quiet=True, timeout=180)
    except (LaunchError, OSError) as error:
        return Check("gather", "error", f"the ranks could not start: {error}", "check that TMPDIR has room")
    if trace.verdict.failed:
        last_words = [rank.exit.last_words.strip().rpartition("\n")[2] for rank in trace.run.ranks if rank.exit]
        cause = next(
            filter(None, [*last_words, *(finding.title for finding in trace.findings)]), "the run did not finish"
        )
        cure = next((cure for pattern, cure in _CURES if re.search(pattern, cause)), "")
        return Check("gather", "error", cause, cure or "`zeroscope demo --cold --chatter` shows all that a run prints")
    states = {detail.state for detail in trace.run.catalog.details if isinstance(detail, Change)}
    if len(trace.run.ranks) < 2 or not states >= {State.PARTITIONED, State.GATHERED}:
        return Check("gather", "error", "the gather ran, but zeroscope did not record it", _CURES[0][1])
    about = trace.run.about
    return Check("gather", "ok", f"2 ranks on {about.device} gathered a ZeRO-3 weight, in {about.seconds:.1f} s")


def examine() -> Iterator[Check]:
    """The checks, quick ones first."""
    yield Check("zeroscope", "ok", __version__)
    yield Check("python", "ok", f"{platform.python_version()} at {sys.executable}")
    yield from map(check_library, ("torch", "deepspeed", "transformers", "jupyterlab", "anywidget", "plotly"))
    yield check_devices()
    yield check_extension()
    yield check_gather()
