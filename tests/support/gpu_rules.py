"""Calls that a GPU refuses or accepts. One program makes them all, on the stand-in for CUDA or on a real card."""

import textwrap

PRELUDE = """\
import copy, io, os
import numpy, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, host, gpu = dist.get_rank(), torch.ones(4), torch.ones(4, device="cuda")
"""
MIXED, NUMPY = "same device", "to numpy"
REFUSED = {
    "an operator": ("host + gpu", MIXED),
    "computed operands": ("host.sin()[:2] * (gpu + 1).exp()[:2]", MIXED),
    "a move that is not kept": ("x = torch.ones(4); x.cuda(); x + gpu", MIXED),
    "a copy that came back": ("gpu.cpu() + gpu", MIXED),
    "a list": ("torch.cat([gpu, torch.from_numpy(numpy.ones(2, 'f'))])", MIXED),
    "a host scalar that is written": ("total = torch.tensor(0.0); total += gpu.sum()", MIXED),
    "a GPU scalar": ("host * gpu.sum()", MIXED),
    "a model on the host": ("nn.Linear(4, 4)(gpu)", MIXED),
    "a batch on the host": ("copy.deepcopy(nn.Linear(4, 4).cuda())(host)", MIXED),
    "a loader's batch": ("next(iter(torch.utils.data.DataLoader(host, 4))) + gpu", MIXED),
    "tokens on the host": ("nn.Embedding(4, 4).cuda()(host.long())", MIXED),
    "inference mode": ("with torch.inference_mode(): F.linear(host, gpu[None])", MIXED),
    "GPU indices": ("host[gpu.long()]", "indices should be"),
    "numpy": ("(gpu * 2).numpy()", NUMPY),
    "an array": ("numpy.asarray(gpu)", NUMPY),
    "a host tensor for NCCL": ("dist.all_reduce(host)", "No backend type"),
    "DDP of a host model": ("nn.parallel.DistributedDataParallel(nn.Linear(4, 4), device_ids=[0])", "device_ids"),
    "a column": ("dist.all_reduce(torch.ones(4, 2, device='cuda')[:, 0])", "contiguous"),
    "a transpose": ("dist.all_gather_into_tensor(gpu.new_ones(8, 4), gpu.new_ones(4, 4).t())", "contiguous"),
    "a banned loss": ("with torch.autocast('cuda'): F.binary_cross_entropy(gpu, gpu)", "unsafe to autocast"),
    "flash attention in 32 bits": (
        "with sdpa_kernel(SDPBackend.FLASH_ATTENTION): F.scaled_dot_product_attention(*gpu.new_ones(3, 1, 2, 4, 8))",
        "No available kernel",
    ),
}
ACCEPTED = {
    "a host scalar": "assert (gpu * torch.tensor(2.0) + host.sum()).is_cuda",
    "host indices": "x = gpu.clone(); x[host.long()] = 2; x[host > 0]; x[[0, 1]]; host[gpu.long()[0]]",
    "copies": "x = host.clone(); x.copy_(gpu); x[:2] = gpu[:2]; x.fill_(gpu[0]); x.numpy()",
    "moves by example": "host.to(gpu) + host.type_as(gpu) + host.to(gpu.device) + torch.as_tensor(host, device='cuda')",
    "factories by example": "gpu.new_tensor([1]) + torch.zeros_like(host, device=gpu.device) + gpu.new(4) + gpu",
    "the source of a move": "x = torch.ones(2, 4); x[0].cuda(); x.numpy(); x + host",
    "the truth": "print(end=''.join({str(gpu.device): '', 'cpu': ''}[str(x.device)] for x in (gpu + 1, host)))\n"
    "assert [x.is_cuda for x in (gpu, host, gpu.cpu(), host.cuda())] == [True, False, False, True]\n"
    "assert [gpu.device, host.device] == [torch.device('cuda', torch.cuda.current_device()), torch.device('cpu')]",
    "a forced array": "gpu.numpy(force=True), gpu.cpu().numpy(), gpu.to('cpu').numpy(), gpu.tolist()",
    "lengths on the host": "packed = nn.utils.rnn.pack_padded_sequence(gpu.view(2, 2, 1), torch.tensor([1, 2]), "
    "enforce_sorted=False)\nnn.utils.rnn.pad_packed_sequence(nn.LSTM(1, 1).cuda()(packed)[0])[1].numpy()",
    "a host weight behind a move": "w = nn.Parameter(host.clone()); (w.cuda() * gpu).sum().backward()\n"
    "torch.optim.Adam([w]).step(); w.grad.numpy()",
    "weights on both": "ws = [nn.Parameter(x.clone()) for x in (host, gpu)]; [w.sum().backward() for w in ws]\n"
    "nn.utils.clip_grad_norm_(ws, 1.0); torch.optim.AdamW(ws, foreach=True).step()",
    "a move in TorchScript": "unit = torch.jit.CompilationUnit('def add(x, y):\\n  return x + y.to(x.device)\\n')\n"
    "unit.add(gpu, torch.ones(4)) + gpu",
    "a file": "torch.save(gpu, file := io.BytesIO()); torch.load(io.BytesIO(file.getvalue())) + gpu",
    "DDP moves its inputs": "ids = [torch.cuda.current_device()]\n"
    "nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda(), device_ids=ids)(host)",
    "FSDP2 moves its inputs": "from torch.distributed.fsdp import fully_shard\n"
    "class Scaled(nn.Linear): forward = lambda self, x: nn.Linear.forward(self, x * gpu)\n"
    "fully_shard(Scaled(4, 4))(host)",
    "a gloo group": "dist.all_reduce(host.clone(), group=dist.new_group(backend='gloo'))",
    "objects": "dist.all_gather_object([None] * dist.get_world_size(), rank)",
    "channels last": "dist.all_reduce(gpu.new_ones(2, 3, 4, 4).to(memory_format=torch.channels_last))",
    "autocast's 32 bits": "with torch.autocast('cuda', torch.bfloat16):\n"
    "    assert nn.LayerNorm(4).cuda().bfloat16()(gpu).dtype == gpu.bfloat16().softmax(0).dtype == torch.float32",
}
WITH_PEERS = {
    "a factor": "x = gpu * (rank + 1); dist.all_reduce(x, dist._make_nccl_premul_sum(0.5)); assert x[0] == 1.5\n"
    "dist.reduce_scatter_tensor(x[:2], gpu, dist._make_nccl_premul_sum(3.0)); assert (x[0], gpu[0]) == (6, 1)",
    "unequal tags": "x = gpu * rank; dist.send(x, 0, tag=1) if rank else dist.recv(x, 1, tag=2); assert x[0] == 1",
    "a batch that crosses": "sent, got = torch.ones(2, 1 << 21, device='cuda')\n"
    "calls = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]\n"
    "[work.wait() for work in dist.batch_isend_irecv(calls)]",
    "sends in turn": "x = torch.ones(2, 1 << 21, device='cuda'); calls = [dist.isend, dist.irecv][:: 1 - 2 * rank]\n"
    "[work.wait() for work in [call(part, 1 - rank) for call, part in zip(calls, x)]]",
}
_ATTEMPT = """
try:
{code}
    outcome = "as expected" if not {message!r} else "accepted"
except Exception as error:
    outcome = "as expected" if {message!r} and {message!r} in str(error) else repr(error)
print({name!r} + ": " + outcome)
"""


def checking_program(with_peers=True):
    """It prints a line for each call. `with_peers` adds those that need a second rank's values."""
    accepted = {name: (code, "") for name, code in (ACCEPTED | WITH_PEERS if with_peers else ACCEPTED).items()}
    return PRELUDE + "".join(
        _ATTEMPT.format(name=name, code=textwrap.indent(code, "    "), message=message)
        for name, (code, message) in (REFUSED | accepted).items()
    )
