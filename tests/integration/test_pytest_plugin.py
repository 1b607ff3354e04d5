"""The plugin, in a library author's suite."""

import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

import zeroscope

SUITE = """\
import os, threading, unittest
import pytest

def partitioned(width):
    import deepspeed, torch
    deepspeed.init_distributed()
    model = torch.nn.Linear(width, width)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    deepspeed.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero})
    return model

@pytest.fixture
def lock():
    return threading.Lock()

@pytest.mark.zeroscope(ranks=2)
@pytest.mark.parametrize("width", [8])
def test_guarded(width, tmp_path):
    import deepspeed
    model = partitioned(width)
    with deepspeed.zero.GatheredParameters(model.weight):
        assert model.weight.shape == (width, width)
    (tmp_path.parent / f"ran-{os.environ['RANK']}").touch()

@pytest.mark.zeroscope(ranks=2)
def test_unguarded():
    print("size", partitioned(8).weight.norm().item())

@pytest.mark.zeroscope(ignore="unguarded-read")
def test_ignored():
    partitioned(8).weight.norm()

@pytest.mark.zeroscope(1, rehearse=True)
def test_rehearsed():
    import torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10**9):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    raise KeyError("after the loop")

@pytest.mark.zeroscope(3)
class TestMethods:
    def test_asserts(self):
        assert os.environ["RANK"] != "2"

    def test_skips(self):
        pytest.skip("not today")

    def test_fixture(self, lock):
        pass

@pytest.mark.zeroscope
class TestUnit(unittest.TestCase):
    def test_unit(self):
        pass
"""


def pytest_in(folder, *words):
    command = [sys.executable, "-m", "pytest", "--strict-markers", *words]
    own_options = {**os.environ, "PYTEST_ADDOPTS": ""}
    return subprocess.run(command, cwd=folder, env=own_options, capture_output=True, text=True, timeout=280)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_library.py").write_text(SUITE)
    pytest_in(folder, "--junit-xml=results.xml", "--basetemp=scratch", "--zeroscope-traces=traces")
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return folder, {case.get("name"): [(one.tag, one.text) for one in case] for case in cases}


def test_a_correct_test_runs_on_every_rank_with_its_fixtures(suite):
    folder, results = suite
    assert results["test_guarded[8]"] == results["test_ignored"] == []
    assert sorted(path.name for path in folder.glob("scratch/ran-*")) == ["ran-0", "ran-1"]


def test_a_silent_misuse_fails_with_the_report_and_leaves_its_trace(suite):
    folder, results = suite
    ((outcome, report),) = results["test_unguarded"]
    assert outcome == "failure" and "error[unguarded-read]" in report and "test_library.py, line 27" in report
    assert zeroscope.load(next(folder.glob("traces/*test_unguarded*"))).findings[0].parameters == ("weight",)


@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("test_asserts", "failure", ["AssertionError", "rank 2", 'os.environ["RANK"] != "2"']),
        ("test_rehearsed", "failure", ["KeyError", "after the loop", "export     failed"]),
        ("test_skips", "skipped", ["not today"]),
        ("test_fixture", "failure", ["cannot be sent to the ranks", "lock"]),
        ("test_unit", "error", ["not unittest or async ones"]),
    ],
)
def test_other_outcomes_reach_pytest(suite, name, outcome, words):
    ((found, text),) = suite[1][name]
    assert found == outcome and all(word in text for word in words), text


def test_a_suite_that_does_not_use_it_imports_nothing_heavy(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test_light():\n    assert 'zeroscope.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'msgspec', 'zeroscope.api'} & sys.modules.keys()\n"
    )
    assert "1 passed" in pytest_in(tmp_path).stdout


CONFTEST = """\
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    item.obj()
    item.runtest = lambda: True
"""


def test_a_marked_test_that_another_hook_ran_fails_until_the_hook_lets_it_through(tmp_path):
    (tmp_path / "test_a.py").write_text("import pytest\n@pytest.mark.zeroscope\ndef test_a():\n    pass\n")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    done = pytest_in(tmp_path)
    assert "1 failed" in done.stdout and "ran this test in its own hook" in done.stdout
    early = "    if item.get_closest_marker('zeroscope') is not None:\n        return\n    item.obj()"
    (tmp_path / "conftest.py").write_text(CONFTEST.replace("    item.obj()", early))
    assert "1 passed" in pytest_in(tmp_path).stdout
