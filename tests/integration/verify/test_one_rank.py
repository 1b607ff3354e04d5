"""`--verify` against the program on one rank: what must not depend on the number of ranks, and what may."""

import pytest

from tests.support.zero_program import alarms

PRELUDE = """
import os, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, StepLR
from torch.utils.data import DataLoader, DistributedSampler

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
texts = [torch.randint(1, 30, (length,)) for length in torch.randint(2, 20, (32,)).tolist()]
pairs = [(x, x[:2].sin()) for x in torch.randn(32, 8)]

def padded(rows):
    return pad_sequence(rows, batch_first=True), pad_sequence(rows, batch_first=True, padding_value=-100)

def loader_of(data, size=4, **more):
    sampler = DistributedSampler(data, world, rank, shuffle=False)
    return DataLoader(data, size, sampler=sampler, collate_fn=padded if data is texts else None, **more)

def language_model(dropout=0.0):
    return nn.Sequential(nn.Embedding(30, 32), nn.Dropout(dropout), nn.Linear(32, 30))

def regressor(middle=None):
    return nn.Sequential(nn.Linear(8, 32), middle or nn.Tanh(), nn.Linear(32, 2))

def total(number):
    dist.all_reduce(number := number.clone())
    return number

def train(model, loader, loss_of, schedule=None, rate=0.05, wrap=DistributedDataParallel, before_step=None):
    dist.init_process_group("gloo")
    model = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = schedule and schedule(optimizer)
    torch.manual_seed(1 + rank)
    for epoch in range(2):
        for x, y in loader:
            loss_of(model, x, y).backward()
            before_step and before_step(model)
            optimizer.step()
            optimizer.zero_grad()
            schedule and schedule.step()

def mse(model, x, y, **more):
    return F.mse_loss(model(x), y, **more)

def nll(model, x, y, **more):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **more)

def by_hand(model, x, y):
    picked = model(x).log_softmax(-1).gather(-1, x[..., None])[..., 0]
    return -(picked * (y >= 0)).sum() / (y >= 0).sum()

def global_mean(model, x, y):
    return nll(model, x, y, reduction="sum") / total((y >= 0).sum())

def contrastive(model, x, y, gather=None):
    queries, keys = model(torch.stack([x, x.roll(1, 1)]))
    if gather:
        queries, keys = gather(queries), gather(keys)
    return F.cross_entropy(queries @ keys.T, torch.arange(len(keys)))

def with_own_part(part):
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(world)], part.contiguous())
    parts[rank] = part
    return torch.cat(parts)

def add_gradients(model):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
"""
ACCELERATE = """
from accelerate import Accelerator
from transformers import get_cosine_schedule_with_warmup
accelerator, model, loader = Accelerator(cpu=True), regressor(), DataLoader(pairs, 2, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
whole = len(loader)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
schedule = accelerator.prepare(get_cosine_schedule_with_warmup(optimizer, 2 * world, 2 * {length}))
for epoch in range(2):
    for x, y in loader:
        accelerator.backward(mse(model, x, y))
        optimizer.step(), schedule.step(), optimizer.zero_grad()
"""
DEEPSPEED = """
import deepspeed
config = {{"zero_optimization": {{"stage": {stage}}}, "zero_allow_untested_optimizer": True, **{config}}}
model = language_model()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
for x, y in loader_of(texts, 2):
    engine.backward({loss})
    engine.step()
"""
TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
def collate(rows):
    tokens, labels = padded(rows)
    return dict(input_ids=tokens, attention_mask=labels >= 0, labels=labels)
no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2, **no_dropout))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2, use_cpu=True,
    save_strategy="no", warmup_steps=1, average_tokens_across_devices={}, disable_tqdm=True,
)
Trainer(model, arguments, collate, texts).train()
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = regressor()
    def training_step(self, batch):
        return mse(self.net, *batch) / world
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(Module(), DataLoader(pairs, 4))
"""
FIXED_BATCH = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
slow = pytest.mark.slow

WRONG = {
    "a mean of each rank's tokens, with padding and workers": (
        "train(language_model(), loader_of(texts, num_workers=1), nll)",
        "ranks_divide_by_own_counts",
    ),
    "the same by hand, behind dropout": (
        "train(language_model(0.1), loader_of(texts), by_hand)",
        "ranks_divide_by_own_counts",
    ),
    "the global count, behind dropout": (
        "train(language_model(0.1), loader_of(texts), global_mean)",
        "global_count_then_averaged",
    ),
    "gradients added by hand": (
        "train(regressor(), loader_of(pairs), mse, wrap=lambda net: net, before_step=add_gradients)",
        "gradients_added",
    ),
    "a schedule sized by the data set": (
        "train(regressor(), loader_of(pairs), mse, lambda it: LinearLR(it, 1, 0, 2 * len(pairs) // 4))",
        "schedule_too_long",
    ),
}
WRONG_SLOW = {
    "a sum": ("train(regressor(), loader_of(pairs), lambda *batch: mse(*batch, reduction='sum'))", "sum_then_averaged"),
    "a mean times the ranks": (
        "train(regressor(), loader_of(pairs), lambda *batch: mse(*batch) * world)",
        "loss_multiplied_by_ranks",
    ),
    "a gather that keeps only the rank's own gradient": (
        "train(regressor(), loader_of(pairs), lambda *batch: contrastive(*batch, with_own_part))",
        "global_count_then_averaged",
    ),
    "a prepared cosine that comes back up": (ACCELERATE.format(length="len(loader)"), "scheduler_moves_for_each_rank"),
    "ZeRO-3 in bf16": (
        DEEPSPEED.format(
            stage=3,
            config={**FIXED_BATCH, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}},
            loss="global_mean(engine, x, y)",
        ),
        "global_count_then_averaged",
    ),
    "the Trainer": (TRAINER.format(False), "ranks_divide_by_own_counts"),
    "Lightning": (LIGHTNING, "loss_divided_by_ranks"),
}
RIGHT = {
    "the global count times the ranks, a scaled rate and a schedule by the loader": (
        "loader = loader_of(texts)\n"
        "train(language_model(), loader, lambda *batch: global_mean(*batch) * world,"
        " lambda it: CosineAnnealingLR(it, 2 * len(loader)), rate=0.01 * world)",
        "the same 24 gradients, counted over 8 steps, and a schedule of the same shape",
    ),
    "noise for each rank": (
        "train(regressor(), loader_of(pairs), lambda net, x, y: mse(net, x + torch.randn_like(x), y))",
        "the same 32 gradients",
    ),
    "in-batch negatives": ("train(regressor(), loader_of(pairs), contrastive)", "in no simple way"),
    "a batch size in the code": (
        "train(regressor(), loader_of(pairs), lambda net, x, y: mse(net, x.view(4, 8), y))",
        "the ranks' batches could not be put together",
    ),
}
RIGHT_SLOW = {
    "dropout": ("train(regressor(nn.Dropout()), loader_of(pairs), mse)", "the same weight in the loss for each sample"),
    "batch norm": ("train(regressor(nn.BatchNorm1d(32)), loader_of(pairs), mse)", "by design, as batch norm"),
    "an auxiliary loss": (
        "train(regressor(), loader_of(pairs), lambda net, x, y: mse(net, x, y) + net(x).softmax(1).mean(0).var())",
        "in no simple way",
    ),
    "a schedule sized before prepare": (
        ACCELERATE.format(length="whole"),
        "gradients, counted over 16 steps, and a sch",
    ),
    "DeepSpeed accumulates more on one rank": (
        DEEPSPEED.format(stage=2, config=FIXED_BATCH, loss="nll(engine, x, y)"),
        "one rank has the same 12 gradients",
    ),
    "the Trainer": (TRAINER.format(True), "counted over 8 steps, and a schedule of the same shape"),
}


def cases(quick, others):
    return [pytest.param(*case, id=name, marks=[slow] * (name in others)) for name, case in (quick | others).items()]


@pytest.mark.parametrize(("code", "cause"), cases(WRONG, WRONG_SLOW))
def test_a_dependence_on_the_number_of_ranks_is_named(run_program, code, cause):
    ran = run_program(PRELUDE + code, verify=True)
    found = [(finding.kind, finding.severity, finding.cause) for finding in alarms(ran)]
    assert found == [("world-size-mismatch", "warning", cause)], ran.trace.report("text")
    assert ran.trace.verification.headline == "different from one rank" and not ran.trace.verdict.failed


@pytest.mark.parametrize(("code", "words"), cases(RIGHT, RIGHT_SLOW))
def test_a_right_program_says_what_was_compared(run_program, code, words):
    ran = run_program(PRELUDE + code, verify=True)
    told = ran.trace.verification
    assert told.outcome == "equal" and words in told.summary and not alarms(ran), ran.trace.report("text")
    assert told.headline.endswith(" only") == ("Not compared with one rank: the gradients:" in told.summary)


OWN_LOSS = """
class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels").flatten()
        logits = model(**inputs).logits.flatten(0, 1)
        LOSS
        return loss
Own(model, arguments, collate, texts).train()
"""


@pytest.mark.slow
def test_the_advice_for_a_trainers_own_loss_points_at_it_and_mends_it(run_program):
    source = PRELUDE + TRAINER.format(True).rpartition("Trainer(model")[0] + OWN_LOSS
    ran = run_program(source.replace("LOSS", "loss = F.cross_entropy(logits, labels)"), verify=True)
    (found,) = alarms(ran)
    assert (found.kind, found.places[0].frame.function) == ("world-size-mismatch", "Own.compute_loss")
    mended = f"summed_loss = F.cross_entropy(logits, labels, reduction='sum'); {found.advice[0].code}"
    ran = run_program(source.replace("LOSS", mended), verify=True)
    assert ran.trace.verification.headline == "equal to one rank", ran.trace.report("text")
