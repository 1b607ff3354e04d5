"""A finding's line, name, reason and advice follow from what happened, whatever the program's things are called."""

import textwrap

import pytest

from tests.support.builder import advice, places
from tests.support.misuses import DEFAULTS
from tests.support.zero_program import alarms, assert_clean, program


@pytest.fixture
def run(run_program):
    return lambda code, zero=None, **options: run_program(program((3, code), zero=zero), **options)


def found(ran):
    return [(finding.kind, finding.severity, finding.site.line) for finding in alarms(ran)]


def test_the_users_code_is_watched_in_a_folder_that_is_named_like_a_library(run):
    ran = run("""
        import pathlib, runpy
        path = pathlib.Path(f"{rank}/deepspeed/utils/norms.py").absolute()
        path.parent.mkdir(parents=True)
        path.write_text("weight.norm()")
        runpy.run_path(str(path), {"weight": initialize(Net()).module.head.weight})
    """, ranks=1)  # fmt: skip
    assert found(ran) == [("unguarded-read", "error", 1)]


def test_a_helper_of_deepspeed_acts_for_its_caller_and_an_accessor_does_not(run):
    ran = run("""
        from deepspeed.runtime.utils import get_weight_norm
        initialize(Net())
        train()
        deepspeed.utils.safe_get_full_fp32_param(model.head.weight)
        get_weight_norm(list(model.parameters()))  #!
    """)
    assert found(ran) == [("unguarded-read", "error", ran.line("#!"))]


@pytest.mark.parametrize("copier", ["copy.deepcopy", "torch.optim.swa_utils.AveragedModel", "duplicate"])
def test_a_copy_of_the_model_is_a_warning_however_it_is_spelt(run, copier):
    ran = run(f"duplicate, net = copy.deepcopy, Net()\nwith partitioning():\n    net = Net()\n{copier}(net)  #!")
    assert found(ran) == [("empty-save", "warning", ran.line("#!"))]


SAVES = """
    import tempfile
    from safetensors.torch import save_file
    initialize(Net())
    with Gathered(model.parameters()):
        whole = {{name: value.clone() for name, value in model.state_dict().items()}}
    stub, folder = model.state_dict(), tempfile.TemporaryDirectory()
    if rank == 0:
        {}
    folder.cleanup()
"""


@pytest.mark.parametrize(
    ("saves", "is_lost"),
    [
        ("torch.save(stub, 'a'); torch.save(whole, './a')", False),
        ("torch.save(stub, folder.name + '/a'); torch.save(whole, folder.name + '/a')", False),
        ("save_file(stub, 'a'); save_file(whole, 'b'); os.replace('b', 'a')", False),
        ("torch.save(stub, 'a'); torch.save(whole, 'b')", True),
        ("torch.save(whole, 'a'); torch.save(stub, 'a')", True),
        ("torch.save(stub, 'a'); torch.save({'step': torch.ones(1)}, 'a')", True),
        ("[torch.save(stub, name) for name in 'ab']; torch.save(whole, 'a')", True),
    ],
)
def test_placeholders_are_lost_only_in_a_file_that_no_whole_one_replaces(run, saves, is_lost):
    assert [finding.kind for finding in alarms(run(SAVES.format(saves)))] == ["empty-save"] * is_lost


def test_a_lucky_copy_is_blamed_where_it_was_made(run):
    ran = run("""
        initialize(Net())
        train()
        before = model.head.weight.detach().clone()  #!
        train()
        with Gathered(model.head.weight):
            (model.head.weight - before).norm()  # used
    """, zero=DEFAULTS)  # fmt: skip
    assert found(ran) == [("lucky-use", "warning", ran.line("#!"))]
    assert places(alarms(ran)[0])["copy used"] == ran.line("# used")
    assert "    before = model.head.weight.detach().clone()" in advice(alarms(ran)[0])


@pytest.mark.parametrize(
    ("read", "name"),
    [
        ("model.first.weight.sum()", "first.weight"),
        ("model.second.weight.data.sum()", "second.weight"),
        ("layer = model.second\nweight = layer.weight\nweight.sum()", "second.weight"),
    ],
)
def test_a_tied_weight_goes_by_the_name_that_the_line_used(run, read, name):
    tie = "model = nn.ModuleDict(dict(first=nn.Linear(4, 4), second=nn.Linear(4, 4)))\n"
    (finding,) = alarms(run(f"{tie}model.second.weight = model.first.weight\ninitialize(model)\n{read}", ranks=1))
    assert finding.title == f"{name} was used while partitioned"
    assert set(finding.parameters) == {"first.weight", "second.weight"}


def test_the_users_own_init_weights_gets_no_advice_on_transformers(run):
    (finding,) = alarms(run("""
        class Own(Net):
            def __init__(self):
                super().__init__()
                self._init_weights()
            def _init_weights(self):
                self.head.weight.data.zero_()
        with partitioning():
            Own()
    """))  # fmt: skip
    assert "Transformers" not in finding.why + advice(finding) and "modifier_rank=0" in advice(finding)


def test_the_users_own_generate_is_not_told_of_synced_gpus(run):
    (finding,) = alarms(run("""
        def generate(length):
            with torch.no_grad():
                return [engine(x) for _ in range(length)]
        initialize(Net())
        generate(2 + rank)
        dist.barrier()
    """, zero={"stage3_max_reuse_distance": 0}))  # fmt: skip
    assert finding.kind == "rank-divergence" and "synced_gpus" not in advice(finding)


PADDED = """
    initialize(Net())
    for _ in range(2):
        loss, unused_output = engine(x).sum(), engine(x)
        if rank == 0:
            loss = loss + unused_output.sum()
        {}
        engine.backward(loss)
        engine.step()
"""


def test_ranks_inside_one_backward_are_told_of_their_losses_and_the_advice_mends_it(run):
    zero = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    (finding,) = alarms(run(PADDED.format(""), zero=zero))
    assert "same backward" in finding.why and "Make the call on every rank" not in advice(finding)
    assert_clean(run(PADDED.format(finding.advice[0].code), zero=zero))


def test_a_divergence_stands_at_the_extra_pass_and_not_where_a_rank_later_blocked(run):
    ran = run("""
        initialize(Net())
        train(2)
        if rank == 1:
            with torch.no_grad():
                engine(x)  #!
        train(2)
    """, zero={"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0})  # fmt: skip
    assert found(ran) == [("rank-divergence", "error", ran.line("#!"))], ran.trace.report("text")


def test_a_method_that_skips_the_root_of_fsdp2_is_told_to_be_registered(run_program):
    code = textwrap.dedent("""
        import torch
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        class Base(torch.nn.Module):
            def encode(self, x):
                return self.layer(x)
        class Net(Base):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 4)
        net = fully_shard(Net(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        {}
        net.encode(torch.ones(4))
    """)
    (finding,) = alarms(run_program(code.format("")))
    assert "entered through `encode`" in finding.why
    assert_clean(run_program(code.format(finding.advice[0].code)))
