"""Misuses of ZeRO-3 weights. In each, `#-` marks a line of the wrong program only, `#+` of the mended one only,
and `#!` the wrong line that the finding must point at."""

import textwrap
from dataclasses import dataclass, field


@dataclass
class Misuse:
    kind: str
    weight: str
    advice: str
    """Words that the advice must hold. The mended program does what they say."""
    code: str
    zero: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)
    severity: str = "error"
    ranks: int = 2

    def without(self, *marks):
        return "\n".join(line for line in textwrap.dedent(self.code).splitlines() if not line.endswith(marks))

    @property
    def wrong(self):
        return self.without("#+")

    @property
    def right(self):
        return self.without("#-", "#!")


BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
DEFAULTS = {"stage3_param_persistence_threshold": 100_000}


def read(expression, **options):
    code = f"""
        initialize(Net())
        train(2)
        value = {expression}  #!
        with Gathered(model.parameters()):  #+
            value = {expression}  #+
        tell(value)
    """
    options = {"kind": "unguarded-read", **options}
    return Misuse(weight="head.weight", advice="GatheredParameters(", code=code, **options)


def write(statement, weight="head.weight", **options):
    code = f"""
        with partitioning():
            model = Net()
        torch.manual_seed(1)
        with torch.no_grad():
            {statement}  #!
            with Gathered(model.parameters(), modifier_rank=0):  #+
                {statement}  #+
        initialize(model)
        tell(train(2))
    """
    return Misuse("lost-write", weight, "modifier_rank=0", code, **options)


MISUSES = {
    "norm on one rank": read("model.head.weight.norm()", ranks=1),
    "data on three ranks": read("model.head.weight.data.abs().sum()", ranks=3),
    "view of a detached cast": read("model.head.weight.detach().cpu().float().t().pow(2).sum()", extra=BF16),
    "list of tensors": read("torch.stack(torch._foreach_norm([model.head.weight])).sum()", zero=OFFLOAD),
    "library code": read("nn.utils.parameters_to_vector(model.parameters()).sum()"),
    "state_dict value": read("model.state_dict()['head.weight'].sum()"),
    "index": read("model.head.weight[1, 2]"),
    "numpy": read("float(model.head.weight.detach().numpy().sum())"),
    "keyword": read("torch.sum(input=model.head.weight)"),
    "persistent": read("model.head.weight.norm()", kind="lucky-use", zero=DEFAULTS, severity="warning"),
    "persistent alias": read("model.head.weight.data.double().sum()",
                             kind="lucky-use", zero=DEFAULTS, severity="warning"),
    "other thread": Misuse("unguarded-read", "head.weight", "GatheredParameters(", """
        initialize(Net())
        def log():
            tell(model.head.weight.sum())  #!
            with Gathered(model.head.weight):  #+
                tell(model.head.weight.sum())  #+
        thread = threading.Thread(target=log)
        thread.start()
        thread.join()
    """),
    "only rank 0": Misuse("unguarded-read", "head.weight", "put the branch inside", """
        initialize(Net())
        if rank == 0:  #-
            tell(model.head.weight.detach().sum())  #!
        with Gathered(model.head.weight):  #+
            if rank == 0:  #+
                tell(model.head.weight.detach().sum())  #+
        train()
    """),
    "alias from before the gather": Misuse("unguarded-read", "head.weight", "inside the gather", """
        initialize(Net())
        values = model.head.weight.data  #-
        with Gathered(model.head.weight):
            tell(values.sum())  #!
            tell(model.head.weight.data.sum())  #+
    """),
    "forward called directly": Misuse("unguarded-read", "body.weight", "model.body(x)", """
        initialize(Net())
        tell(model.body.forward(x).sum())  #!
        tell(model.body(x).sum())  #+
    """),
    "method outside forward": Misuse("unguarded-read", "lookup.table.weight", "register_external_parameter", """
        class Lookup(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(8, 16)
                deepspeed.zero.register_external_parameter(self, self.table.weight)  #+
            def forward(self, x):
                return x @ self.table.weight.t()  #!
                return x @ self.table.weight.t()  #+
        model = Net()
        model.lookup = Lookup().requires_grad_(False)
        initialize(model)
        tell(model.lookup(x).sum())
    """),
    "parameters() in forward": Misuse("unguarded-read", "head.weight", "attribute of its module", """
        class Penalised(Net):
            def forward(self, x):
                penalty = next(self.head.parameters()).pow(2).sum()  #!
                penalty = self.head.weight.pow(2).sum()  #+
                return super().forward(x) + penalty
        initialize(Penalised())
        tell(train(3))
    """),
    "penalty outside forward": Misuse("unguarded-read", "head.weight", "move it into the model's `forward`", """
        class Penalised(Net):
            def forward(self, x):
                return super().forward(x).sum()  #-
                return super().forward(x).sum() + self.head.weight.pow(2).sum()  #+
        initialize(Penalised())
        for _ in range(3):
            loss = engine(x) + model.head.weight.pow(2).sum()  #!
            loss = engine(x)  #+
            engine.backward(loss)
            engine.step()
        tell(loss)
    """),
    "late forward hook": Misuse("unguarded-read", "head.weight", "", """
        model, norms = Net(), []
        def log(module, inputs, output):
            norms.append(next(module.parameters()).detach().norm())  #!
            norms.append(module.weight.detach().norm())  #+
        initialize(model)
        model.head.register_forward_hook(log)
        train()
        tell(norms[0])
    """),
    "kept for reuse": Misuse("lucky-use", "head.weight", "GatheredParameters(", """
        initialize(Net())
        train(3)
        loss = engine(x).sum()
        tell(model.head.weight.detach().sum())  #!
        with Gathered(model.head.weight):  #+
            tell(model.head.weight.detach().sum())  #+
    """, severity="warning"),
    "write on one rank": Misuse("lucky-use", "head.weight", "modifier_rank=0", """
        initialize(Net())
        with Gathered(model.head.weight, modifier_rank=0):  #+
            model.head.weight.data.fill_(0.1)  #+
        with Gathered(list(model.parameters())):  #-
            model.head.weight.data.fill_(0.1)  #!
        tell(train())
    """, ranks=1, severity="warning"),
    "second model": Misuse("no-engine", "body.weight", "deepspeed.initialize(", """
        with partitioning():
            teacher = nn.Sequential(collections.OrderedDict(body=nn.Linear(16, 3)))
        teacher, *_ = deepspeed.initialize(model=teacher, config=config)  #+
        tell(teacher(x).sum())  #!
        tell(teacher(x).sum())  #+
    """),
    "initialiser": write("nn.init.normal_(model.head.weight)"),
    "initialiser that gives up": write("nn.init.kaiming_normal_(model.head.weight)"),
    "initialiser that raises": write("nn.init.xavier_uniform_(model.head.weight)"),
    "data assignment": write("model.head.weight.data = torch.full((5, 32), 0.1)"),
    "foreach": write("torch._foreach_mul_(list(model.parameters()), 0.5)"),
    "out": write("torch.randn(5, 32, out=model.head.weight.data)"),
    "apply": write("model.apply(lambda m: hasattr(m, 'bias') and m.bias.data.zero_())", "head.bias"),
    "state_dict write": write("model.state_dict()['head.weight'].zero_()"),
    "load_state_dict": write("model.head.load_state_dict({'weight': torch.ones(5, 32), 'bias': torch.ones(5)})"),
    "gather with no modifier": Misuse("lost-write", "head.weight", "modifier_rank=0", """
        initialize(Net())
        with Gathered(model.head.weight):  #-
        with Gathered(model.head.weight, modifier_rank=0):  #+
            model.head.weight.data[1].zero_()  #!
            model.head.weight.data[1].zero_()  #+
            print(model.head.weight.sum())
        tell(train())
    """),
    "write by another rank": Misuse("lost-write", "head.weight", "modifier_rank=1", """
        model = initialize(Net()).module
        with Gathered(model.head.weight, modifier_rank=0):  #-
        with Gathered(model.head.weight, modifier_rank=1):  #+
            if rank == 1 or config["zero_optimization"]["stage"] == 0:
                model.head.weight.data.zero_()  #!
                model.head.weight.data.zero_()  #+
        tell(train())
    """),
    "write after the gather": Misuse("lost-write", "head.weight", "modifier_rank=0", """
        initialize(Net())
        with Gathered(model.head.weight, modifier_rank=0):
            values = model.head.weight.data
            values.mul_(3)  #+
        values.mul_(3)  #!
        tell(train())
    """),
    "clamp of a persistent weight": Misuse("lost-write", "head.weight", "modifier_rank=0", """
        initialize(Net())
        for _ in range(3):
            train()
            model.head.weight.data.clamp_(-0.01, 0.01)  #!
            with Gathered(model.head.weight, modifier_rank=0):  #+
                model.head.weight.data.clamp_(-0.01, 0.01)  #+
        tell(train())
    """, zero=DEFAULTS),
    "update inside forward": Misuse("lost-write", "mean", "register_buffer", """
        class Centred(Net):
            def __init__(self):
                super().__init__()
                self.mean = nn.Parameter(torch.zeros(16), requires_grad=False)  #-
                self.register_buffer("mean", torch.zeros(16))  #+
            def forward(self, x):
                self.mean.data.add_(0.5)  #!
                self.mean.data.add_(0.5)  #+
                return super().forward(x - self.mean)
        initialize(Centred())
        tell(train(3))
    """),
    "master copy under offload": Misuse("lost-write", "head.weight", "before `deepspeed.initialize`", """
        model = Net()
        model.head.weight.data.fill_(0.1)  #+
        initialize(model)
        with Gathered(model.head.weight, modifier_rank=0):  #-
            model.head.weight.data.fill_(0.1)  #!
        tell(train(3))
    """, zero=OFFLOAD),
    "count": Misuse("placeholder-shape", "head.weight", "ds_numel", """
        initialize(Net())
        tell(sum(p.numel() for p in model.parameters()))  #!
        tell(sum(p.ds_numel for p in model.parameters()))  #+
    """, severity="warning"),
    "len that raises later": Misuse("placeholder-shape", "head.weight", "ds_shape[0]", """
        initialize(Net())
        classes = len(model.head.weight)  #!
        classes = model.head.weight.ds_shape[0]  #+
        train()
        tell(engine(x).view(4, classes).sum())
    """),
    "safetensors": Misuse("empty-save", "head.weight", "GatheredParameters(", """
        from safetensors.torch import load, save
        initialize(Net())
        data = save(model.state_dict())  #!
        with Gathered(model.parameters()):  #+
            data = save(model.state_dict())  #+
        tell(load(data)["head.weight"].sum())
    """),
    "pickle of moved values": Misuse("empty-save", "head.weight", "inside a gather", """
        initialize(Net())
        values = {name: value.cpu() for name, value in model.state_dict().items()}  #-
        data = pickle.dumps(values)  #!
        with Gathered(model.parameters()):  #+
            data = pickle.dumps({name: value.cpu() for name, value in model.state_dict().items()})  #+
        tell(pickle.loads(data)["head.weight"].sum())
    """),
    "clones kept for later": Misuse("empty-save", "head.weight", "GatheredParameters(", """
        initialize(Net())
        best = {name: p.detach().clone() for name, p in model.named_parameters()}  #!
        with Gathered(model.parameters()):  #+
            best = {name: p.detach().clone() for name, p in model.named_parameters()}  #+
        train()
        tell(best["head.weight"].sum())
    """),
    "cached view": Misuse("stale-alias", "head.weight", "at each use", """
        class Cached(Net):
            view = None
            def forward(self, x):
                self.view = self.head.weight.detach().t() if self.view is None else self.view  #-
                self.view = self.head.weight.detach().t()  #+
                extra = self.body(x) @ self.view  #!
                extra = self.body(x) @ self.view  #+
                return super().forward(x) + extra
        initialize(Cached())
        tell(train(3))
    """),
    "state_dict from before the engine": Misuse("stale-alias", "head.weight", "at each use", """
        model, source = Net(), torch.ones(32)
        model.body.bias = nn.Parameter(source)
        values = model.state_dict()  #-
        initialize(model)
        train(2)
        source.sum()
        tell(values["head.weight"].sum())  #!
        with Gathered(model.parameters()):  #+
            tell(model.state_dict()["head.weight"].sum())  #+
    """, severity="warning"),
    "tied through data": Misuse("replaced-parameter", "2.weight", "Tie the parameters themselves", """
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        model[2].weight.data = model[0].weight.data  #-
        model[2].weight = model[0].weight  #+
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)  #!
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)  #+
        tell(train(3))
    """),
    "second optimizer": Misuse("lost-write", "head.weight", "one optimizer with a parameter group", """
        model = Net()
        groups = [{"params": model.body.parameters()}]
        other = torch.optim.SGD(model.head.parameters(), lr=0.01)  #-
        groups.append({"params": model.head.parameters(), "lr": 0.01})  #+
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(groups, lr=0.1), config=config)
        for _ in range(3):
            loss = engine(x).pow(2).mean()
            engine.backward(loss)
            other.step()  #!
            engine.step()
        tell(loss)
    """),
    "layers in a plain list": Misuse("not-sharded", "weight", "nn.ModuleList", """
        class Listed(Net):
            def __init__(self):
                super().__init__()
                self.extra = [nn.Linear(5, 5)]  #-
                self.extra = nn.ModuleList([nn.Linear(5, 5)])  #+
            def forward(self, x):
                return self.extra[0](super().forward(x))  #!
                return self.extra[0](super().forward(x))  #+
        initialize(Listed())
        tell(train())
    """, severity="warning"),
    "forward inside the gather": Misuse("unguarded-read", "head.weight", "enter the gather anew", """
        initialize(Net())
        with Gathered(model.parameters()):  #-
            engine(x)  #-
            tell(model.head.weight.sum())  #!
        engine(x)  #+
        with Gathered(model.parameters()):  #+
            tell(model.head.weight.sum())  #+
    """),
    "side loss stored on a module": Misuse("released-before-backward", "gate.weight", "Return that tensor", """
        class Gate(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(32, 2))
            def forward(self, hidden):
                self.balance = (hidden @ self.weight).pow(2).mean()  #!
                return hidden.detach()  #-
                return hidden.detach(), (hidden @ self.weight).pow(2).mean()  #+
        class Gated(Net):
            def __init__(self):
                super().__init__()
                self.gate = Gate()
            def forward(self, x):
                return self.head(self.gate(self.body(x))) + self.gate.balance  #-
                hidden, balance = self.gate(self.body(x))  #+
                return self.head(hidden) + balance  #+
        initialize(Gated())
        tell(train(3))
    """),
    "custom function": Misuse("released-before-backward", "scale.weight", "", """
        class Scaling(torch.autograd.Function):
            @staticmethod
            def forward(ctx, hidden, weight):
                ctx.save_for_backward(hidden, weight)
                return hidden * weight
            @staticmethod
            def backward(ctx, grad):
                hidden, weight = ctx.saved_tensors
                return grad * weight, (grad * hidden).sum(0)  #!
                return grad * weight, (grad * hidden).sum(0)  #+
        @dataclasses.dataclass  #-
        class Box:  #-
            value: torch.Tensor  #-
        Box = collections.namedtuple("Box", "value")  #+
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.full((32,), 2.0))
            def forward(self, hidden):
                return Box(Scaling.apply(hidden, self.weight))
        class Scaled(Net):
            def __init__(self):
                super().__init__()
                self.scale = Scale()
            def forward(self, x):
                return self.head(self.scale(self.body(x)).value)
        initialize(Scaled())
        tell(train(3))
    """),
    "gather that ends before backward": Misuse("released-before-backward", "gain", "into the model's `forward`", """
        class Gained(Net):
            def __init__(self):
                super().__init__()
                self.extra = nn.ParameterDict({"gain": nn.Parameter(torch.ones(5))})
            def forward(self, x):
                return super().forward(x).sum()  #-
                return super().forward(x).sum() + self.extra.gain.pow(2).sum()  #+
        initialize(Gained())
        for _ in range(2):
            loss = engine(x)
            with Gathered(model.extra.gain):  #-
                loss = loss + model.extra.gain.pow(2).sum()  #!
            engine.backward(loss)
            engine.step()
        tell(loss)
    """),
    "never released": Misuse("not-sharded", "head.weight", "GatheredParameters(", """
        initialize(Net())
        getattr(model.head.weight, "all_gather", list)()  #!
        tell(model.head.weight.sum())  #-
        with Gathered(model.head.weight):  #+
            tell(model.head.weight.sum())  #+
    """, severity="warning"),
}  # fmt: skip
