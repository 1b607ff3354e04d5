"""A trial sees its own writes, and leaves the user's files as they were."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import zeroscope
from tests.support.waiting import eventually
from tests.support.zero_program import alarms

GUARDS = ["overlay", "landlock", "redirect"]
PROGRAM = """
import glob, os, pathlib, shutil, tempfile
import numpy, torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with open("log.txt", "a") as log:
        log.write("second\\n")
    os.makedirs("out/deep", exist_ok=True)
    torch.save({"a": torch.ones(2)}, "out/deep/new.pt")
    torch.save({"a": torch.ones(3)}, pathlib.Path("model.pt").absolute())
    save_file({"a": torch.ones(4)}, "out/model.safetensors")
    numpy.save("out/array.npy", numpy.ones(5))
    pathlib.Path("link").write_text("through the link")
    shutil.copytree("old", "copy")
    os.rename("old", "renamed")
    shutil.rmtree("renamed/inner")
    os.remove("gone.txt")
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "x").write_text("moved")
        shutil.move(f"{folder}/x", "out/moved")
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write("atomic")
    os.replace(file.name, "out/atomic")
dist.barrier()
if dist.get_rank() == 1:
    assert open("log.txt").read() == "first\\nsecond\\n"
    assert len(torch.load("model.pt", mmap=True)["a"]) == 3
    assert len(load_file("out/model.safetensors")["a"]) == 4
    assert len(numpy.load("out/array.npy")) == 5
    assert open("link").read() == "through the link"
    assert not os.path.exists("old") and not os.path.exists("gone.txt")
    print(*sorted(path for path in glob.glob("**", recursive=True) if os.path.isfile(path)))
"""


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.name != "train.py")
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("first\n")
    return tree(folder)


def held(ran):
    return {(held.effect.value, held.target) for held in ran.trace.run.about.held_back}


@pytest.mark.parametrize("guard", GUARDS)
def test_every_kind_of_write_stays_in_the_trial(trial, work, guard):
    (work / "link").symlink_to("target")
    before = fill(work, "log.txt", "model.pt", "gone.txt", "target", "old/a", "old/inner/b")

    ran = trial(PROGRAM, guard, ranks=2)

    assert ran.output == (
        "copy/a copy/inner/b link log.txt model.pt out/array.npy out/atomic out/deep/new.pt out/model.safetensors "
        "out/moved renamed/a target train.py"
    )
    assert tree(work) == before
    assert held(ran) >= {("write", name) for name in ("copy/", "log.txt", "model.pt", "out/", "target")}
    assert {target for effect, target in held(ran) if effect == "removal"} >= {"gone.txt", "old/"}


OTHER_WRITERS = """
import os, subprocess
import datasets, h5py, pandas, torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with open("worker.txt", "w") as file:
            return file.write("second")


if __name__ == "__main__":
    os.system("rm -rf best")
    pandas.DataFrame({"a": [1, 2]}).to_parquet("table.parquet")
    with h5py.File("arrays.h5", "w") as file:
        file["a"] = [3]
    list(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn"))
    with open(os.path.join(os.environ["XDG_CACHE_HOME"], "features"), "w") as file:
        file.write("second")
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"x": [4]}).save_to_disk("prepared")
    mapped = datasets.load_from_disk("prepared").map(lambda row: {"x": row["x"] + 1})
    print(pandas.read_parquet("table.parquet")["a"].tolist(), h5py.File("arrays.h5")["a"][0], mapped[0]["x"])
    print(open("worker.txt").read(), os.path.exists("best"))
"""


@pytest.mark.parametrize("guard", ["overlay", "landlock", pytest.param("redirect", marks=pytest.mark.slow)])
def test_children_native_code_and_caches_change_nothing(trial, work, guard, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(work))  # A compiler's cache that holds the job is not opened up.
    before = fill(work, "best/model.pt", "table.parquet", "arrays.h5", "worker.txt", "cache/features")

    ran = trial(OTHER_WRITERS, guard)

    assert ran.printed(0) == ["[1, 2] 3 5", f"second {guard != 'overlay'}"], ran.output
    assert tree(work) == before
    assert (("removal", "best/") if guard == "overlay" else ("child", "rm")) in held(ran)
    assert held(ran) >= {("write", name) for name in ("table.parquet", "arrays.h5", "worker.txt", "cache/features")}
    remarks = " ".join(ran.trace.run.about.remarks)
    assert ("Not guarded on this system: files that native code writes" in remarks) == (guard == "redirect")


NATIVE_WRITE = """
import ctypes, os

file = ctypes.CDLL(None, use_errno=True).creat(b"table.arrow", 0o644)
if file < 0:
    raise OSError(os.strerror(ctypes.get_errno()))
os.write(file, b"second")
print(open("table.arrow").read())
"""


def test_an_overlay_takes_a_write_that_no_patch_knows_of(trial, work):
    before = fill(work, "table.arrow")
    assert trial(NATIVE_WRITE).output == "second"
    assert tree(work) == before


def test_a_write_that_landlock_refuses_is_a_limit_and_no_crash(trial, work):
    before = fill(work, "table.arrow")
    ran = trial(NATIVE_WRITE, "landlock")
    assert tree(work) == before
    assert not alarms(ran) and ran.trace.verdict.failed
    assert "held back a write by native code" in ran.trace.verdict.unseen[0]
    assert "stopped at a limit of the trial" in " ".join(ran.trace.report("text").split())


def test_a_new_file_that_native_code_cannot_find_is_a_limit_and_no_crash(trial):
    ran = trial("import pyarrow.csv\nopen('rows.csv', 'w').write('a')\npyarrow.csv.read_csv('rows.csv')", "landlock")
    assert not alarms(ran) and "native code then could not find" in ran.trace.verdict.unseen[0]


@pytest.mark.parametrize("guard", GUARDS)
def test_the_programs_own_missing_file_is_its_crash(trial, guard):
    ran = trial("import os\nos.mkdir('out')\nopen('out/missing.txt')", guard)
    assert [finding.kind for finding in alarms(ran)] == ["crash"]


def test_with_no_help_from_the_kernel_no_child_that_could_write_is_started(trial, work):
    before = fill(work, "best/model.pt")
    ran = trial("import subprocess\nsubprocess.run(['uname'])\nsubprocess.run(['rm', '-r', 'best'])", "redirect")
    assert tree(work) == before
    assert ran.printed(0) == [os.uname().sysname] and not alarms(ran)
    assert "held back the child process `rm`" in ran.trace.verdict.unseen[0]


@pytest.mark.parametrize("guard", GUARDS)
def test_a_write_through_a_new_link_does_not_reach_the_real_file(trial, work, guard):
    before = fill(work, "best/model.pt")
    text = "import os\nos.symlink(os.path.abspath('best'), 'last')\nopen('last/model.pt', 'w').write('second')\n"
    assert trial(text + "print(open('best/model.pt').read())", guard).output == "second"
    assert tree(work) == before


@pytest.mark.parametrize("start", ["cold", "started ahead"])
def test_ranks_with_threads_are_in_the_sandbox_too(trial, work, monkeypatch, start):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    text = "import os, numpy\nfor name in {'a', 'b'}:\n    os.system(f'touch {name}')\nprint(*sorted(os.listdir()))"
    assert trial(text, cold=start == "cold").output == "a b train.py"
    assert tree(work) == {}


@pytest.mark.skipif(not shutil.which("unshare"), reason="it takes `unshare` to be an ordinary user")
def test_an_ordinary_user_gets_an_overlay_too(work):
    as_user = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    if subprocess.run([*as_user, "unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("this system gives no user namespace")
    before = fill(work, "best/model.pt", "old/model.pt")
    text = (
        "import os\nos.system('rm -r best')\nos.rename('old', 'new')\nprint(*sorted(os.listdir()), *os.listdir('new'))"
    )
    (work / "train.py").write_text(text)
    command = [*as_user, sys.executable, "-m", "zeroscope", "run", "--dry", "--cold", "-n", "2", "train.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "new train.py model.pt" in output and "the removal of `best/` and `old/`" in " ".join(output.split())
    assert tree(work) == before


def test_a_trial_leaves_no_process_behind_and_signals_no_other(trial, work):
    with subprocess.Popen(["sleep", "60"]) as other:
        text = f"import os\nos.system('setsid sleep 61 >/dev/null 2>&1 & echo $!; kill {other.pid}')"
        ran = trial(text)
        assert other.poll() is None and ("signal", "sleep") in held(ran)
        other.kill()
    assert eventually(lambda: not is_running(int(ran.output)), seconds=30)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("verb", "number"), [("fix", "SIGHUP"), ("run --dry", "SIGHUP"), ("run --verify", "SIGKILL")])
def test_no_folder_outlives_the_launcher(work, tmp_path, verb, number):
    (temporary := tmp_path / "tmp").mkdir()
    (work / "train.py").write_text("import time\nopen('a', 'w').close()\ntime.sleep(100)")
    command = [sys.executable, "-m", "zeroscope", *verb.split(), "-n", "1", "train.py"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}, stdout=subprocess.DEVNULL) as launcher:
        assert eventually(lambda: list(temporary.glob("zeroscope-*/rank0.*")), seconds=30)
        launcher.send_signal(signal.Signals[number])
    assert launcher.returncode != 0
    assert eventually(lambda: not list(temporary.glob("zeroscope-*")), seconds=30)


@pytest.mark.slow
def test_a_dry_run_leaves_no_made_up_values_in_the_cache_of_data_sets(work, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(work / "hub"))
    (work / "rows.jsonl").write_text(json.dumps({"x": 2.0}))
    (work / "train.py").write_text(
        "import datasets, torch\n"
        "layer = torch.nn.Linear(1024, 1024).cuda()\n"
        "rows = datasets.load_dataset('json', data_files='rows.jsonl', split='train')\n"
        "zero = lambda row: {'y': (layer(torch.ones(1024).cuda()) * 0).sum().item()}\n"
        "print(rows.map(zero, new_fingerprint='scores')[0]['y'])\n"
    )
    printed = [
        [line.text for line in zeroscope.run("train.py", 1, quiet=True, dry=dry).run.output if not line.error]
        for dry in (True, False)
    ]
    assert printed == [["1.0"], ["0.0"]]
