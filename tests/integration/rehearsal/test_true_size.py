"""A shrunk model has the faults of the true size, and none of its own."""

import json
from collections import Counter
from functools import partial

import pytest

from tests.support.rehearsed import FILES, LLAMA_7B
from tests.support.zero_program import alarms, assert_clean
from zeroscope.trace.events import Kind, State

JOB = """
import deepspeed, torch, transformers, torch.distributed as dist
from transformers.integrations import HfDeepSpeedConfig
config = dict(train_micro_batch_size_per_gpu=1, zero_allow_untested_optimizer=True, zero_optimization=dict(stage=3))
deepspeed.init_distributed()
partitioning = HfDeepSpeedConfig(config)
model = transformers.AutoModelForCausalLM.from_pretrained(".")
{before}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
engine.train()
tokens = torch.arange(8, device=engine.device).unsqueeze(0)
for step in range(4):
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
{after}
"""


def job(before="", after=""):
    return JOB.format(before=before, after=after)


def life_of_weights(ran, last_layer):
    """For each weight outside the middle layers: whether it is persistent, and how often step 2 releases it."""
    run, releases = ran.trace.run, Counter()
    for event in run.events(run.ranks[0], run.ranks[0].positions(Kind.STATE)):
        releases[event.subject] += event.step == 2 and event.detail.state is State.PARTITIONED
    return {
        weight.name.replace(f"layers.{last_layer}.", "layers.last."): (weight.persistent, releases[number])
        for number, weight in enumerate(run.catalog.parameters)
        if "layers" not in weight.name or weight.name.split(".")[2] in ("0", str(last_layer))
    }


slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("before", "sizes", "releases_of_first_layer"),
    [
        ("", {}, 2),
        slow("model.gradient_checkpointing_enable()", {}, 2),
        slow("", {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}, 2),
        slow(
            "", {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}, 1
        ),
    ],
    ids=["7B", "7B recomputed", "1B", "100M"],
)
def test_each_weight_is_kept_and_released_as_at_full_size(run_program, before, sizes, releases_of_first_layer):
    config = LLAMA_7B | sizes
    run = partial(run_program, job(before), files={"config.json": json.dumps(config)})
    small = life_of_weights(run(rehearse=True), 1)
    assert small == life_of_weights(run(dry=True, steps=3), config["num_hidden_layers"] - 1)
    assert small["model.layers.0.mlp.up_proj.weight"] == (False, releases_of_first_layer)
    assert small["model.layers.last.mlp.up_proj.weight"] == (False, 1) and small["model.norm.weight"][0]


def test_a_read_of_a_large_weight_is_an_error_and_of_a_persistent_one_is_not(run_program):
    reads = "model.model.norm.weight.norm()\nmodel.model.layers[0].mlp.up_proj.weight.norm()"
    ran = run_program(job(after=reads), files=FILES, rehearse=True)
    assert [(found.kind, found.site.line) for found in alarms(ran)] == [("unguarded-read", ran.line("up_proj"))]


@pytest.mark.slow
def test_a_layer_that_the_program_names_is_kept_on_a_second_run(run_program):
    ran = run_program(job(after="print(type(model.model.layers[20]).__name__)"), files=FILES, rehearse=True)
    assert_clean(ran)
    assert "LlamaDecoderLayer" in ran.printed(0) and not ran.trace.run.about.rehearsal.shrunk[0].depths


BERT = """
import torch, transformers
config = transformers.BertConfig(vocab_size=100)
model = transformers.AutoModel.from_config(config)
head = torch.nn.Linear({width}, 2)
print(*head(model(torch.arange(8).unsqueeze(0)).pooler_output).shape, config.hidden_size)
"""


def test_a_width_that_the_program_writes_out_is_kept_on_a_second_run(run_program):
    assert run_program(BERT.format(width="config.hidden_size"), 1, rehearse=True).printed(0) == ["1 2 96"]
    ran = run_program(BERT.format(width=768), 1, rehearse=True)
    assert_clean(ran)
    assert ran.printed(0) == ["1 2 768"]


def test_a_true_crash_stays_one(run_program):
    ran = run_program(BERT.format(width=100), 1, rehearse=True)
    assert [finding.kind for finding in alarms(ran)] == ["crash"]


def test_a_policy_that_goes_by_size_makes_the_true_units(run_program):
    code = """
    import functools, torch, transformers, torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    model = transformers.AutoModelForCausalLM.from_pretrained(".")
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=100_000_000)
    model = FSDP(model, auto_wrap_policy=policy, device_id=dist.get_rank())
    print(*(type(unit.module).__name__ for unit in FSDP.fsdp_modules(model)))
    """
    assert run_program(code, files=FILES, rehearse=True).printed(0)[0].split().count("LlamaMLP") == 2
