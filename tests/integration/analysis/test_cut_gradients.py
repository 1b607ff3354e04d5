"""Collectives that carry no gradient, and DDP's own errors."""

import pytest

from tests.integration.analysis.test_layouts import PRELUDE
from tests.support.builder import advice
from tests.support.scenes import assert_marked_findings
from tests.support.zero_program import alarms

COLLECTIVES = """
import torch.distributed.nn.functional as with_grad
model = DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def scene(loss_of):
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.step()

def halves(whole):  # gloo's `all_gather_into_tensor` raises for an input that needs a gradient
    return [whole[:4], whole[4:]]

def places(like):
    return [torch.zeros_like(like) for _ in range(world)]

@scene
def negatives(out):
    dist.all_gather(parts := places(out), out)  # warning: collective_cuts_gradient
    return (out @ F.normalize(torch.cat(parts)).T).logsumexp(1).mean()

@scene
def into_one_tensor(out):
    whole = out.new_empty(8, 6)
    dist.all_gather(halves(whole), out, async_op=True).wait()  # warning: collective_cuts_gradient
    return torch.einsum("ad,bd->ab", out, whole).mean()

@scene
def exchanged(out):
    dist.all_to_all_single(received := torch.empty_like(out), out)  # warning: collective_cuts_gradient
    return (received * out).mean()

@scene
def statistics(out):
    dist.all_reduce(total := out.sum(0))  # warning: reduction_has_no_backward
    return (out - total / 8).square().mean()

@scene
def mean_of_losses(out):
    dist.all_reduce(loss := out.square().mean())  # warning: sum_over_ranks_then_averaged
    loss /= world
    return loss

@scene
def broadcast(out):
    dist.broadcast(centre := out.mean(0), 0)  # warning: reduction_has_no_backward
    return (out - centre).square().mean()

@scene
def own_put_back_in_the_list(out):
    dist.all_gather(parts := places(out), out)
    parts[rank] = out
    return (out @ torch.cat(parts).T).mean()

@scene
def own_put_back_in_the_tensor(out):
    dist.all_gather(halves(whole := out.new_empty(8, 6)), out.contiguous())
    whole[4 * rank : 4 * rank + 4] = out
    return (out @ whole.T).mean()

@scene
def own_put_back_among_chunks(out):
    dist.all_gather(halves(whole := out.new_empty(8, 6)), out)
    parts = list(whole.chunk(world))
    parts[rank] = out
    return (out @ torch.cat(parts).T).mean()

@scene
def detached_before(out):
    dist.all_gather(parts := places(out), out.detach())
    return (out @ torch.cat(parts).T).mean()

@scene
def detached_after(out):
    dist.all_gather(parts := places(out), out)
    return (out @ torch.cat(parts).detach().T).mean()

@scene
def keys(out):
    with torch.no_grad():
        dist.all_gather(parts := places(out), out)
    return (out @ torch.cat(parts).T).mean()

@scene
def logged(out):
    dist.all_gather(parts := places(out), out)
    (out @ torch.cat(parts).T).mean().item()
    return F.cross_entropy(out, torch.cat(parts).argmax(1)[:4]) + torch.ones_like(parts[rank]).mul(out).mean()

@scene
def a_term_logged_after_its_use(out):
    term = out.abs().mean()
    loss = out.square().mean() + term
    dist.all_reduce(term)
    (term / world).item()
    return loss

@scene
def the_loss_itself(out):
    dist.all_reduce(loss := out.square().mean())
    return loss

@scene
def averaged_statistic(out):
    dist.all_reduce(mean := out.mean(0), dist.ReduceOp.AVG)
    return mean.square().sum()

@scene
def largest(out):
    dist.all_reduce(top := out.max() * 1, dist.ReduceOp.MAX)
    return (out - top).softmax(1)[:, 0].mean()

@scene
def with_a_backward(out):
    return (out @ torch.cat(with_grad.all_gather(out)).T).mean() + with_grad.all_reduce(out.sum(0)).square().sum()
"""

SHARED = """
from torch.utils.checkpoint import checkpoint

class Model(Net):
    def __init__(self, forward):
        super().__init__()
        self.compute, self.config, self.scale = forward, {}, nn.Parameter(torch.ones(()))
    def forward(self, x):
        return self.compute(self, self.norm(x))
"""
ERRORS = {
    "a weight inside and outside a checkpoint": (
        """
def forward(self, x):
    inside = checkpoint(self.body, self.body(x)[:, :16], use_reentrant=True)  # error: weight_in_several_backwards
    return self.head(inside) * self.scale
model = DistributedDataParallel(Model(forward))
model(x).sum().backward()
""",
        "body.",
        "use_reentrant=False",
    ),
    "a checkpoint under the search for unused weights": (
        """
def forward(self, x):
    return self.head(checkpoint(self.body, x, use_reentrant=True))  # error: checkpoint_hides_use
model = DistributedDataParallel(Model(forward), find_unused_parameters=True)
model(x).sum().backward()
""",
        "body.",
        "use_reentrant=False",
    ),
    "a weight outside forward": (
        """
from accelerate import Accelerator, DistributedDataParallelKwargs
accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
model = accelerator.prepare(Model(lambda self, x: self.head(self.body(x))))
accelerator.backward(model(x).sum() * model.module.scale)  # error: weight_used_outside_forward
""",
        "scale",
        "DistributedDataParallelKwargs(find_unused_parameters=False)",
    ),
    "two backward passes": (
        """
model = DistributedDataParallel(Model(lambda self, x: (self.head(self.body(x)), x * self.scale)))
first, second = model(x)
first.sum().backward(retain_graph=True)
second.sum().backward()  # error: second_backward_of_forward
""",
        "norm.",
        "call backward once",
    ),
    "a gathered loss": (
        """
loss = DistributedDataParallel(Net())(x).sum()[None]
dist.all_gather(losses := [torch.zeros(1), torch.zeros(1)], loss)  # error: collective_cuts_gradient
torch.cat(losses).mean().backward()
""",
        "",
        "this rank's own",
    ),
    "a gather into one tensor": (
        "dist.all_gather_into_tensor(torch.empty(8, 6), Net()(x))  # error: collective_cuts_gradient",
        "",
        "with_grad.all_gather",
    ),
    "a hidden attribute": (
        "DistributedDataParallel(Model(None)).config  # error: attribute_hidden_by_wrapper",
        "",
        "model.module.config",
    ),
    "an attribute that the model lacks too": (
        "DistributedDataParallel(Model(None)).konfig  # error: exception",
        "",
        "",
    ),
}


def test_only_a_collective_that_loses_a_gradient_is_reported(run_program):
    assert_marked_findings(run_program(PRELUDE + COLLECTIVES), "wrong-gradient")


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_gets_its_cause(run_program, name):
    code, weight, advised = ERRORS[name]
    ran = run_program(PRELUDE + SHARED + code)
    assert_marked_findings(ran, "wrong-gradient")
    first = alarms(ran)[0]
    assert "".join(first.parameters).startswith(weight) and advised in advice(first), ran.trace.report("text")
