"""What people put around their script on a cluster: a launcher, its configuration file and `--local_rank`."""

import os
import subprocess
import sys

import pytest

import zeroscope
from tests.support.zero_program import alarms, assert_clean

ZERO3 = """\
distributed_type: DEEPSPEED
deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 1, deepspeed_multinode_launcher: pdsh}
mixed_precision: bf16
num_machines: 4
main_process_ip: 192.0.2.1
num_processes: 3
"""
FSDP2 = "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}\nnum_processes: 8\n"
ACCELERATE = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
net = torch.nn.Linear(8, 2)
loader = torch.utils.data.DataLoader(torch.ones(12, 8), batch_size=2)
model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
accelerator.backward(model(next(iter(loader)).to(net.weight.dtype)).sum())
optimizer.step()
print(accelerator.num_processes, accelerator.distributed_type.value, net.weight.dtype)
"""
PARSER = "import argparse, click\np = argparse.ArgumentParser()\n"
DDP = """
import os, sys, torch
def train(rank=None):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    print(torch.distributed.get_world_size(), sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("text", "ranks", "printed"),
    [
        (ZERO3, None, "3 DEEPSPEED torch.bfloat16"),
        (ZERO3, 2, "2 DEEPSPEED torch.bfloat16"),
        (FSDP2, 2, "2 FSDP torch.float32"),
    ],
)
def test_accelerates_file_says_how_to_shard(run_program, text, ranks, printed):
    ran = run_program(ACCELERATE, ranks, {"cluster.yaml": text}, config_file="cluster.yaml")
    assert_clean(ran)
    assert ran.printed(1)[-1] == printed and all(weight.shards > 1 for weight in ran.trace.run.catalog.parameters)
    assert "--config-file cluster.yaml" in ran.trace.run.about.command


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read cluster.yaml: No such file"),
        ("a: [", "cannot read cluster.yaml: while parsing"),
        ('{"zero_optimization": {"stage": 3}}', "not a configuration file of accelerate"),
        (f"{FSDP2}zero: 3", "accelerate cannot use cluster.yaml: .*unknown keys.*zero"),
    ],
)
def test_a_bad_file_is_named(run_program, text, message):
    with pytest.raises(zeroscope.LaunchError, match=message):
        run_program(ACCELERATE, 2, {"cluster.yaml": text} if text else {}, config_file="cluster.yaml")


def test_a_deepspeed_section_that_the_file_does_not_switch_on_is_told(run_program):
    text = "distributed_type:\ndeepspeed_config: {zero_stage: 3}\n"
    ran = run_program(ACCELERATE, 2, {"cluster.yaml": text}, config_file="cluster.yaml")
    assert (
        "The program ran without DeepSpeed: cluster.yaml has a `deepspeed_config`, but its `distributed_type` is "
        "empty. Set that to `DEEPSPEED`."
    ) in ran.trace.run.about.remarks


def test_a_file_that_the_script_never_uses_is_an_error(run_program):
    ran = run_program(f"{DDP}train()", 2, {"cluster.yaml": FSDP2}, config_file="cluster.yaml")
    assert [(finding.kind, finding.severity, finding.site.line) for finding in alarms(ran)] == [
        ("not-sharded", "error", ran.line(".step()"))
    ]


@pytest.mark.parametrize(
    "code",
    [
        "p.add_argument('--local_rank', required=True)\nprint(p.parse_args().local_rank)",
        "p.add_argument('--local-rank')\nprint(p.parse_known_args()[0].local_rank)",
        "click.command()(click.option('--local_rank')(lambda local_rank: print(local_rank)))()",
    ],
)
def test_a_script_that_declares_its_local_rank_gets_it(run_program, code):
    ran = run_program(PARSER + code)
    assert (ran.printed(0), ran.printed(1)) == (["0"], ["1"])


def test_one_that_does_not_or_is_given_one_gets_none(run_program):
    code = PARSER + "p.add_argument('--NAME')\nprint(*vars(p.parse_args()).values())"
    assert run_program(code).output == "None"
    assert run_program(code.replace("NAME", "local_rank"), args=["--local_rank", "7"]).output == "7"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(f"{DDP}train()")
    (tmp_path / "prepared.py").write_text(ACCELERATE)
    (tmp_path / "cluster.yaml").write_text(ZERO3)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("torchrun --nnodes 4 --nproc-per-node 8 train.py -x", "2 ['-x']"),
        ("torchrun --standalone -m train", "2 []"),
        ("python -m torch.distributed.launch --nproc-per-node 8 train.py", "2 ['--local-rank=1']"),
        ("deepspeed --num_gpus 8 train.py -x", "2 ['--local_rank=1', '-x']"),
        ("accelerate launch --config_file cluster.yaml prepared.py", "2 DEEPSPEED torch.bfloat16"),
        ("accelerate launch --num_processes 8 --multi_gpu prepared.py", "2 MULTI_CPU torch.float32"),
    ],
)
def test_a_launchers_worker_runs_on_our_ranks(folder, line, printed):
    command, *words = line.split()
    trace = zeroscope.run(command, 2, args=words, quiet=True, timeout=120)
    assert not trace.verdict.failed and trace.verdict.checked, str(trace)
    assert printed in [line.text for line in trace.run.output if 1 in line.ranks]
    assert any("started no processes" in remark for remark in trace.run.about.remarks)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torchrun --nproc-per-node gpu nosuch.py", "cannot read nosuch.py"),
        ("torchrun --bogus train.py", "`torchrun` refused its command line: unrecognized arguments: --bogus"),
        ("torchrun -m nosuch", "there is no module nosuch"),
        ("deepspeed --num_gpus many train.py", "`deepspeed` refused its command line: .*invalid int value"),
        ("accelerate launch --config_file nosuch.yaml train.py", "`accelerate launch` refused .*nosuch.yaml"),
    ],
)
def test_a_launchers_complaint_is_wrong_usage(folder, line, message):
    command, *words = line.split()
    with pytest.raises(zeroscope.LaunchError, match=message):
        zeroscope.run(command, 2, args=words, quiet=True, timeout=120)


def test_a_complaint_of_the_script_under_a_launcher_is_its_crash(folder):
    (folder / "parser.py").write_text(f"{PARSER}p.parse_args()")
    trace = zeroscope.run("torchrun", 2, args=["parser.py", "--bogus"], quiet=True, timeout=120)
    assert [finding.kind for finding in trace.findings] == ["crash"]


def test_variables_and_a_scheduler_before_the_launcher(folder):
    (folder / "show.py").write_text("import os\nprint('sees', os.environ['A'], os.environ['B'])")
    line = ["A=1 2", "srun", "-N", "4", "--gres=gpu:8", "-J", "deepspeed", "env", "B=x=y", "torchrun", "show.py"]
    run = [sys.executable, "-m", "zeroscope", "run", "-n", "2", "-o", "a.zeroscope.json"]
    done = subprocess.run([*run, *line], capture_output=True, text=True)
    assert done.returncode == 0 and "sees 1 2 x=y" in done.stdout, done
    assert zeroscope.load("a.zeroscope.json").run.about.command.endswith("-n 2 'A=1 2' B=x=y torchrun show.py")
    for line, message in (("srun -N 2 bash -c x.py", "no Python program follows"), ("torchrun no.py", "cannot read")):
        done = subprocess.run([*run, *line.split()], capture_output=True, text=True)
        assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='1'), torch.multiprocessing.spawn(train, nprocs=2)",
        "__import__('accelerate').notebook_launcher(train, num_processes=8)",
    ],
)
def test_workers_that_the_program_spawns_are_our_ranks(run_program, start):
    ran = run_program(DDP + start)
    assert_clean(ran)
    assert ran.trace.verdict.checked and ran.printed(1)[-1] == "2 []"


def test_another_number_of_workers_is_refused_with_the_right_one(run_program):
    with pytest.raises(zeroscope.LaunchError, match="run it with -n 4"):
        run_program(f"{DDP}torch.multiprocessing.spawn(train, nprocs=4)")


def test_one_worker_for_want_of_gpus_is_refused_and_a_helper_is_not(run_program):
    count = "torch.cuda.device_count() if torch.cuda.is_available() else 1"
    code = f"{DDP}def work(rank):\n    train()\ntorch.multiprocessing.spawn(work, nprocs={count})"
    with pytest.raises(zeroscope.LaunchError, match=r"1 worker, .* -n 1, or with --emulate-cuda"):
        run_program(code)
    assert run_program(code, emulate_cuda=True).printed(1)[-1] == "2 []"
    helper = f"{DDP}def download(_):\n    print('helped')\nif __name__ == '__main__':\n"
    assert "helped" in run_program(f"{helper}    torch.multiprocessing.spawn(download), train()").output


@pytest.mark.parametrize(
    "call", ["subprocess.run([sys.executable, '-u', 'inner.py', 'a b'])", "os.system('X=1 python inner.py \"a b\"')"]
)
def test_an_unwatched_child_is_named_with_the_command_to_use(run_program, call):
    verdict = run_program(f"import os, subprocess, sys\n{call}", files={"inner.py": ""}).trace.verdict
    assert "ran unwatched" in verdict.unseen[0] and "`zeroscope run -n 2 inner.py 'a b'`" in verdict.unseen[0]


@pytest.mark.parametrize(("name", "what"), [("a.ipynb", "a notebook"), ("job.sh", "a shell script")])
def test_a_file_that_is_no_script_is_refused(folder, name, what):
    (folder / name).write_text("{}")
    for verb in (["run"], ["record", "-o", "runs"]):
        done = subprocess.run([sys.executable, "-m", "zeroscope", *verb, name], capture_output=True, text=True)
        assert done.returncode == 2 and f"{name} is not a Python script but {what}" in done.stderr


@pytest.mark.slow
def test_record_emulates_cuda_when_it_is_told_to(folder):
    on_gpus = "torch.set_default_device(int(os.environ['LOCAL_RANK']))\ntrain()"
    (folder / "gpu.py").write_text(DDP.replace("gloo", "nccl") + on_gpus)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    record = ["-m", "zeroscope", "record", "--emulate-cuda", "-o", "runs", "gpu.py"]
    subprocess.run([sys.executable, *torchrun, *record], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    trace = zeroscope.load("runs")
    assert not trace.verdict.failed and "NCCL (by gloo)" in trace.run.about.remarks[0]
