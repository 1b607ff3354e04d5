"""The stand-in's rules against torch's own, which run on fake CUDA tensors. The calls come from torch's tables."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda.kernels.install import GpuKernels
from zeroscope.simulate.cuda.places import rules
from zeroscope.simulate.cuda.places.marks import Place, marks_of, put

aten = torch.ops.aten
PLAIN_VALUES = {"int": 1, "SymInt": 1, "float": 0.5, "bool": False, "number": 2, "List[int]": [1], "str": "none"}


def registered(key):
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)]
    parts = [(*name.split("."), "default")[:2] for name in sorted(names) if "::" not in name]
    return [getattr(getattr(aten, name), overload) for name, overload in parts if hasattr(aten, name)]


def call(operator, make):
    """With `make()` for each tensor that it needs, and some plain value for each other argument."""
    values = {}
    for argument in operator._schema.arguments:
        kind = str(argument.type)
        if not argument.has_default_value():
            tensors = make() if kind == "Tensor" else [make(), make()] if kind == "List[Tensor]" else None
            values[argument] = PLAIN_VALUES.get(kind) if tensors is None else tensors
    args = [value for argument, value in values.items() if not argument.kwarg_only]
    return args, {argument.name: value for argument, value in values.items() if argument.kwarg_only}


@pytest.fixture
def gpu_kernels():
    def refuse(rule, error, operator):
        raise error

    patches = Patches()
    emulation = SimpleNamespace(patches=patches, capability=(8, 0), when_active=lambda action: action())
    GpuKernels(emulation, SimpleNamespace(refuse=refuse)).arm()
    yield
    patches.undo()


@contextlib.contextmanager
def cudas_autocast():
    """`torch.autocast` would switch itself off with no GPU."""
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", torch.float16)


def result_dtype(operator, device, shape, dtypes):
    each = itertools.cycle(dtypes)
    args, kwargs = call(operator, lambda: torch.empty(shape, dtype=next(each), device=device))
    try:
        with cudas_autocast() if device == "cuda" else torch.autocast("cpu", torch.bfloat16):
            return tree_leaves(operator(*args, **kwargs))[0].dtype
    except Exception as error:
        return "banned" if "unsafe to autocast" in str(error) else None


def test_autocast_gives_cudas_dtype_for_the_operators_of_both_tables(gpu_kernels, caplog):
    caplog.set_level("CRITICAL", "torch._subclasses.fake_tensor")
    compared, different = set(), {}
    operators = dict.fromkeys(registered("AutocastCUDA") + registered("AutocastCPU"))
    del operators[aten.mkldnn_rnn_layer.default]  # No CUDA tensor gets there.
    with FakeTensorMode():
        for operator in operators:
            for dtypes in ([torch.bfloat16], [torch.float32], [torch.bfloat16, torch.float32]):
                for shape in ((1, 1), (1,), (1, 1, 1), (1, 1, 1, 1)):
                    if (expected := result_dtype(operator, "cuda", shape, dtypes)) is not None:
                        compared.add(operator)
                        if (found := result_dtype(operator, "cpu", shape, dtypes)) != expected:
                            different[operator, *dtypes] = found, expected
                        break
    assert different == {} and len(compared) > 100


def test_operands_in_two_places_are_refused_where_fake_cuda_tensors_are(caplog):
    caplog.set_level("CRITICAL", "torch._subclasses.fake_tensor")
    operators = [operator for operator in registered("CPU") if torch.Tag.pointwise in operator.tags]
    operators = [operator for operator in operators if not operator._schema.is_mutable]
    operators = [operator for operator in operators if "backward" not in operator.name()]  # which is not checked
    operators += [aten.mm.default, aten.cat.default, aten.copy_.default, aten.addmm.default]
    refused, different = 0, {}
    for operator, host_shape in itertools.product(operators, ((2, 2), ())):

        def operands(gpu, operator=operator, host_shape=host_shape):
            layouts = itertools.cycle([((2, 2), gpu), (host_shape, "cpu")])
            return call(operator, lambda: torch.ones((layout := next(layouts))[0], device=layout[1]))

        try:
            with FakeTensorMode():
                args, kwargs = operands("cuda")
                operator(*args, **kwargs)
            expected = False
        except Exception as error:
            if not (expected := "different devices" in str(error) or "same device" in str(error)):
                continue
        args, kwargs = operands("cpu")
        for tensor, on_host in zip(rules.tensors_among(args), itertools.cycle((False, True))):
            put(marks_of(tensor), Place(on_host, certain=True))
        refused += (found := isinstance(rules.judge(operator, args, kwargs), rules.Conflict))
        if found != expected and (found or host_shape):  # Every host scalar is let through.
            different[operator, host_shape] = found
    assert different == {} and refused > 30


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def attention_by_formula(query, key, value, mask):
    key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], 1) for shared in (key, value))
    return (query.float() @ key.float().mT / math.sqrt(query.shape[-1]) + mask).softmax(-1) @ value.float()


@pytest.mark.parametrize(
    ("dtype", "shared_heads", "widths", "bias", "allowed", "kernel"),
    [
        (torch.bfloat16, 2, (8, 8), None, None, "flash"),
        (torch.float16, 4, (12, 12), None, None, "flash"),
        (torch.float32, 4, (8, 8), None, None, "efficient"),
        (torch.float32, 4, (8, 16), "trains", None, "efficient"),
        (torch.bfloat16, 4, (8, 8), "boolean", None, "efficient"),
        (torch.bfloat16, 2, (8, 8), "boolean", SDPBackend.CUDNN_ATTENTION, "cudnn"),
        (torch.bfloat16, 2, (8, 8), "boolean", None, None),
        (torch.float32, 2, (8, 8), None, None, None),
    ],
)
def test_attention_takes_cudas_kernel_and_is_right(gpu_kernels, dtype, shared_heads, widths, bias, allowed, kernel):
    torch.manual_seed(0)
    shapes = (2, 4, 5, widths[0]), (2, shared_heads, 5, widths[0]), (2, shared_heads, 5, widths[1])
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    added = torch.randn(5, 5, requires_grad=True) if bias == "trains" else torch.full((5, 5), -torch.inf).triu(1)
    mask = {None: None, "trains": added, "boolean": added == 0}[bias]
    with sdpa_kernel(allowed) if allowed else contextlib.nullcontext(), Operators() as seen:
        result = scaled_dot_product_attention(*inputs, mask, is_causal=not bias, enable_gqa=True)
    fused = [name for name in seen.names if name.startswith("_scaled_dot")]
    assert fused == ([f"_scaled_dot_product_{kernel}_attention"] if kernel else [])
    expected, leaves = attention_by_formula(*inputs, added), inputs + [added] * (bias == "trains")
    found, wanted = ([out.float(), *torch.autograd.grad(out.square().sum(), leaves)] for out in (result, expected))
    torch.testing.assert_close(found, wanted, atol=(error := 1e-4 if dtype is torch.float32 else 0.1), rtol=error)


def test_backward_repeats_the_dropout_of_fused_attention(gpu_kernels):
    query, value = torch.zeros(1, 1, 8, 8), torch.eye(8)[None, None].requires_grad_()
    weights = scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    assert set(weights.unique().tolist()) == {0, 0.25}
    torch.testing.assert_close(torch.autograd.grad(weights.sum(), value)[0][..., 0], weights.sum(2))


def test_dropout_keeps_a_boolean_mask(gpu_kernels):
    assert dropout(torch.ones(8, requires_grad=True), 0.5).grad_fn._saved_result1.dtype is torch.bool
