"""The caches that a trial may add to: what a compiler built, and what was downloaded from the hub."""

from __future__ import annotations

import getpass
import os
import tempfile
from collections.abc import Mapping


def _user_cache(environment: Mapping[str, str]) -> str:
    return environment.get("XDG_CACHE_HOME") or "~/.cache"


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def compiler_caches(environment: Mapping[str, str]) -> list[str]:
    defaults = {
        "TORCH_EXTENSIONS_DIR": f"{_user_cache(environment)}/torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}",
        "TRITON_CACHE_DIR": "~/.triton/cache",
    }
    return [_real(environment.get(name) or default) for name, default in defaults.items()]


def hub_cache(environment: Mapping[str, str]) -> str:
    home = environment.get("HF_HOME") or f"{_user_cache(environment)}/huggingface"
    return _real(environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub")
