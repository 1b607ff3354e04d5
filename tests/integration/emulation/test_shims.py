"""Programs that were written for GPUs run unchanged on CPU ranks, with no compiler."""

import pytest

ADAM = """
import copy
import deepspeed, torch
from torch import nn

deepspeed.ops.op_builder.builder.OpBuilder.jit_load = None
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 1))
reference, inputs = copy.deepcopy(model), torch.randn(4, 8)
settings = {"lr": 0.05, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-6}
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0,
    "optimizer": {"type": "Adam", "params": settings | {"adam_w_mode": DECOUPLED}},
    # Over gloo, older DeepSpeed may use persistent weights before their gather has ended.
    "zero_optimization": {
        "stage": 3, "offload_optimizer": {"device": OFFLOAD}, "stage3_param_persistence_threshold": 0
    },
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
optimizer = (torch.optim.AdamW if DECOUPLED else torch.optim.Adam)(reference.parameters(), **settings)
for _ in range(5):
    loss, expected = engine(inputs).square().mean(), reference(inputs).square().mean()
    torch.testing.assert_close(loss, expected)
    engine.backward(loss), engine.step()
    optimizer.zero_grad(), expected.backward(), optimizer.step()
print(type(engine.optimizer.optimizer).__name__)
"""


def shims(ran):
    return [remark.split()[2].removesuffix("'s") for remark in ran.trace.run.about.remarks if "CPU shim" in remark]


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize(("offload", "optimizer"), [("none", "FusedAdam"), ("cpu", "DeepSpeedCPUAdam")])
def test_deepspeeds_adam_makes_torchs_updates(run_program, offload, optimizer, decoupled):
    ran = run_program(ADAM.replace("DECOUPLED", str(decoupled)).replace("OFFLOAD", repr(offload)))
    assert not ran.trace.verdict.failed, ran.output
    assert ran.printed(0)[-1] == optimizer
    assert any("Adam kernel" in remark for remark in ran.trace.run.about.remarks)


def test_a_shim_is_named_only_when_it_took_effect(run_program):
    assert shims(run_program("import deepspeed, accelerate")) == []
    assert shims(run_program("import deepspeed\ndeepspeed.init_distributed()")) == []
    assert shims(run_program("import accelerate\naccelerate.Accelerator()")) == ["accelerate"]


def test_a_program_that_picks_its_own_port_meets_all_the_same(run_program):
    ran = run_program("""
        import os, socket, torch.distributed as dist
        unserved = socket.socket()
        unserved.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(unserved.getsockname()[1])
        dist.init_process_group("gloo")
        print(dist.get_world_size())
    """)
    assert ran.output == "2" and "the ranks met at the launcher's store" in ran.trace.run.about.remarks[0]


def test_accelerate_without_deepspeed_gets_real_ranks(run_program):
    ran = run_program("""
        import torch
        from accelerate import Accelerator
        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Linear(2, 2))
        print(type(model).__name__, accelerator.gather(torch.tensor([accelerator.process_index])).tolist())
    """)
    assert (ran.output, shims(ran)) == ("DistributedDataParallel [0, 1]", ["accelerate"])


def test_lightning_fabric(run_program):
    ran = run_program("""
        import torch
        from lightning import Fabric
        fabric = Fabric(strategy="deepspeed_stage_3", devices=2)
        fabric.launch()
        model = torch.nn.Linear(4, 2)
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        fabric.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        print("ranks", fabric.world_size)
    """)
    assert not ran.trace.verdict.failed, ran.output
    assert ran.printed(1)[-1] == "ranks 2" and "Lightning" in shims(ran)


def test_deepspeed_starts_no_program_in_a_step(run_program):
    listener = "import sys\nsys.addaudithook(lambda event, _: event == 'subprocess.Popen' and print('started'))\n"
    source = ADAM.replace("DECOUPLED", "True").replace("OFFLOAD", "'none'")
    ran = run_program(source.replace("for _ in range(5):", f"{listener}for _ in range(5):"))
    assert not ran.trace.verdict.failed and ran.printed(0).count("started") <= 1, ran.output
