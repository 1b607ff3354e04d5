"""Whether a program stops without a GPU, as told from its source."""

import linecache
import sys
import textwrap

import pytest

from zeroscope.launch.emulation.source import requires_gpu

REQUIRING = [
    "assert torch.cuda.is_available()",
    "assert torch.cuda.device_count() == world_size",
    "assert torch.cuda.device_count() >= 8, 'needs a node'",
    "if not torch.cuda.is_available():\n    raise SystemExit('no GPU')",
    "if torch.cuda.device_count() != world_size:\n    sys.exit(1)",
    "if args.cuda and not torch.cuda.is_available():\n    parser.error('no GPU')",
    "if torch.cuda.is_available():\n    pass\nelse:\n    raise RuntimeError",
    "device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')\nassert device.type == 'cuda'",
    "index = rank % torch.cuda.device_count()",
    "count = torch.cuda.device_count()\nspawn(work, nprocs=count)",
    "def main():\n    if not torch.cuda.is_available():\n        print('no GPU')\n        return",
    """
    def enough(least):
        found = torch.accelerator.is_available()
        return found and torch.accelerator.device_count() >= least
    def main():
        if not enough(2):
            exit()
    """,
]
PORTABLE = [
    "device = 'cuda' if torch.cuda.is_available() else 'cpu'\nloss = net.to(device)(x)\nassert loss < 1",
    "print(torch.cuda.is_available(), max(1, torch.cuda.device_count()))\nraise SystemExit(main())",
    "assert not torch.cuda.is_available()",
    "if torch.cuda.is_available():\n    assert torch.cuda.is_bf16_supported()\n    rank % torch.cuda.device_count()",
    "index = rank % torch.cuda.device_count() if torch.cuda.is_available() else None",
    "if torch.cuda.device_count() > 1:\n    raise RuntimeError('one GPU at most')",
    "assert torch.cuda.device_count() <= 1",
    "try:\n    assert torch.cuda.is_available()\nexcept AssertionError:\n    pass",
    "def log_memory():\n    if not torch.cuda.is_available():\n        return",
    "def never_called():\n    assert torch.cuda.is_available()",
    "def pick():\n    if not torch.cuda.is_available():\n        return 'cpu'\n    return 'cuda'\nassert pick()",
    "if not torch.backends.mps.is_available():\n    raise SystemExit",
]


def is_required(code, tmp_path):
    """Asks from a frame of that file, without running the rest of it."""
    path = str(tmp_path / "train.py")
    linecache.cache[path] = (0, None, f"ask()\n{textwrap.dedent(code)}\n".splitlines(keepends=True), path)
    return eval(compile("ask()", path, "eval"), {"ask": lambda: requires_gpu(sys._getframe(1), path.__eq__)})


@pytest.mark.parametrize("code", REQUIRING)
def test_a_program_that_stops_without_a_gpu_requires_one(code, tmp_path):
    assert is_required(code, tmp_path)


@pytest.mark.parametrize("code", PORTABLE)
def test_one_that_goes_on_does_not(code, tmp_path):
    assert not is_required(code, tmp_path)
