import subprocess
import textwrap
from dataclasses import replace

import pytest

from tests.conftest import Ran
from zeroscope.api.display.screen import Screen
from zeroscope.api.follow import follow
from zeroscope.api.run import plan_for
from zeroscope.api.trace import Trace
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.simulate.sandbox.kernel import has_landlock


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working folder."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def trial(work, tmp_path, monkeypatch):
    """`trial(text, guard)` runs a program in `work` with real values, as a twin or a fix's run is run."""

    def run(text, guard="overlay", ranks=1, args=(), **options):
        if guard == "overlay" and subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
            pytest.skip("this system gives no mount namespace")
        if guard == "landlock" and not has_landlock():
            pytest.skip("this system has no Landlock")
        source = textwrap.dedent(text).lstrip("\n")
        (work / "train.py").write_text(source)
        monkeypatch.setenv("ZEROSCOPE_SANDBOX", guard)
        plan = plan_for("train.py", ranks, args, (), {"timeout": 120, **options})
        supervisor = Supervisor(replace(plan, scratch=tmp_path / "scratch"))
        follow(supervisor, Screen())
        supervisor.stop()
        assert supervisor.workers.job.sandbox.guard == guard
        return Ran(Trace(supervisor.snapshot()), source)

    return run
