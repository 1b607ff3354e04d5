"""What code means to do with a gradient, from its syntax tree."""

import ast

import pytest

from zeroscope.capture.training.intent import classify

LOOP = "for p in weights:\n    if p.grad is not None:\n        "


@pytest.mark.parametrize(
    ("code", "intent"),
    [
        ("assert p.grad is None", "test"),
        ("names = [name for name, p in pairs if p.grad is None]", "test"),
        (LOOP + "kinds.add(p.grad.dtype)", "test"),
        (LOOP + "p.grad = None", "clear"),
        (LOOP + "p.grad.detach_(); p.grad.data.zero_()", "clear"),
        (LOOP + "del p.grad", "clear"),
        (LOOP + "log(p.grad.cpu())", "read"),
        (LOOP + "fisher.add_(p.grad ** 2)", "read"),
        (LOOP + "kept = p.grad.clone().mul_(2)", "read"),
        (LOOP + "total += p.grad.data.norm(2).item()", "measure"),
        (LOOP + "norms.append(torch.linalg.vector_norm(p.grad.float()))", "measure"),
        ("def f(p):\n    g = p.grad\n    return 0 if g is None else g.abs().max()", "measure"),
        (LOOP + "p.grad *= mask", "edit"),
        (LOOP + "p.grad[rows] = 0", "edit"),
        (LOOP + "p.grad.data = noise + p.grad.data", "edit"),
        (LOOP + "torch.nan_to_num_(p.grad)", "edit"),
        (LOOP + "p.grad.mul_(limit / p.grad.norm())", "edit"),
        ("for p in weights:\n    if (g := p.grad) is None:\n        continue\n    g /= 2", "edit"),
        (LOOP + "dist.all_reduce(p.grad.data); p.grad /= world", "average"),
    ],
)
def test_the_strongest_use_in_the_loop_decides(code, intent):
    tree = ast.parse(code)
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node
    assert {classify(node) for node in ast.walk(tree) if getattr(node, "attr", "") == "grad"} == {intent}
