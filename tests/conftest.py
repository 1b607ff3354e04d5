"""Runs program text on real ranks, forked from one warm parent that all tests share."""

import os
import signal
import textwrap
from dataclasses import dataclass

import hypothesis
import pytest

import zeroscope

hypothesis.settings.register_profile("untimed", deadline=None)
hypothesis.settings.load_profile("untimed")


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts a background job with SIGINT ignored, and several tests send it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session", autouse=True)
def visible_gpus():
    """Ranks run on the CPU on every machine. `tests/gpu` shows them these GPUs again."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield visible


@dataclass
class Ran:
    trace: "zeroscope.Trace"
    source: str

    @property
    def output(self):
        """What the ranks printed, without library chatter. A line that several printed stands once."""
        return "\n".join(line.text for line in self.trace.run.output if not line.chatter)

    def printed(self, rank):
        """The lines on one rank's standard output."""
        lines = self.trace.run.output
        return [line.text for line in lines if rank in line.ranks and not line.chatter and not line.error]

    def line(self, part):
        """The number of the program's first line that holds `part`."""
        return next(number for number, text in enumerate(self.source.splitlines(), 1) if part in text)


@pytest.fixture(scope="session")
def run_program(tmp_path_factory):
    """`run_program(text, ranks=2, files={name: text}, **options)` runs `train.py` in a folder of its own."""

    def run(text, ranks=2, files=None, **options):
        folder, source = tmp_path_factory.mktemp("program"), textwrap.dedent(text).lstrip("\n")
        for name, content in {"train.py": source, **(files or {})}.items():
            (folder / name).write_text(textwrap.dedent(content))
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            return Ran(zeroscope.run("train.py", ranks, quiet=True, **{"timeout": 120, **options}), source)

    return run
