"""Faulty ZeRO-3 programs in several styles. None has its mended form: the tests make that from what is printed."""

import re
import textwrap
from dataclasses import dataclass, field

HEAD = """\
import copy

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

config = {{
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {{"stage": 3, "stage3_param_persistence_threshold": 0}},
    **{extra!r},
}}
deepspeed.init_distributed()
torch.manual_seed(0)
rank = dist.get_rank()
x = torch.randn(4, 7, generator=torch.Generator().manual_seed(rank))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(7, 9)
        self.head = nn.Linear(9, 3)

    def forward(self, x):
        return self.head(self.body(x.to(self.body.weight.dtype)).tanh())


def train(steps=2):
    for _ in range(steps):
        loss = engine(x).float().square().mean()
        engine.backward(loss)
        engine.step()
    return loss.item()

"""
START = """\
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
"""
BF16 = {"bf16": {"enabled": True}}


@dataclass
class Fixable:
    body: str
    """`START` stands for the lines that make the engine, and `TRAINED` for those that also build and train it."""
    has: tuple[str, ...]
    """Text that the mended program must hold."""
    extra: dict = field(default_factory=dict)

    @property
    def source(self):
        body = textwrap.dedent(self.body).replace("TRAINED\n", "model = Net()\nSTART\ntrain()\n")
        return HEAD.format(extra=self.extra) + body.replace("START\n", START)


def apply_printed(report, source):
    """Edit `source` as a reader would, by the first numbered diff in a text report."""
    diff = re.split(r"tests\s+it:\n", report)[1]
    old, new, done = source.splitlines(), [], 0
    for line in diff.splitlines():
        if line.strip() == ":":
            continue
        if not (row := re.fullmatch(r" *(\d*) ([-+|])(?: (.*))?", line)) or (row[2] == "|" and not row[1]):
            break
        number, sign, text = row[1], row[2], row[3] or ""
        if number:
            new += old[done : int(number) - 1]
            done = int(number) - (sign == "+")
            assert sign == "+" or old[done - 1] == text
        new += [text] * (sign != "-")
    return "\n".join([*new, *old[done:]]) + "\n"


ONE_AT_A_TIME = "GatheredParameters(p"
FIXABLE = {
    "a loop over parameters": Fixable("""
        TRAINED
        total = 0.0
        for name, p in model.named_parameters():
            if "bias" in name:
                continue
            # the size of each matrix
            total += p.detach().norm().item()  # as a number
            total += p.data.abs().sum().item()
        print(total)
    """, (ONE_AT_A_TIME, "# the size of each matrix", "# as a number")),
    "a comprehension in a function that only rank 0 calls": Fixable("""
        TRAINED
        def report(net):
            norms = {name: p.norm().item() for name, p in net.named_parameters() if p.requires_grad}
            print(norms)
        if rank == 0:
            report(model)
        train()
    """, (ONE_AT_A_TIME,)),
    "one weight, two calls below the branch": Fixable("""
        TRAINED
        def size(layer):
            return layer.weight.norm().item()
        def log(net, step):
            print(step, size(net.head))
        for step in range(3):
            train(1)
            if step % 2 == 0 and dist.get_rank() == 0:
                log(model, step)
    """, ("if step % 2 == 0:\n        with deepspeed.zero.GatheredParameters(model.head.weight):",)),
    "an early return on the other ranks": Fixable("""
        TRAINED
        def log(net):
            if dist.get_rank() != 0:
                return
            print("weights")
            for p in net.parameters():
                print(p.sum().item())
        log(model)
        train()
    """, (ONE_AT_A_TIME,)),
    "a method, with a flag for the rank": Fixable("""
        class Trainer:
            def __init__(self, model):
                self.model = model
                self.is_main = dist.get_rank() == 0
            def describe(self):
                largest = max(p.abs().max().item() for p in self.model.parameters())
                print(f"largest {largest:.5f}")
            def fit(self):
                train()
                if self.is_main:
                    self.describe()
                train()
        model = Net()
        START
        Trainer(model).fit()
    """, (ONE_AT_A_TIME,)),
    "inside an f-string, on one line with its branch": Fixable("""
        TRAINED
        if rank == 0: print(f"{model.head.weight.mean():.5f} {model.head.weight.data.std():.5f}")  # log
        train()
    """, ("GatheredParameters(model.head.weight)", "# log")),
    "beside a call of the model": Fixable("""
        TRAINED
        with torch.no_grad():
            score = engine(x).sum() + model.head.bias.sum()
        print(score.item())
    """, ("GatheredParameters(model.head.bias)",)),
    "an alias from before the gather": Fixable("""
        TRAINED
        values = model.head.weight.data
        print(values.sum().item())
    """, ("GatheredParameters(model.head.weight)",)),
    "a loop over the state dict": Fixable("""
        TRAINED
        for name, p in model.state_dict().items():
            print(name, p.sum().item())
    """, ("keep_vars=True", ONE_AT_A_TIME)),
    "a snapshot of every weight": Fixable("""
        TRAINED
        before = [p.detach().clone() for p in model.parameters()]
        print([one.sum().item() for one in before])
    """, (ONE_AT_A_TIME,)),
    "a save in a function that only rank 0 calls": Fixable("""
        TRAINED
        def save(net, path):
            torch.save({"model": net.state_dict(), "step": 2}, path)
        if rank == 0:
            save(model, "model.pt")
            print(sum(one.sum().item() for one in torch.load("model.pt")["model"].values()))
        train()
    """, ("GatheredParameters(weight)",)),
    "copies of a state dict that an earlier line took": Fixable("""
        TRAINED
        state = model.state_dict()
        if rank == 0:
            on_cpu = {name: value.to("cpu", copy=True) for name, value in state.items()}
            del state
            torch.save(on_cpu, "model.pt")
            print(sum(one.sum().item() for one in torch.load("model.pt").values()))
        train()
    """, ("state[name_2] = weight",)),
    "an initialiser under apply": Fixable("""
        def reset(module):
            if isinstance(module, nn.Linear):
                nn.init.constant_(module.weight, 0.1)
                if module.bias is not None:
                    module.bias.data.fill_(0.2)
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = Net()
        model.apply(reset)
        START
        print(train())
    """, ("[module.weight, module.bias], modifier_rank=0",)),
    "a clamp after each step": Fixable("""
        model = Net()
        START
        for _ in range(2):
            train(1)
            for p in model.parameters():
                p.data.clamp_(-0.1, 0.1)
        print(train())
    """, ("GatheredParameters(p, modifier_rank=0)",)),
    "a write through an alias": Fixable("""
        TRAINED
        table = model.body.weight.data
        scale = 0.5
        table.mul_(scale)
        print(train())
    """, ("modifier_rank=0",)),
    "an alias that is read, and then written": Fixable("""
        TRAINED
        first = model.body.weight.data
        second = model.head.weight.data

        means = first[:-1].mean(dim=0), second[:-1].mean(dim=0)
        first[-1] = means[0]
        second[-1] = means[1]
        print(train())
    """, ("[model.body.weight, model.head.weight], modifier_rank=0",)),
    "a callback that returns its argument early": Fixable("""
        def on_step_end(model, control):
            if rank != 0:
                return control
            print(model.head.weight.norm().item())
            return control
        TRAINED
        assert on_step_end(model, "go on") == "go on"
    """, ("GatheredParameters(model.head.weight)",)),
    "a decorator for rank 0 that another function has too": Fixable("""
        def first_only(function):
            def wrapper(*given):
                if rank == 0:
                    return function(*given)
            return wrapper
        @first_only
        def show(model):
            print(model.head.weight.norm().item())
        @first_only
        def announce():
            assert rank == 0
        TRAINED
        show(model)
        announce()
    """, ("return wrapper\ndef show", "@first_only\ndef announce")),
    "an evaluation on rank 0 with an effect of an unknown kind": Fixable("""
        def upload(value):
            assert rank == 0
        def evaluate():
            with torch.no_grad():
                loss = engine(x).square().mean().item()
            upload(loss)
        TRAINED
        if rank == 0:
            evaluate()
        dist.barrier()
    """, ("    if rank == 0:\n        upload(loss)",)),
    "a padded weight with a master copy": Fixable("""
        TRAINED
        with deepspeed.zero.GatheredParameters(model.head.bias, modifier_rank=0):
            model.head.bias.data.fill_(4.0)
        assert train() > 4
    """, ("safe_set_local_fp32_param",), BF16),
    "a frozen teacher beside a configured optimizer": Fixable("""
        with deepspeed.zero.Init(config_dict_or_path=config):
            model, teacher = Net(), Net().requires_grad_(False)
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        for _ in range(2):
            loss = (engine(x) - teacher(x)).square().mean()
            engine.backward(loss)
            engine.step()
        print(loss.item())
    """, ("deepspeed.initialize(model=teacher",), {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}),
    "a count of parameters": Fixable("""
        TRAINED
        count = sum(p.numel() for p in model.parameters())
        print(f"{count / 1e3:.3f}k")
    """, ('getattr(p, "ds_numel", p.numel())',)),
    "an evaluation loop on rank 0": Fixable("""
        TRAINED
        if rank == 0:
            engine.eval()
            losses = []
            with torch.no_grad():
                for batch in x.split(2):
                    losses.append(engine(batch).sum().item())
            print(sum(losses))
            engine.train()
        dist.barrier()
    """, ("if rank == 0:\n    print(sum(losses))",)),
    "gradients in a comprehension": Fixable("""
        model = Net()
        START
        engine.backward(engine(x).square().mean())
        norms = [p.grad.norm().item() for p in model.parameters() if p.grad is not None]
        engine.step()
        print(len(norms))
    """, ("safe_get_full_grad(p)",)),
    "an edit of each gradient": Fixable("""
        model = Net()
        START
        engine.backward(engine(x).square().mean())
        for p in model.parameters():
            if p.grad is not None:
                p.grad.clamp_(-0.01, 0.01)
        engine.step()
        print(train())
    """, ("safe_set_full_grad(p",)),
    "clipping of a model whose weights were tied": Fixable("""
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
        model[1].weight = model[0].weight
        START
        engine.backward(engine(x).square().sum())
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        engine.step()
    """, ('config["gradient_clipping"] = 0.05',)),
    "clipping whose norm is printed": Fixable("""
        model = Net()
        START
        for _ in range(2):
            engine.backward(engine(x).square().mean())
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.05)
            engine.step()
            print(f"{norm:.4f}")
    """, ('config["gradient_clipping"] = 0.05', "norm = engine.get_global_grad_norm()")),
}  # fmt: skip
