"""`zeroscope.fix` and `zeroscope fix` on real ranks: what is proven, what is declined, and what is written."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import pytest

import zeroscope
from tests.support.fixable import FIXABLE, Fixable
from tests.support.manual import DOCS, examples
from zeroscope.api import verify as verifying
from zeroscope.api.fixing.fix import find_fix
from zeroscope.api.run import plan_for
from zeroscope.cli import main
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.twin_notes import Role

TWO_FAULTS = Fixable(
    """
    from measures import size
    TRAINED
    torch.save(torch.ones(1), "made.pt")
    print(size(model.head))
    print(model.body.weight[0, 0].item(), "hunter")
    """,
    (),
)
SILENT_FAULTS = """\
TRAINED
print(model.head.weight.norm().item())
print(size := sum(weight.numel() for weight in model.parameters()))
"""
MEASURES = "# -*- coding: latin-1 -*-\r\ndef size(layer):\r\n\treturn layer.weight.norm().item()  # gr\xf6\xdfe"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fix(body):
    Path("train.py").write_text(Fixable(body, ()).source)
    return zeroscope.fix("train.py", 2, timeout=120)


def test_the_demo_gets_the_patch_that_the_readme_shows(capsys):
    source = resources.files("zeroscope.demos").joinpath("codebook.py").read_text()
    Path("codebook.py").write_text(source)
    assert main(["fix", "-n", "2", "-o", "run.zeroscope.json", "codebook.py"]) == 0
    printed = capsys.readouterr().out
    assert Path("codebook.py").read_text() == source and "equals the original program run unsharded" in printed
    (shown,) = examples("../README.md", "diff")
    assert shown in printed and shown in (DOCS / "fix.md").read_text()

    subprocess.run(["git", "apply"], input=printed, text=True, check=True)
    assert zeroscope.run("codebook.py", 2, quiet=True).verdict.failed is False

    loaded = zeroscope.load("run.zeroscope.json")
    assert "### Fix: a patch was run and is proven" in loaded.report("markdown") and shown in loaded.report("markdown")
    assert json.loads(loaded.report("json"))["run"]["patch"]["outcome"] == "proven"
    assert "lengths" not in loaded.report("json", redact=True)


def test_it_goes_on_to_a_hidden_fault_and_into_an_imported_file_and_writes_only_when_asked():
    Path("train.py").write_text(TWO_FAULTS.source)
    Path("measures.py").write_bytes(MEASURES.encode("latin-1"))
    found = zeroscope.fix("train.py", 2, timeout=120)
    assert (found.outcome, sorted(found.texts)) == ("proven", ["measures.py", "train.py"]), found
    assert set(os.listdir()) - {"__pycache__"} == {"train.py", "measures.py"}

    Path("train.py").write_text(f"{TWO_FAULTS.source}# later\n")
    with pytest.raises(zeroscope.LaunchError, match=r"train\.py has changed"):
        found.write()
    assert Path("measures.py").read_bytes() == MEASURES.encode("latin-1")

    Path("train.py").write_text(TWO_FAULTS.source)
    assert found.write() == ["measures.py", "train.py"]
    written = Path("measures.py").read_bytes().decode("latin-1")
    assert written.startswith("# -*- coding: latin-1 -*-\r\n") and written.count("\n") == written.count("\r\n")
    assert written.endswith("\r\n\t\treturn layer.weight.norm().item()  # gr\xf6\xdfe")
    assert zeroscope.fix("train.py", 2).outcome == "nothing to fix"


def test_a_symlinked_script_takes_two_edits_and_stays_a_link():
    Path("real").mkdir()
    body = "TRAINED\nprint(1 / model.head.weight.numel())\nprint(model.body.weight[0, 0].item())\n"
    Path("real/script.py").write_text(Fixable(body, ()).source)
    Path("train.py").symlink_to("real/script.py")
    found = zeroscope.fix("train.py", 2, timeout=120)
    assert found.outcome == "proven" and len(found.patch.titles) == 2, found
    found.write()
    assert Path("train.py").is_symlink() and "ds_numel" in Path("real/script.py").read_text()


def test_a_library_under_pip_target_is_not_patched(monkeypatch):
    Path("libs/measures-1.0.dist-info").mkdir(parents=True)
    Path("libs/measures-1.0.dist-info/RECORD").write_text("measures.py,,\n")
    Path("libs/measures.py").write_bytes(MEASURES.encode("latin-1"))
    found = fix("""
        import sys
        sys.path.insert(0, "libs")
        from measures import size
        TRAINED
        print(size(model.head))
    """)
    assert found.write() == ["train.py"], found
    assert Path("libs/measures.py").read_bytes() == MEASURES.encode("latin-1")


def test_a_patch_that_hangs_on_three_ranks_is_none():
    found = fix("""
        TRAINED
        mine = []
        mine.extend(x.tensor_split(dist.get_world_size())[rank])
        for query in mine:
            print((model.body.weight.detach() * query.sum()).sum().item())
        dist.barrier()
    """)
    assert found.outcome == "declined" and "on 3 ranks the edited program had `rank-divergence`" in str(found.patch)


def test_a_patch_that_writes_each_row_twice_is_none():
    found = fix("""
        import os
        file = os.open("rows.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        emit = getattr(os, "write")
        def evaluate():
            with torch.no_grad():
                return emit(file, b"%.3f\\n" % engine(x).sum().item())
        TRAINED
        if rank == 0:
            size = evaluate()
        dist.barrier()
    """)
    assert found.outcome == "declined" and "rows.txt has 2 lines, and 1 in the original" in str(found.patch), found


def test_a_program_that_runs_on_one_number_of_ranks_only_is_not_proven():
    found = fix("assert dist.get_world_size() == 2\nTRAINED\nprint(model.head.bias.sum().item())\n")
    assert found.outcome == "runs clean" and "that it holds on other ranks" in found.patch.not_shown[0], found


def test_an_interrupt_in_the_twin_proves_nothing_and_writes_nothing(tmp_path):
    waits = "if 'Stage3' not in type(engine.optimizer).__name__:\n"
    waits += "    open('in-the-twin', 'w').close()\n    time.sleep(100)\n"
    source = Fixable(f"import time\nTRAINED\nprint(model.head.bias.sum().item())\n{waits}", ()).source
    Path("train.py").write_text(source)
    (temporary := tmp_path / "t").mkdir()
    command = [sys.executable, "-m", "zeroscope", "fix", "--write", "-n", "2", "train.py"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        while launcher.poll() is None and not any("in-the-twin" in names for _, _, names in os.walk(temporary)):
            time.sleep(0.2)
        assert launcher.poll() is None
        launcher.send_signal(signal.SIGINT)
        assert "proven" not in launcher.communicate()[0]
    assert launcher.returncode != 0 and Path("train.py").read_text() == source


def test_a_clean_program_that_computes_something_else_is_no_patch():
    found = fix("""
        TRAINED
        model.head.bias.data.fill_(1.0 + rank)
        print(train())
    """)
    assert (found.outcome, found.diff) == ("declined", ""), found
    assert "differs from the original run unsharded" in found.patch.not_shown[0]
    with pytest.raises(zeroscope.LaunchError, match="no patch to write"):
        found.write()


def test_a_fault_that_no_edit_mends_is_declined_with_its_reason_and_the_file_untouched(capsys):
    source = Fixable("TRAINED\nprint(model.head.bias.sum().item())\nraise ValueError('mine')\n", ()).source
    Path("train.py").write_text(source)
    assert main(["fix", "--write", "-n", "2", "train.py"]) == 1
    told = " ".join(capsys.readouterr().out.split())
    assert "fix: no patch" in told and "ValueError: mine" in told and "no finding explains it" in told
    assert Path("train.py").read_text() == source


def test_where_the_fault_is_one_unsharded_too_the_proof_says_so():
    found = fix("""
        model = Net()
        START
        model.head = nn.Linear(9, 5)
        print(train())
    """)
    assert found.outcome == "runs clean" and "is no reference" in found.patch.not_shown[0], found
    assert [text for text in found.patch.shown if "equals the original" in text] == []
    assert "equals itself run unsharded" in found.patch.shown[1]


def test_a_function_that_only_rank_0_calls_gets_a_proven_patch():
    found = fix(FIXABLE["a save in a function that only rank 0 calls"].body)
    assert found.outcome == "proven" and "equals the original" in found.patch.shown[1], found
    assert "(model.pt) got the same contents" in found.patch.shown[2] and "on 3 ranks" in found.patch.shown[3]


@pytest.mark.slow
def test_counting_lines_leaves_a_compiled_function_alone():
    found = fix("""
        squash = torch.compile(lambda values: values.tanh() * 2, backend="eager", fullgraph=True)
        TRAINED
        print(squash(x).sum().item())
        print(model.head.bias.sum().item())
    """)
    assert found.outcome == "proven", found


def stages_of(body):
    Path("train.py").write_text(Fixable(body, ()).source)
    found = find_fix(plan_for("train.py", 2, (), (), {"timeout": 120}), (stages := []).append)
    return found, stages


def test_independent_edits_take_one_run():
    found, stages = stages_of(SILENT_FAULTS)
    assert (found.outcome, len(found.patch.titles)) == ("proven", 2), found
    assert [stage for stage in stages if stage.startswith("running")][1:] == ["running 2 edits together"]


def test_edits_that_fail_together_are_made_one_by_one():
    found, stages = stages_of(SILENT_FAULTS + "if size:\n    print(model.body.bias.sum().item())\n")
    assert (found.outcome, len(found.patch.hunks)) == ("proven", 1) and "running 2 edits together" in stages, found
    assert found.diff.count("GatheredParameters") == 2 and "ds_numel" in found.diff


def test_a_fault_in_the_data_stops_the_search_before_any_edit_is_run():
    found, stages = stages_of("""
        TRAINED
        print(model.head.weight.norm().item())
        for rows in torch.utils.data.DataLoader(torch.arange(700.0).view(100, 7).sin(), 4, shuffle=True):
            engine.backward(engine(rows).mean())
            engine.step()
    """)
    assert found.outcome == "declined" and "`--ignore wrong-data`" in found.patch.not_shown[0], found
    assert [finding.kind for finding in found.trace.findings[:2]] == ["unguarded-read", "wrong-data"]
    assert stages == ["running the program as it is"]


@pytest.mark.parametrize("late_fault", ["", "if dist.get_world_size() == 3 and engine.zero_optimization(): x *= 2"])
def test_a_large_model_runs_beside_its_twin_on_the_other_number_of_ranks(monkeypatch, late_fault):
    started = []

    def start(plan):
        started.append((plan.placement.ranks, plan.verifying.role, plan.verifying.in_turns))
        return Supervisor(plan)

    monkeypatch.setattr(verifying, "STORED_BYTES", 0)
    monkeypatch.setattr(verifying, "Supervisor", start)
    found = fix(f"TRAINED\nprint(model.head.bias.sum().item())\n{late_fault}\nTRAINED\n")
    assert [run for run in started if run[0] == 3][:2] == [(3, Role.SHARDED, True), (3, Role.TWIN, True)]
    if late_fault:
        assert found.outcome == "declined" and "on 3 ranks the edited program differs" in str(found.patch), found
    else:
        assert found.outcome == "proven" and len(started) == 4, (found, started)
