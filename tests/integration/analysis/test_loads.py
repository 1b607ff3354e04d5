"""Loads and saves on real ranks: keys that match nothing, loads on some ranks, and shards given to safetensors."""

import textwrap

import pytest

from tests.support.advice import follow_advice
from tests.support.zero_program import alarms, assert_clean, program, results

PRELUDE = """
import copy, torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
rank = dist.get_rank()

class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.head = nn.Linear(8, 2)
    def forward(self, x):
        return self.head(self.body(x))

def train(model, steps=2, teacher=lambda x: x[:, :2]):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        x = torch.randn(4, 4) + rank
        (model(x) - teacher(x).detach()).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model

def state(prefix="", seed=5):
    return {prefix + key: value for key, value in Net(seed).state_dict().items()}

def fsdp1(strategy=ShardingStrategy.NO_SHARD, **more):
    return FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), sharding_strategy=strategy, **more)
"""


def assert_marked(ran):
    """Each line that ends in `#! CAUSE` has a finding of that cause, and no other line has one."""
    lines = enumerate(ran.source.splitlines(), 1)
    marked = [(number, text.partition("#! ")[2]) for number, text in lines if "#! " in text]
    assert sorted((finding.site.line, finding.cause.value) for finding in alarms(ran)) == marked, str(ran.trace)


def test_faulty_loads(run_program):
    code = """
        model = Net()
        model.load_state_dict(state("_orig_mod."), strict=False)  #! keys_named_otherwise
        model = DDP(Net())
        model.load_state_dict(state(), strict=False)  #! keys_named_otherwise
        train(model)
        model = Net()
        model.load_state_dict({"model": state(), "step": 3}, strict=False)  #! state_dict_is_nested
        model = Net()
        model.load_state_dict({}, strict=False)  #! state_dict_is_empty
        train(DDP(model))

        model = train(DDP(Net()), 21)
        if rank == 0:
            model.module.load_state_dict(state())  #! load_not_sent
        train(model)
        teacher = Net()
        if rank == 0:
            teacher.load_state_dict(state())  #! load_not_sent
        train(DDP(Net()), teacher=teacher)
        model = DDP(Net())
        model.module.load_state_dict(state(seed=rank + 1))  #! loaded_different_values
        train(model)
        model = train(fsdp1())
        if rank == 1:
            model.load_state_dict(state())  #! load_not_sent
        train(model)
    """
    assert_marked(run_program(PRELUDE + textwrap.dedent(code)))


def test_right_loads(run_program):
    code = """
        model = Net()
        model.load_state_dict({key.replace("head", "fc"): value for key, value in state().items()}, strict=False)
        train(DDP(model))
        model = Net()
        if model.load_state_dict(state("module."), strict=False).missing_keys:
            model.load_state_dict(state())
        train(DDP(model))
        model, saved = Net(), state("module.")
        model.load_state_dict(saved, strict=False)
        for key, value in model.state_dict().items():
            value.copy_(saved["module." + key])
        train(DDP(model))

        model = Net()
        if rank == 0:
            model.load_state_dict(state())
        model = train(DDP(model))
        if rank == 0:
            model.module.load_state_dict(state(seed=6))
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, src=0)
        train(model)
        if rank == 0:
            kept = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(state(seed=7))
            model.module(torch.randn(4, 4))
            model.module.load_state_dict(kept)
        train(model).module.load_state_dict(state(seed=8))
        train(model)
        if rank == 0:
            model.module.load_state_dict(state(seed=9))
            model.module(torch.randn(4, 4))
        train(fsdp1(device_mesh=init_device_mesh("cpu", (2,))))
    """
    assert_clean(run_program(PRELUDE + textwrap.dedent(code)))


def test_a_hybrid_mesh_that_shards_over_one_rank(run_program):
    code = """
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
        train(fsdp1(ShardingStrategy.HYBRID_SHARD, device_mesh=mesh))
    """
    ran = run_program(PRELUDE + textwrap.dedent(code))
    (finding,) = alarms(ran)
    assert (finding.cause, finding.site.line) == ("hybrid_shard_of_one", ran.line("return FullySharded"))


def test_shards_given_to_safetensors(run_program):
    code = """
        from safetensors.torch import save_file
        model = train(fully_shard(Net(), mesh=init_device_mesh("cpu", (2,))))
        weights = {key: value.to(torch.bfloat16) for key, value in model.state_dict().items()}
        if rank == 0:
            save_file(weights, "model.safetensors")  #! dtensor_given_to_safetensors
    """
    ran = run_program(PRELUDE + textwrap.dedent(code))
    assert_marked(ran)
    assert "head.weight" in alarms(ran)[0].parameters
    follow_advice(run_program, ran, "", has_edit=True)


@pytest.mark.slow
def test_the_keys_of_peft_and_of_from_pretrained(run_program):
    code = """
        import peft, transformers
        def lora():
            return peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["head"]))
        adapter = peft.get_peft_model_state_dict(lora())
        model = lora()
        model.load_state_dict(adapter, strict=False)  #! keys_named_otherwise
        train(DDP(model))
        model = lora()
        peft.set_peft_model_state_dict(model, adapter)
        train(DDP(model))

        sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, vocab_size=16)
        def saved(prefix):
            bert, folder = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)), f"{prefix}{rank}"
            bert.config.save_pretrained(folder)
            torch.save({prefix + key: value for key, value in bert.state_dict().items()}, f"{folder}/pytorch_model.bin")
            return folder
        transformers.BertForSequenceClassification.from_pretrained(saved(""))
        transformers.BertForSequenceClassification.from_pretrained(saved("_orig_mod."))  #! keys_named_otherwise
    """
    assert_marked(run_program(PRELUDE + textwrap.dedent(code)))


NORMED = """
    with partitioning():
        layer = nn.Linear(16, 4)
        with Gathered(layer.weight, modifier_rank=0, enabled={gathers}):
            layer = nn.utils.{function}(layer)  #!
    initialize(nn.Sequential(layer))
    tell(train(2))
"""


@pytest.mark.parametrize("function", ["parametrizations.weight_norm", "weight_norm"])
def test_weight_norm_under_zero_init(run_program, function):
    ran = run_program(program((3, NORMED.format(function=function, gathers=False))))
    (finding,) = alarms(ran)
    assert (finding.cause, finding.parameters) == ("reparametrized_while_partitioned", ("weight",))
    assert finding.site.line == ran.line("#!")
    follow_advice(run_program, ran, "GatheredParameters(layer.weight, modifier_rank=0)", has_edit=False)
    advised = NORMED.format(function=function, gathers=True)
    mended = run_program(program((0, advised), (3, advised)))
    assert_clean(mended)
    unsharded, sharded = results(mended)
    assert sharded == pytest.approx(unsharded)


def test_a_gather_inside_a_gather_of_the_same_weight(run_program):
    code = """
        initialize(Net())
        with Gathered(list(model.parameters())):
            with Gathered(model.head.weight, modifier_rank=0):  #! nested_gather
                pass
    """
    ran = run_program(program((3, code)))
    assert_marked(ran)
    assert alarms(ran)[0].parameters == ("head.weight",)
