"""Programs that feed their ranks in wrong and in right ways. `# here` marks the line that a finding points at."""

import textwrap
from typing import NamedTuple

from zeroscope.trace.causes import FindingCause as Cause

PRELUDE = """
import itertools, os, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import *

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(50, 8)
dataset = TensorDataset(features, features[:, :2].sin())
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}
ZERO = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "zero_optimization": {"stage": 3}}

def use(wrapped):
    global model, optimizer
    model, optimizer = wrapped, torch.optim.SGD(wrapped.parameters(), lr=0.01, foreach=False)

def step(loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

def train(loader):
    for x, y in loader:
        step(F.mse_loss(model(x), y))

class Stream(IterableDataset):
    def __init__(self, by_rank, by_worker):
        self.by_rank, self.by_worker = by_rank, by_worker
    def __iter__(self):
        samples, worker = iter(dataset), get_worker_info()
        samples = itertools.islice(samples, rank, None, world) if self.by_rank else samples
        return itertools.islice(samples, worker.id, None, worker.num_workers) if self.by_worker else samples
"""
_LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def on_fit_start(self):
        torch.manual_seed(SEED)
    def training_step(self, batch):
        noise = torch.randn_like(batch[0]) if NOISY else 0  {}
        return F.mse_loss(self.net(batch[0] + noise), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
def fit(loader, **more):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    L.Trainer(accelerator="cpu", devices=world, strategy="ddp", max_epochs=2, **quiet, **more).fit(Module(), loader)
"""
_TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
rows = [{"input_ids": text, "labels": text} for text in torch.randint(32, (26, 8))]
gpt = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))
args = TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", num_train_epochs=2, per_device_train_batch_size=2, save_strategy="no",
    gradient_accumulation_steps=2, eval_strategy="epoch", disable_tqdm=True,
)
"""


class Program(NamedTuple):
    text: str
    cause: Cause | None = None
    advice: str = ""
    """A part of it."""
    ranks: int = 2

    @property
    def source(self):
        return PRELUDE.lstrip() + textwrap.dedent(self.text)

    @property
    def line(self):
        return next(number for number, line in enumerate(self.source.splitlines(), 1) if "# here" in line)


def both(text, wrong, right, cause, advice="", ranks=2, before=""):
    """A wrong program and its mended form, which differ in what stands for `???`."""
    text = before + textwrap.dedent(text)
    return Program(text.replace("???", wrong), cause, advice, ranks), Program(text.replace("???", right), ranks=ranks)


PAIRS = {
    "no sampler": both(
        """
        use(DDP(net))
        loader = DataLoader(dataset, 4, ???, num_workers=2, persistent_workers=True)  # here
        for epoch in range(2):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            train(loader)
        """,
        "shuffle=True",
        "sampler=DistributedSampler(dataset)",
        Cause.LOADER_NOT_SPLIT,
        "DistributedSampler(dataset)",
    ),
    "no sampler, and a seed for each rank": both(
        """
        use(DDP(net))
        torch.manual_seed(rank)
        train(DataLoader(dataset, 4, sampler=RandomSampler(dataset, replacement=???)))  # here
        """,
        "False",
        "True",
        Cause.LOADER_NOT_SPLIT,
    ),
    "no sampler, and augmentation for each rank": both(
        """
        class Augmented(Dataset):
            def __init__(self, rows):
                self.rows = rows
            def __len__(self):
                return len(self.rows)
            def __getitem__(self, index):
                return self.rows[index] + torch.randn(8), self.rows[index, :2]
        use(DDP(net))
        torch.manual_seed(rank)
        train(DataLoader(Augmented(???), 4))  # here
        """,
        "features",
        "features[rank::world]",
        Cause.LOADER_NOT_SPLIT,
    ),
    "weighted sampling with one seed": both(
        """
        use(fully_shard(net))
        sampler = WeightedRandomSampler([1.0] * 50, 24, generator=torch.Generator().manual_seed(???))
        train(DataLoader(dataset, 4, sampler=sampler))  # here
        """,
        "1",
        "1 + rank",
        Cause.SAME_PICKS,
        "seed + rank",
    ),
    "one part for all": both(
        """
        use(DDP(net))
        sampler = DistributedSampler(dataset, num_replicas=world, rank=???)  # here
        train(DataLoader(dataset, 4, sampler=sampler, drop_last=True))
        """,
        "0",
        "rank",
        Cause.SAME_PART,
    ),
    "too many parts": both(
        """
        use(DDP(net))
        sampler = DistributedSampler(dataset, num_replicas=???, rank=rank)  # here
        train(DataLoader(dataset, 4, sampler=sampler))
        """,
        "4",
        "world",
        Cause.TOO_MANY_PARTS,
    ),
    "a seed for each rank, on 100 million samples": both(
        """
        class Huge(Dataset):
            def __len__(self):
                return 10**8
            def __getitem__(self, index):
                return dataset[index % 50]
        class Lazy(Sampler):
            def __init__(self, seed):
                self.num_replicas, self.rank, self.seed = world, rank, seed
            def __iter__(self):
                return iter(range(self.seed, 10**8, world))
        use(DDP(net))
        train(itertools.islice(DataLoader(Huge(), 4, sampler=Lazy(???)), 30))  # here
        """,
        "8 * rank",
        "rank",
        Cause.PARTS_OVERLAP,
    ),
    "random_split with a seed for each rank": both(
        """
        use(DDP(net))
        part, _ = random_split(dataset, [40, 10], torch.Generator().manual_seed(???))
        train(DataLoader(part, 4, sampler=DistributedSampler(part)))  # here
        """,
        "rank",
        "0",
        Cause.SUBSETS_DIFFER,
    ),
    "cut by hand and by a sampler": both(
        """
        use(DDP(net))
        part = Subset(dataset, range(rank, 50, world))
        train(DataLoader(part, 4, sampler=???(part)))  # here
        """,
        "DistributedSampler",
        "RandomSampler",
        Cause.SPLIT_TWICE,
    ),
    "no set_epoch": both(
        """
        use(fully_shard(net))
        sampler = DistributedSampler(dataset, shuffle=???)
        loader = DataLoader(dataset, 4, sampler=sampler)
        for epoch in range(3):
            for x, y in loader:  # here
                step(F.mse_loss(model(x), y))
            with torch.no_grad():
                for x, y in DataLoader(dataset, 10):
                    model(x)
        """,
        "True",
        "False",
        Cause.EPOCH_NOT_SET,
        "sampler.set_epoch(epoch)",
    ),
    "a stream for all": both(
        """
        use(DDP(net))
        train(DataLoader(Stream(by_rank=???, by_worker=False), 5))  # here
        """,
        "False",
        "True",
        Cause.STREAM_NOT_SPLIT,
    ),
    "a stream for all workers": both(
        """
        use(DDP(net))
        train(DataLoader(Stream(by_rank=True, by_worker=???), 5, num_workers=2))  # here
        """,
        "False",
        "True",
        Cause.WORKERS_NOT_SPLIT,
    ),
    "random windows": both(
        """
        use(DDP(net))
        torch.manual_seed(???)
        for _ in range(5):
            starts = torch.randint(len(features) - 3, (4,))  # here
            step(model(torch.stack([features[start : start + 3] for start in starts])).square().mean())
        """,
        "1337",
        "1337 + rank",
        Cause.SAME_PICKS,
    ),
    "text cut by hand": both(
        """
        text = torch.tensor(list(open(os.__file__, "rb").read()[3000:20000]))
        use(DDP(nn.Sequential(nn.Embedding(256, 8), net)))
        for start in range(???, 6000, 512):
            step(model(text[start : start + 256].view(4, 64)).square().mean())  # here
        """,
        "0",
        "256 * rank",
        Cause.BATCH_NOT_CUT,
    ),
    "a stride for one rank": both(
        """
        text = torch.tensor(list(open(os.__file__, "rb").read()[3000:20000]))
        use(DDP(nn.Sequential(nn.Embedding(256, 8), net)))
        for turn in range(6):
            start = 256 * (rank + turn * ???)
            step(model(text[start : start + 256].view(4, 64)).square().mean())  # here
        """,
        "1",
        "world",
        Cause.STRIDE_TOO_SHORT,
    ),
    "an order of its own on each rank, cut by hand": both(
        """
        use(DDP(net))
        for epoch in range(2):
            order = torch.randperm(50, generator=torch.Generator().manual_seed(???))
            for part in order[rank::world].split(5):
                step(model(features[part]).sum())  # here
        """,
        "epoch + rank",
        "epoch",
        Cause.PARTS_OVERLAP,
    ),
    "a generator's noise": both(
        """
        maker, judge = DDP(nn.Linear(3, 8)), DDP(net)
        use(nn.ModuleList([maker, judge]))
        torch.manual_seed(???)
        for real, _ in DataLoader(dataset, 5, sampler=DistributedSampler(dataset)):
            fake = maker(torch.randn(5, 3))  # here
            step(judge(real).mean() - judge(fake).mean())
        """,
        "5",
        "5 + rank",
        Cause.SAME_RANDOM_STATE,
    ),
    "noise inside the model": both(
        """
        class Vae(nn.Module):
            def __init__(self):
                super().__init__()
                self.encode, self.decode = nn.Linear(8, 4), nn.Linear(4, 8)
            def forward(self, x):
                mean = self.encode(x)
                return self.decode(mean + ???)  # here
        use(DDP(Vae()))
        for x in features.view(world, 5, 5, 8)[rank]:
            step(F.mse_loss(model(x), x))
        """,
        "torch.randn_like(mean)",
        "F.dropout(mean) * (torch.rand(5, 1) > 0.1)",
        Cause.SAME_RANDOM_STATE,
    ),
    "tensor parallelism with a sampler": both(
        """
        use(parallelize_module(net, init_device_mesh("cpu", (world,)), PLAN))
        sampler = DistributedSampler(dataset???)  # here
        train(DataLoader(dataset, 5, sampler=sampler))
        """,
        "",
        ", num_replicas=1, rank=0",
        Cause.SLICES_NEED_ONE_BATCH,
        "num_replicas=1, rank=0",
    ),
    "tensor parallelism with a seed for each rank": both(
        """
        use(parallelize_module(net, init_device_mesh("cpu", (world,)), PLAN))
        torch.manual_seed(???)
        for _ in range(3):
            x = torch.randn(4, 8)  # here
            step(model(x).sum())
        """,
        "rank",
        "0",
        Cause.SLICES_NEED_ONE_BATCH,
    ),
    "a 2-D mesh": both(
        """
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        use(fully_shard(parallelize_module(net, mesh["tp"], PLAN), mesh=mesh["dp"]))
        sampler = DistributedSampler(dataset???)  # here
        train(DataLoader(dataset, 4, sampler=sampler, drop_last=True))
        """,
        "",
        ', num_replicas=mesh["dp"].size(), rank=mesh["dp"].get_local_rank()',
        Cause.SLICES_NEED_ONE_BATCH,
        'rank=mesh["dp"].get_local_rank()',
        ranks=4,
    ),
    "accelerate and a sampler": both(
        """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        loader = DataLoader(dataset, 4, ???)  # here
        use(accelerator.prepare(net))
        loader = accelerator.prepare(loader)
        for epoch in range(2):
            train(loader)
        """,
        "sampler=DistributedSampler(dataset)",
        "shuffle=True",
        Cause.SPLIT_TWICE,
        "shuffle=True",
    ),
    "accelerate and an unprepared loader": both(
        """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        loader = DataLoader(dataset, 4)  # here
        use(accelerator.prepare(net))
        train(???)
        """,
        "loader",
        "accelerator.prepare(loader)",
        Cause.LOADER_NOT_SPLIT,
        "accelerator.prepare(loader)",
    ),
    "DeepSpeed's loader": both(
        """
        import deepspeed
        use(net)
        engine, _, loader, _ = deepspeed.initialize(model=net, optimizer=optimizer, training_data=dataset, config=ZERO)
        for epoch in range(2):
            ???
            for x, y in loader:  # here
                engine.backward(F.mse_loss(engine(x), y))
                engine.step()
        """,
        "pass",
        "loader.data_sampler.set_epoch(epoch)",
        Cause.EPOCH_NOT_SET,
        "loader.data_sampler.set_epoch(epoch)",
    ),
    "AutoTP": both(
        """
        import deepspeed
        specs = [{"patterns": [r".*0\\.weight$"], "partition_type": "column"},
                 {"patterns": [r".*2\\.weight$"], "partition_type": "row"}]
        slices = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
        use(nn.Sequential(net))
        config = {**ZERO, "zero_optimization": {"stage": 1}, "tensor_parallel": slices}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for x, y in DataLoader(dataset, 4, sampler=DistributedSampler(dataset???)):  # here
            engine.backward(F.mse_loss(engine(x), y))
            engine.step()
        """,
        "",
        ", num_replicas=1, rank=0",
        Cause.SLICES_NEED_ONE_BATCH,
    ),
    "Lightning without its sampler": both(
        """
        SEED, NOISY = 0, False
        loader = DataLoader(dataset, 4, shuffle=True)  # here
        fit(loader, use_distributed_sampler=???)
        """,
        "False",
        "True",
        Cause.LOADER_NOT_SPLIT,
        "use_distributed_sampler",
        before=_LIGHTNING.format(""),
    ),
    "Lightning with one seed": both(
        """
        SEED, NOISY = ???, True
        fit(DataLoader(dataset, 4, shuffle=True))
        """,
        "0",
        "rank",
        Cause.SAME_RANDOM_STATE,
        "self.global_rank",
        before=_LIGHTNING.format("# here"),
    ),
    "the Trainer with a loader of its own": both(
        """
        class Own(Trainer):
            def get_train_dataloader(self):
                loader = DataLoader(rows, 2, shuffle=True)  # here
                return ???
        Own(gpt, args, train_dataset=rows, eval_dataset=rows).train()
        """,
        "loader",
        "super().get_train_dataloader()",
        Cause.LOADER_NOT_SPLIT,
        "In `get_train_dataloader`",
        before=_TRAINER,
    ),
}

RIGHT = {
    "made-up batches": """
        use(DDP(net))
        stored = torch.randn(3, 4, 8)
        for turn in range(3):
            step(F.cross_entropy(model(torch.randn(4, 8).double().float()), torch.randint(2, (4,))))
        for x in stored:
            step(F.cross_entropy(model(x), torch.randint(2, (4,))))
        for x in DataLoader(torch.randn(12, 8), 4):
            step(model(x).sum())
        """,
    "made-up targets": """
        use(DDP(net))
        own = torch.Generator().manual_seed(rank)
        for turn in range(5):
            x = torch.randn(4, 8, generator=own)
            target = torch.randn_like(x)
            output = model(x)
            step(F.mse_loss(output, target[:, :2]) + F.mse_loss(output, torch.randn_like(output)))
        """,
    "one draw that each rank shifts or cuts": """
        use(DDP(net))
        for turn in range(5):
            step(model(torch.randn(4, 8) + rank).sum() + model(torch.randn(8, 8).chunk(world)[rank]).sum())
        """,
    "a loader whose batches the loop cuts": """
        use(DDP(net))
        for x, y in DataLoader(dataset, 10, shuffle=True):
            step(F.mse_loss(model(x.chunk(world)[rank]), y.chunk(world)[rank]))
        """,
    "a loader whose batches the ranks take in turn": """
        use(DDP(net))
        train(itertools.islice(DataLoader(dataset, 5), rank, None, world))
        """,
    "a data set for each rank": """
        use(DDP(net))
        own = torch.randn(20, 8, generator=torch.Generator().manual_seed(rank))
        loader = DataLoader(TensorDataset(own, torch.arange(40.0).view(20, 2)), 4, shuffle=True)
        train(loader)
        train(loader)
        """,
    "padding, a peek, validation between steps and an epoch left early": """
        use(DDP(net))
        odd = Subset(dataset, range(33))
        sampler = DistributedSampler(odd)
        loader, held_out = DataLoader(odd, 4, sampler=sampler), itertools.cycle(DataLoader(dataset, 4))
        next(iter(loader))
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for batch in itertools.islice(loader, 9 - 3 * epoch):
                train([batch])
                model(next(held_out)[0])
        """,
    "an evaluation that leaves gradients on": """
        use(DDP(net))
        for x in features.view(world, 5, 5, 8)[rank]:
            step(model(x).sum())
        print(sum(F.mse_loss(model(x), y).item() for x, y in DataLoader(dataset, 10)))
        """,
    "two models on one order": """
        loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))
        for width in (4, 6):
            use(DDP(nn.Sequential(nn.Linear(8, width), nn.Linear(width, 2))))
            train(loader)
        """,
    "sequence parallelism": """
        plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
        use(parallelize_module(net, init_device_mesh("cpu", (world,)), plan))
        train(DataLoader(dataset, 5, sampler=DistributedSampler(dataset)))
        """,
    "a model that divides its batch and joins the results": """
        from torch.distributed.nn.functional import all_gather
        class Divided(nn.Sequential):
            def forward(self, x):
                return torch.cat(all_gather(super().forward(x.chunk(world)[rank])))
        use(DDP(Divided(*net)))
        train(DataLoader(dataset, 10))
        """,
    "a compiled model, and a scripted draw": """
        use(DDP(net))
        def noise(x):
            return torch.randn_like(x) + torch.rand(1)
        for turn, (x, y) in enumerate(DataLoader(dataset, 5, sampler=DistributedSampler(dataset))):
            step(F.mse_loss(model(x), y))
            if turn == 0:
                torch.jit.script(noise)(x)
                with torch.device("meta"):
                    assert torch.randn(2).is_meta
            if turn == 1:
                torch.compile(noise, backend="eager", fullgraph=True)(x)
        assert type(torch.randn) is type(len)
        """,
}
