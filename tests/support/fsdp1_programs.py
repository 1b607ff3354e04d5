"""Programs under FSDP1: the start that they share, correct code, and faults with the marks of `misuses`."""

import textwrap

from tests.support.misuses import Misuse

PRELUDE = """
import copy, io, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, MixedPrecision, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
x = torch.randint(10, (6,), generator=torch.Generator().manual_seed(rank))
torch.manual_seed(0)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
    def forward(self, h):
        return h + self.down(self.up(h).tanh())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 10)
    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))  # the layers
    def generate(self, x):
        return self.forward(x).argmax(-1)

def wrap(model, units=(Block,), **options):
    policy = ModuleWrapPolicy(units) if units else None
    options = {"use_orig_params": ORIGINALS, "auto_wrap_policy": policy, **options}
    return FSDP(model, device_id=torch.device("cpu"), **options)  # the wrapping

def train(model, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(steps):
        loss = F.cross_entropy(model(x).float(), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()
"""


def program(code, originals):
    return f"ORIGINALS = {originals}\n{PRELUDE}{textwrap.dedent(code)}"


BOTH, WITH, WITHOUT = (True, False), (True,), (False,)
READ, SIZE, WRITE, SAVE = "unguarded-read", "placeholder-shape", "lost-write", "empty-save"
SWAP, DIVERGENCE = "replaced-parameter", "rank-divergence"
AUTOCAST = "torch.autocast(model.compute_device.type, torch.bfloat16)"

FAULTS = {
    "generate": (BOTH, Misuse(READ, "embed.weight", "(model, recurse=False, writeback=False)", """
        class Talker(Net):
            def generate(self, x):
                return self.head(self.blocks(self.embed(x))).argmax(-1)  #!
                return self.head(self.blocks(self.embed(x))).argmax(-1)  #+
        train(model := wrap(Talker()))
        with torch.no_grad():
            model.generate(x)  #-
            with FSDP.summon_full_params(model, recurse=False, writeback=False):  #+
                model.generate(x)  #+
        train(model)
    """)),
    "generate in mixed precision": (WITH, Misuse(READ, "embed.weight", AUTOCAST, f"""
        class Talker(Net):
            def generate(self, x):
                return self.head(self.blocks(self.embed(x).bfloat16())).argmax(-1)  #!
                return self.head(self.blocks(self.embed(x).bfloat16())).argmax(-1)  #+
        model = wrap(Talker(), mixed_precision=MixedPrecision(torch.bfloat16))
        with torch.no_grad():
            model.generate(x)  #-
            with FSDP.summon_full_params(model, recurse=False, writeback=False), {AUTOCAST}:  #+
                model.generate(x)  #+
    """)),
    "a child of a unit": (BOTH, Misuse(READ, "blocks.1.up.weight", 'get_submodule("blocks.1"), recurse=False', """
        train(model := wrap(Net()))
        with torch.no_grad():
            model.blocks[1].up(torch.ones(3, 8))  #!
            with FSDP.summon_full_params(model.get_submodule("blocks.1"), recurse=False, writeback=False):  #+
                model.blocks[1].up(torch.ones(3, 8))  #+
        train(model)
    """)),
    "a parent reads a unit": (BOTH, Misuse(READ, "embed.weight", "auto_wrap_policy", """
        class Tied(Net):
            def forward(self, x):
                return super().forward(x) + F.linear(self.embed(x), self.embed.weight)  #!
                return super().forward(x) + F.linear(self.embed(x), self.embed.weight)  #+
        train(wrap(Tied(), (Block, nn.Embedding)))  #-
        train(wrap(Tied(), (Block,)))  #+
    """)),
    "a kept parameter in forward": (WITH, Misuse(READ, "embed.weight", "keep no reference", """
        class Kept(Net):
            def __init__(self):
                super().__init__()
                self.tables = [self.embed.weight]
            def forward(self, x):
                return self.head(self.blocks(F.embedding(x, self.tables[0])))  #!
                return self.head(self.blocks(F.embedding(x, self.embed.weight)))  #+
        train(wrap(Kept()))
    """)),
    "norms": (BOTH, Misuse(READ, "blocks.0.up.weight", "summon_full_params(model, writeback=False)", """
        loss = torch.tensor(train(model := wrap(Net())))
        norm = sum(p.detach().pow(2).sum().item() for p in model.parameters()) ** 0.5  #!
        with FSDP.summon_full_params(model, writeback=False):  #+
            norm = sum(p.detach().pow(2).sum().item() for p in model.parameters()) ** 0.5  #+
        dist.all_reduce(loss)
    """)),
    "an average in a whole copy": (WITH, Misuse(READ, "embed.weight", "summon_full_params", """
        average = copy.deepcopy(net := Net())
        train(model := wrap(net))
        def update():
            for mean, p in zip(average.parameters(), model.parameters()):
                mean.data.lerp_(p.data, 0.1)  #!
                mean.data.lerp_(p.data, 0.1)  #+
        update()  #-
        with FSDP.summon_full_params(model, writeback=False):  #+
            update()  #+
    """)),
    "a read on every rank of one rank's summon": (WITH, Misuse(READ, "embed.weight", "if rank == 0", """
        model = wrap(Net())
        with FSDP.summon_full_params(model, writeback=False, rank0_only=True):
            model.embed.weight @ torch.ones(8)  #!
            if rank == 0:  #+
                model.embed.weight @ torch.ones(8)  #+
    """)),
    "a unit that the strategy kept": (BOTH, Misuse("lucky-use", "embed.weight", "auto_wrap_policy", """
        class Tied(Net):
            def forward(self, x):
                return super().forward(x) + F.linear(self.embed(x), self.embed.weight.detach())  #!
                return super().forward(x) + F.linear(self.embed(x), self.embed.weight.detach())  #+
        train(wrap(Tied(), (nn.Embedding,), sharding_strategy=ShardingStrategy.SHARD_GRAD_OP))  #-
        train(wrap(Tied(), (Block,), sharding_strategy=ShardingStrategy.SHARD_GRAD_OP))  #+
    """, severity="warning")),
    "weight decay by ndim": (BOTH, Misuse(SIZE, "embed.weight", "use_orig_params=True", """
        model = wrap(Net())  #-
        decayed = [p for p in model.parameters() if p.ndim > 1]  #!
        model = Net()  #+
        decayed = [p for p in model.parameters() if p.ndim > 1]  #+
        model = wrap(model, use_orig_params=True)  #+
        others = [p for p in model.parameters() if not any(p is one for one in decayed)]
        train(model, torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0}]))
    """, severity="warning")),
    "a count": (BOTH, Misuse(SIZE, "head.weight", "all_reduce", """
        model = wrap(Net())
        count = sum(p.numel() for p in model.parameters())  #!
        count = torch.tensor(sum(p.numel() for p in model.parameters()))  #+
        dist.all_reduce(count)  #+
        train(model, steps=3)
    """, severity="warning")),
    "an assertion": (WITH, Misuse(SIZE, "head.weight", "summon_full_params", """
        model = wrap(Net())
        assert model.embed.weight.numel() in (0, 80)
        assert model.head.weight.shape == (10, 8)  #!
        with FSDP.summon_full_params(model, writeback=False):  #+
            assert model.head.weight.shape == (10, 8)  #+
    """)),
    "a width": (WITH, Misuse(SIZE, "head.weight", "summon_full_params", """
        model = wrap(Net())
        width = model.head.weight.shape[1]  #!
        with FSDP.summon_full_params(model, writeback=False):  #+
            width = model.head.weight.shape[1]  #+
    """)),
    "a row of a piece": (WITH, Misuse(WRITE, "embed.weight", "summon_full_params(model), torch.no_grad()", """
        model = wrap(Net())
        model.embed.weight.data[0] = 0  #!
        with FSDP.summon_full_params(model), torch.no_grad():  #+
            model.embed.weight.data[0] = 0  #+
        assert not model.state_dict()["embed.weight"][0].any()  #+
    """)),
    "an initialiser": (BOTH, Misuse(WRITE, "head.weight", "summon_full_params(model), torch.no_grad()", """
        model = wrap(Net())
        nn.init.xavier_uniform_(model.head.weight)  #!
        with FSDP.summon_full_params(model), torch.no_grad():  #+
            nn.init.xavier_uniform_(model.head.weight)  #+
    """)),
    "no writeback": (BOTH, Misuse(WRITE, "head.weight", "summon_full_params(model), torch.no_grad()", """
        model = wrap(Net())
        with FSDP.summon_full_params(model, writeback=False), torch.no_grad():  #-
        with FSDP.summon_full_params(model), torch.no_grad():  #+
            model.head.weight.zero_()  #!
            model.head.weight.zero_()  #+
        assert not model.state_dict()["head.weight"].any()  #+
        train(model)
    """)),
    "rank0_only": (WITHOUT, Misuse(WRITE, "head.weight", "on every rank", """
        model = wrap(Net())
        with FSDP.summon_full_params(model, writeback=False, rank0_only=True), torch.no_grad():  #-
            if rank == 0:  #-
                model.head.weight.mul_(2)  #!
        with FSDP.summon_full_params(model), torch.no_grad():  #+
            model.head.weight.mul_(2)  #+
    """)),
    "a write on one rank": (WITH, Misuse(WRITE, "head.weight", "on every rank", """
        model = wrap(Net())
        with FSDP.summon_full_params(model), torch.no_grad():
            if rank == 0:  #-
                model.head.weight.copy_(torch.ones(10, 8))  #!
            model.head.weight.copy_(torch.ones(10, 8))  #+
        assert model.state_dict()["head.weight"].eq(1).all()  #+
    """)),
    "a write in forward": (WITHOUT, Misuse(WRITE, "head.weight", "between steps", """
        class Clamped(Net):
            def forward(self, x):
                self.head.weight.data.clamp_(-0.1, 0.1)  #!
                return super().forward(x)
        train(model := wrap(Clamped()))
        with FSDP.summon_full_params(model), torch.no_grad():  #+
            model.head.weight.clamp_(-0.1, 0.1)  #+
    """)),
    "new memory for a flat parameter": (WITHOUT, Misuse(WRITE, "head.weight", "data.copy_(", """
        train(model := wrap(Net()))
        for p in model.parameters():
            p.data = p.data * 0  #!
            p.data.copy_(p.data * 0)  #+
        model.state_dict()
        assert model.state_dict()["head.weight"].any()  #-
        assert not model.state_dict()["head.weight"].any()  #+
    """)),
    "a penalty on pieces": (WITH, Misuse(READ, "head.weight", "in the `forward` of a module", """
        class Penalised(Net):
            def forward(self, x):
                return super().forward(x).sum() + self.head.weight.pow(2).sum()
        model = wrap(Penalised())  #+
        loss = model(x)  #+
        model = wrap(Net())  #-
        loss = model(x).sum() + model.head.weight.pow(2).sum()  #!
        loss.backward()
        dist.all_reduce(loss.detach())
    """)),
    "the inner state_dict": (BOTH, Misuse(SAVE, "embed.weight", "state_dict_type", """
        train(model := wrap(Net(), units=()))
        config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)  #+
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):  #+
            weights = model.state_dict()  #+
        if rank == 0:
            torch.save(model.module.state_dict(), io.BytesIO())  #!
            torch.save(weights, io.BytesIO())  #+
            Net().load_state_dict(weights)  #+
    """)),
    "named_parameters": (WITH, Misuse(SAVE, "blocks.0.up.weight", "on every rank", """
        model = wrap(Net())
        weights = {name: p.detach().cpu() for name, p in model.named_parameters()}  #-
        weights = model.state_dict()  #+
        if rank == 0:
            torch.save(weights, io.BytesIO())  #!
            torch.save(weights, io.BytesIO())  #+
    """)),
    "deepcopy": (BOTH, Misuse(SAVE, "embed.weight", "before wrapping", """
        net = Net()
        teacher = wrap(copy.deepcopy(net))  #+
        model = wrap(net)
        teacher = copy.deepcopy(model)  #!
        teacher(x)
    """)),
    "an alias from a summon": (BOTH, Misuse("stale-alias", "head.weight", ".clone()", """
        model = wrap(Net())
        with FSDP.summon_full_params(model):
            table = model.head.weight.detach()  #-
            table = model.head.weight.detach().clone()  #+
        table.t()  #!
        table.t()  #+
    """)),
    "a summon on one rank": (WITH, Misuse(DIVERGENCE, "embed.weight", "test the rank inside it", """
        train(model := wrap(Net()))
        if rank == 0:  #-
            with FSDP.summon_full_params(model):  #!
                model.head.weight.norm()  #-
        with FSDP.summon_full_params(model, writeback=False):  #+
            if rank == 0:  #+
                model.head.weight.norm()  #+
        dist.barrier()
    """)),
    "a state_dict on one rank": (WITHOUT, Misuse(DIVERGENCE, "embed.weight", "state_dict_type", """
        train(model := wrap(Net()))
        weights = model.state_dict()  #+
        if rank == 0:
            weights = model.state_dict()  #!
            torch.save(weights, io.BytesIO())
        dist.barrier()
    """)),
    "a forward on one rank": (WITH, Misuse(DIVERGENCE, "embed.weight", "Make the call on every rank", """
        train(model := wrap(Net()))
        with torch.no_grad():
            output = model(x) if rank == 0 else None  #!
            output = model(x)  #+
    """)),
    "ranks choose their blocks": (WITHOUT, Misuse(DIVERGENCE, "blocks.1.up.weight", "no module inside `Routed`", """
        class Routed(Net):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(self.blocks)
            def forward(self, x):
                return self.head(self.blocks[rank](self.embed(x)))  #!
                return self.head(self.blocks[rank](self.embed(x)))  #+
        train(wrap(Routed()))  #-
        train(wrap(Routed(), units=()))  #+
    """)),
    "a swapped layer": (BOTH, Misuse(SWAP, "head.weight", "before wrapping", """
        net = Net()
        net.head = nn.Linear(8, 12)  #+
        model = wrap(net)
        model.module.head = nn.Linear(8, 12)  #!
        train(model)
    """)),
    "a layer set on the wrapper": (WITHOUT, Misuse(SWAP, "head.weight", "before wrapping", """
        net = Net()
        net.head = nn.Linear(8, 12)  #+
        model = wrap(net)
        model.head = nn.Linear(8, 12)  #!
        train(model)
    """)),
    "an optimizer from before": (WITHOUT, Misuse(SWAP, "blocks.1.up.weight", "after wrapping", """
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)  #-
        model = FSDP(net, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block]))  #!
        model = FSDP(net, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block]))  #+
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  #+
        train(model, optimizer)
    """)),
    "a tie across units": (WITHOUT, Misuse(SWAP, "head.weight", "one unit has both", """
        net = Net()
        net.head.weight = net.embed.weight
        model = FSDP(net, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([nn.Embedding]))  #!
        model = FSDP(net, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block]))  #+
        train(model)
    """)),
}  # fmt: skip

SETTINGS = """
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
    from torch.distributed.fsdp import BackwardPrefetch
    from torch.utils.checkpoint import checkpoint
    seen = []
    for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD):
        model = wrap(Net(), sharding_strategy=strategy, forward_prefetch=True)
        with model.no_sync():
            model(x).sum().backward()
        seen += [train(model, steps=3), model.state_dict()["head.weight"].tolist()]
        with torch.no_grad():
            seen.append(model.eval()(x).tolist())
    seen.append(train(wrap(Net(), mixed_precision=MixedPrecision(torch.bfloat16, torch.float32))))
    seen.append(train(wrap(Net(), backward_prefetch=BackwardPrefetch.BACKWARD_POST)))
    net = Net()
    net.head.weight = net.embed.weight
    seen.append(train(wrap(net)))
    net = Net()
    seen.append(train(wrap(net, ignored_modules=[net.embed.requires_grad_(False)])))
    for kind in (Block, FSDP):
        model = wrap(Net())
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, kind) and module is not model)
        seen.append(train(model))
    class Recomputed(Net):
        def forward(self, x):
            return self.head(checkpoint(self.blocks, self.embed(x), use_reentrant=True))
    seen.append(train(wrap(Recomputed())))
    def fill(module):
        module.to_empty(device="cpu", recurse=False)
        getattr(module, "reset_parameters", lambda: None)()
    with torch.device("meta"):
        net = Net()
    seen.append(train(wrap(net, param_init_fn=fill)))
    net = Net()
    for index in range(2):
        net.blocks[index] = wrap(net.blocks[index], units=())
    seen.append(train(wrap(net, units=())))
"""

ON_SHARDS = """
    import torch.distributed.checkpoint as checkpoints
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    average = wrap(copy.deepcopy(net := Net()))
    model = wrap(net)
    model.apply(lambda module: nn.init.xavier_uniform_(module.weight) if type(module) is nn.Linear else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=True)
    shadow = [p.detach().clone() for p in model.parameters()]
    sums = [torch.zeros(p.shape) for p in model.parameters()]
    def total(value):
        value = torch.as_tensor(value)
        dist.all_reduce(value)
        return value.item()
    count = 0
    for p in model.parameters():
        count += p.numel()
    seen = [total(count)]
    for _ in range(4):
        model(x).sum().backward()
        seen.append(model.clip_grad_norm_(1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(shadow, list(model.parameters()), 0.5)
            for mean, p, part in zip(average.parameters(), model.parameters(), sums):
                mean.mul_(0.9).add_(p, alpha=0.1)
                p.data.clamp_(-1, 1).mul_(0.99)
                p -= 0.01 * p.sign()
                p[p.abs() < 0.01] = 0
                assert mean.shape == p.shape
                part += p
                assert not p.isnan().any()
            squares = sum(p.pow(2).sum() for p in model.parameters())
        seen.append(total(squares))
    with FSDP.summon_full_params(model, writeback=False), torch.no_grad():
        seen += [model.head.weight.norm().item(), repr(model.head.bias), list(dict(model.named_parameters()))]
        seen.append(type(copy.deepcopy(model.head.weight)) is nn.Parameter)
    seen += [(repr(p), type(p).__name__, sorted(vars(p))) for p in model.parameters()]
    kept = [p.data for p in model.parameters()]
    for values in (shadow, kept):
        for p, value in zip(model.parameters(), values):
            p.data = value
        seen.append(model.state_dict()["head.weight"].tolist())
    torch.save(shadow, f"shadow{rank}.pt")
    local = [] if ORIGINALS else [StateDictType.LOCAL_STATE_DICT]  # torch cannot load it into original parameters
    for kind in (StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT, *local):
        with FSDP.state_dict_type(model, kind):
            weights = model.state_dict()
            if kind is StateDictType.FULL_STATE_DICT:
                state = FSDP.optim_state_dict(model, optimizer)
                if rank == 0:
                    torch.save((weights, state), "whole.pt")
            model.load_state_dict(weights)
    weights, state = get_state_dict(model, optimizer)
    checkpoints.save({"model": weights, "optimizer": state}, checkpoint_id="sharded")
    checkpoints.load({"model": weights, "optimizer": state}, checkpoint_id="sharded")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    seen += [train(model, optimizer), average(x).tolist(), torch.rand(2).tolist()]
"""
