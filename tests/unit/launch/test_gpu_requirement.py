"""Whether a program stops without a GPU, as told from its source."""

import linecache
import runpy
import sys
import textwrap
from argparse import Namespace

import pytest

from zeroscope.simulate.cuda.source import requires_gpu

REQUIRING = [
    "assert torch.cuda.is_available()",
    "assert torch.cuda.device_count() == world_size",
    "assert torch.cuda.device_count() >= 8, 'needs a node'",
    "if not torch.cuda.is_available():\n    raise SystemExit('no GPU')",
    "if torch.cuda.device_count() != world_size:\n    sys.exit(1)",
    "if args.cuda and not torch.cuda.is_available():\n    parser.error('no GPU')",
    "if torch.cuda.is_available():\n    pass\nelse:\n    raise RuntimeError",
    "device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')\nassert device.type == 'cuda'",
    "if args.backend == 'nccl':\n    assert torch.cuda.is_available()",
    "if config['device'].startswith('cuda') and not torch.cuda.is_available():\n    raise ValueError",
    "if dist.get_rank() == 0:\n    assert torch.cuda.is_available()",
    "try:\n    assert torch.cuda.is_available()\nexcept KeyboardInterrupt:\n    pass",
    "assert torch.version.cuda is not None",
    "class Job:\n    gpus: int = torch.cuda.device_count()\nshare = 8 // Job().gpus",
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
    "has_cuda = torch.cuda.is_available()\nif args.amp and not has_cuda:\n    raise ValueError",
    "has_cuda = torch.cuda.is_available()\nif parsed_later.amp and not has_cuda:\n    raise ValueError",
    "if args.device == 'cuda':\n    assert torch.cuda.is_available()",
    "assert parsed_later.cpu or torch.cuda.is_available()",
    "assert torch.cuda.device_count() >= args.gpus",
    "if not torch.cuda.is_available():\n    args.cuda = False\nif args.cuda:\n    assert torch.cuda.is_available()",
    "def main():\n    if not torch.cuda.is_available():\n        train_on_cpu()\n        return",
    "if not torch.cuda.is_available():\n    sys.exit(train_on_cpu())",
    "if args.device == 'cpu':\n    train()\n    sys.exit()\nassert torch.cuda.is_available()",
    "print('%d GPUs' % torch.cuda.device_count())",
]
VALUES = {
    "args": Namespace(cuda=True, amp=False, device="cpu", backend="nccl", gpus=0),
    "config": {"device": "cuda:0"},
}


def is_required(code, tmp_path):
    """Asks from a frame of that file, without running the rest of it."""
    path = str(tmp_path / "train.py")
    linecache.cache[path] = (0, None, f"ask()\n{textwrap.dedent(code)}\n".splitlines(keepends=True), path)
    return eval(compile("ask()", path, "eval"), {**VALUES, "ask": lambda: requires_gpu(sys._getframe(1))})


@pytest.mark.parametrize("code", REQUIRING)
def test_a_program_that_stops_without_a_gpu_requires_one(code, tmp_path):
    assert is_required(code, tmp_path)


@pytest.mark.parametrize("code", PORTABLE)
def test_one_that_goes_on_does_not(code, tmp_path):
    assert not is_required(code, tmp_path)


@pytest.mark.parametrize(
    ("call", "required"),
    [("setup(len('x'))", True), ("try:\n    setup(1)\nexcept AssertionError:\n    device = 'cpu'", False)],
)
def test_the_conditions_that_led_to_the_question_hold(call, required, tmp_path):
    answers, path = [], tmp_path / "train.py"
    path.write_text(f"def setup(n):\n    if len([n]):\n        assert is_available()\n{call}")

    def is_available():
        answers.append(requires_gpu(sys._getframe(1)))
        return True

    runpy.run_path(str(path), {"is_available": is_available})
    assert answers == [required]
