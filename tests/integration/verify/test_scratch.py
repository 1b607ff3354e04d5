"""A run with a scratch folder sees its own writes, and leaves the user's files as they were."""

from dataclasses import replace

from zeroscope.api.display.screen import Screen
from zeroscope.api.run import follow, plan_for
from zeroscope.launch.supervisor.supervisor import Supervisor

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
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_every_kind_of_write_stays_in_the_scratch_folder(tmp_path, monkeypatch):
    work = tmp_path / "work"
    (work / "old" / "inner").mkdir(parents=True)
    for name in ("log.txt", "model.pt", "gone.txt", "target", "old/a", "old/inner/b"):
        (work / name).write_text("first\n")
    (work / "link").symlink_to("target")
    (work / "train.py").write_text(PROGRAM)
    monkeypatch.chdir(work)
    before = tree(work)

    supervisor = Supervisor(replace(plan_for("train.py", 2, (), (), {}), scratch=tmp_path / "scratch"))
    follow(supervisor, Screen())

    assert [line.text for line in supervisor.snapshot().output if not line.chatter] == [
        "copy/a copy/inner/b link log.txt model.pt out/array.npy out/atomic out/deep/new.pt out/model.safetensors "
        "out/moved renamed/a target train.py"
    ]
    assert tree(work) == before
