"""What CUDA and NCCL refuse is refused, with a finding that names the tensor, and what they accept runs."""

import textwrap

import pytest

from tests.support.gpu_rules import ACCEPTED, PRELUDE, REFUSED, checking_program
from tests.support.zero_program import alarms, assert_clean


@pytest.mark.parametrize("options", [{}, {"dry": True}], ids=["real", "dry"])
def test_each_call_is_refused_or_accepted_as_on_a_gpu(run_program, options):
    ran = run_program(checking_program(with_peers=not options), **options)
    assert_clean(ran)
    told = dict(line.split(": ", 1) for line in ran.printed(0) if ": " in line)
    assert {name: outcome for name, outcome in told.items() if outcome != "as expected"} == {}
    assert len(told) >= len(REFUSED) + len(ACCEPTED)


def finding_of(run_program, code):
    ran = run_program(PRELUDE + textwrap.dedent(code))
    (finding,) = alarms(ran)
    assert ran.trace.verdict.failed and finding.site.line == ran.line("# raises")
    return ran, finding


def test_a_table_that_the_model_leaves_behind_is_named_with_the_line_that_made_it(run_program):
    ran, finding = finding_of(
        run_program,
        """
        class Positions(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = torch.arange(8.0).sin()  # made
            def forward(self, x):
                return x + self.table[:4] * 2  # raises
        nn.Sequential(nn.Linear(4, 4), Positions()).cuda()(gpu)
        """,
    )
    assert (finding.kind, finding.ranks, finding.parameters) == ("device-mismatch", (0, 1), ("1.table",))
    assert finding.places[0].frame.line == ran.line("# made") and "register_buffer" in finding.advice[0].code


def test_code_that_first_runs_after_many_steps_is_checked(run_program):
    _, finding = finding_of(
        run_program,
        """
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda())
        optimizer, branches = torch.optim.SGD(model.parameters(), 0.1), set()
        for step in range(8):
            output = model(gpu)
            branches.add((output + 1).is_cuda)
            output.sum().backward(), optimizer.step()
        assert branches == {True} and not torch._C._len_torch_dispatch_stack()
        with torch.no_grad():
            model(gpu).argmax(0).numpy()  # raises
        """,
    )
    assert finding.kind == "device-mismatch" and ".cpu()" in finding.advice[0].code


def test_ranks_that_all_use_the_first_gpu(run_program):
    ran = run_program(
        """
        import torch
        torch.distributed.init_process_group("nccl")
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        """
    )
    (finding,) = alarms(ran)
    assert (finding.kind, finding.title, finding.site.line) == ("device-mismatch", "two ranks use cuda:0", 3)
    assert "set_device" in finding.advice[0].code


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("dist.all_reduce(gpu[::2])  # raises", "contiguous"),
        (
            "from torch.distributed.checkpoint import async_save\nasync_save({}, checkpoint_id='x')  # raises",
            "cpu:gloo",
        ),
        (
            "sent, got = torch.ones(2, 1 << 21, device='cuda')\n"
            "[work.wait() for work in (dist.isend(sent, 1 - rank), dist.irecv(got, 1 - rank))]  # raises",
            "batch_isend_irecv",
        ),
    ],
)
def test_another_refusal_is_a_crash_with_advice(run_program, code, advice):
    _, finding = finding_of(run_program, code)
    assert finding.kind == "crash" and advice in finding.advice[0].code


def test_a_program_that_is_only_shown_a_gpu_need_not_move_its_batch(run_program):
    code = """
        import deepspeed, torch
        model = torch.nn.Linear(4, 4)
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        engine.backward(loss := engine(torch.ones(2, 4)).sum())
        torch.distributed.all_reduce(torch.ones(2)), loss.detach().numpy()
    """
    assert_clean(run_program(code, emulate_cuda=True))


def test_a_program_on_its_path_for_the_cpu_has_no_operator_checked(run_program):
    code = """
        import torch
        torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")
        print(torch._C._len_torch_dispatch_stack())
    """
    assert run_program(code, 1).output == "0"


def test_a_fused_optimizer_refuses_weights_on_the_host(run_program):
    _, finding = finding_of(
        run_program,
        """
        from apex.optimizers import FusedAdam
        model = nn.Linear(4, 4)
        model(host).sum().backward()
        FusedAdam(model.parameters()).step()  # raises
        """,
    )
    assert finding.kind == "device-mismatch" and "`FusedAdam` needs them on the GPU" in finding.title


@pytest.mark.parametrize(
    "code",
    ["dist.all_reduce(gpu.to(torch.float8_e5m2))", "F.group_norm(gpu.half()[None], 1, gpu.bfloat16())"],
    ids=["gloo", "a kernel"],
)
def test_an_error_of_gloo_or_of_a_cpu_kernel_is_not_the_programs_crash(run_program, code):
    trace = run_program(PRELUDE + code).trace
    assert not trace.findings and "not at a fault" in trace.verdict.unseen[0], trace


def test_a_launcher_that_the_program_starts_runs_its_worker_on_the_ranks(run_program):
    code = """
        import os, subprocess
        line = "torchrun --nproc-per-node 8 worker.py 7".split()
        print(subprocess.run(line, env={**os.environ, "WORD": "given"}, check=True).returncode, os.environ["RANK"])
    """
    worker = PRELUDE + "import sys\nprint(dist.get_world_size(), sys.argv[1], os.environ['WORD'])"
    ran = run_program(code, files={"worker.py": worker})
    assert_clean(ran)
    assert ran.printed(1) == ["2 7 given", "0 1"]


def test_fsdp1s_optimizer_states_do_not_share_memory_and_its_shards_have_a_device(run_program):
    code = """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, StateDictType
        model = FSDP(nn.Linear(4, 4), device_id=rank, use_orig_params=True)
        optimizer = torch.optim.Adam(model.parameters())
        model(gpu).sum().backward(), optimizer.step()
        for state in FSDP.optim_state_dict(model, optimizer)["state"].values():
            print("moments", *(round(state[name].max().item(), 4) for name in ("exp_avg", "exp_avg_sq")))
        with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            model.state_dict()["weight"].device
        """
    early = "import torch.distributed._shard.sharded_tensor\n"
    ran = run_program(early + PRELUDE + textwrap.dedent(code))
    assert_clean(ran)
    assert ran.printed(0).count("moments 0.1 0.001") == 2


def test_a_failed_load_of_a_distributed_checkpoint_names_its_cause(run_program):
    code = """
        import torch.distributed.checkpoint as dcp
        dcp.save(dict(old=gpu), checkpoint_id="saved")
        dcp.load(dict(new=gpu), checkpoint_id="saved")  # raises
        """
    assert "Missing key in checkpoint state_dict: new" in finding_of(run_program, code)[1].title
