"""CUDA idioms on CPU ranks. Each program asserts what it would see on a GPU."""

import textwrap
from importlib.util import find_spec

import pytest
import torch

from tests.support.zero_program import alarms, assert_clean, program
from zeroscope.origins import is_ours

PRELUDE = """\
import io, os, threading
import torch
import torch.distributed as dist
from torch import nn
rank = int(os.environ["LOCAL_RANK"])
torch.manual_seed(0)
"""
TRAIN = """
def train(model, dtype=torch.float32):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        model(torch.randn(4, 8, device=rank, dtype=dtype)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
IDIOMS = {
    "devices by name": """
        for device in ("cuda", f"cuda:{rank}", rank, torch.device("cuda", rank), torch.device(rank)):
            assert torch.ones(2, device=device).add(torch.ones(2).to(device)).tolist() == [2, 2]
            assert torch.zeros_like(torch.ones(2), device=device).new_ones(1, device=device).item() == 1
            assert nn.Linear(2, 2, device=device).to(device, torch.half).weight.dtype == torch.half
            assert torch.tensor([1]).to(device=device, dtype=torch.half, non_blocking=True).dtype == torch.half
        assert isinstance(torch.device("cuda"), torch.device) and torch.device(rank).type == "cuda"
    """,
    "an index alone": "nn.Linear(2, 2).to(rank)(torch.ones(2).to(rank))",
    "an imported factory": "from torch import zeros\nzeros(2, device='cuda')",
    "a default device": """
        with torch.device("cuda"):
            nn.Linear(2, 2)
        with torch.device("meta"):
            model = nn.Linear(2, 2)
        assert model.weight.is_meta and not model.to_empty(device="cuda").weight.is_meta
        torch.set_default_device(f"cuda:{rank}")
        assert torch.ones(1).item() == 1
    """,
    "old tensor types": """
        assert torch.cuda.FloatTensor([1]).type(torch.cuda.HalfTensor).dtype == torch.half
        assert torch.ones(1).type("torch.cuda.LongTensor").dtype == torch.long
    """,
    "a lazy module": "nn.LazyLinear(2).to('cuda').cuda()(torch.ones(3).cuda())",
    "moves are copies": """
        host = torch.zeros(2, 2)
        there, row = host.cuda(), host[0].to(rank)
        there += 1
        row += 1
        back, again = there.cpu(), there.to(torch.device("cpu"))
        assert there.to("cuda") is there and there.to(there.device) is there
        there += 1
        assert (host.sum(), back.sum(), again.sum(), there.sum()) == (0, 4, 4, 8)
    """,
    "a weight that is there stays itself": """
        weight = nn.Linear(2, 2).cuda().weight
        assert weight.to("cuda") is weight and weight.data.cuda().data_ptr() == weight.data_ptr()
    """,
    "checks of a tensor's device": """
        device = torch.device("cuda", rank)
        x = torch.ones(1, device=device)
        assert x.is_cuda and x.device == device and (x + 1).device.type == "cuda"
        assert not x.cpu().is_cuda and x.cpu().device.type == "cpu"
        if not x.is_cuda:
            raise ValueError
    """,
    "other threads and backward": """
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, gradient: gradient * torch.full((), 2, device="cuda"))
        x = torch.ones(1, device="cuda", requires_grad=True)
        thread = threading.Thread(target=lambda: Scale.apply(x).backward())
        thread.start(), thread.join()
        assert x.grad == 2
    """,
    "properties": """
        torch.cuda.set_device(f"cuda:{rank}")
        assert torch.cuda.current_device() == rank and torch.cuda.device_count() == 2
        assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.is_bf16_supported()
        assert torch.cuda.get_device_properties(rank).total_memory > 0 and torch.cuda.get_device_name(0)
        with torch.cuda.device(rank), torch.cuda.nvtx.range("step"):
            torch.cuda.nvtx.range_push("a"), torch.cuda.nvtx.range_pop(), torch.cuda.synchronize()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    """,
    "streams and events": """
        import time
        side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.Event("cuda")
        side.wait_stream(torch.cuda.current_stream())
        start.record()
        with torch.cuda.stream(side):
            torch.ones(1).cuda(non_blocking=True).record_stream(side)
            time.sleep(0.02)
        end.record(), end.synchronize()
        assert start.elapsed_time(end) >= 20 and isinstance(side, torch.cuda.Stream)
    """,
    "memory figures": """
        torch.cuda.reset_peak_memory_stats()
        big = torch.ones(2**24, device="cuda")
        assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated() > big.nbytes / 2
        free, total = torch.cuda.mem_get_info()
        assert 0 < free <= total and torch.cuda.memory_stats()["allocated_bytes.all.peak"]
        torch.cuda.empty_cache(), torch.cuda.memory_summary()
    """,
    "generators": """
        first, second = (torch.Generator(device="cuda").manual_seed(1) for _ in range(2))
        assert isinstance(first, torch.Generator)
        assert torch.rand(1, device="cuda", generator=first) == torch.rand(1, device="cuda", generator=second)
        state, drawn = torch.cuda.get_rng_state(), torch.rand(1, device="cuda")
        torch.cuda.set_rng_state(state)
        assert drawn == torch.rand(1, device="cuda")
        with torch.random.fork_rng(devices=[rank]):
            torch.rand(1, device="cuda")
    """,
    "a seed for the GPU leaves the host's draws alone": """
        torch.cuda.manual_seed(rank + 1)
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
        assert torch.rand(1, device="cuda").cpu() == torch.rand(1, generator=torch.Generator().manual_seed(rank + 1))
    """,
    "each device draws from its own generator": """
        def expect(seed):
            return torch.Generator().manual_seed(seed)
        host, gpu = expect(0), expect(100 + rank)
        torch.cuda.manual_seed(100 + rank)
        x = torch.rand(2, device="cuda")
        assert x.cpu().equal(torch.rand(2, generator=gpu))
        assert torch.rand(2).equal(torch.rand(2, generator=host))
        assert torch.rand_like(x + 1).cpu().equal(torch.rand(2, generator=gpu))
        assert x.new_empty(2).uniform_().cpu().equal(torch.rand(2, generator=gpu))
        layer = nn.Linear(2, 1, bias=False)
        assert layer.weight.equal(nn.init.kaiming_uniform_(torch.empty(1, 2), 5**0.5, generator=host))
        assert nn.init.uniform_(layer.to("cuda").weight).cpu().equal(torch.rand(1, 2, generator=gpu))
        with torch.device("cuda"):
            assert torch.rand(2).cpu().equal(torch.rand(2, generator=gpu, device="cpu"))
        with torch.random.fork_rng():
            torch.manual_seed(7), torch.rand(1)
        assert torch.get_rng_state().equal(host.get_state()) and torch.cuda.get_rng_state().equal(gpu.get_state())
        assert (torch.initial_seed(), torch.cuda.initial_seed()) == (0, 100 + rank)
    """,
    "checkpointing replays both generators": """
        from torch.utils.checkpoint import checkpoint
        torch.cuda.manual_seed(100 + rank)
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = checkpoint(lambda x: nn.functional.dropout(x) * torch.rand(64).cuda(), x, use_reentrant=False)
        y.sum().backward()
        assert x.grad.equal(y)
    """,
    "a state restored as Megatron does": """
        from torch.cuda import _lazy_call
        state, drawn, hosts = torch.cuda.get_rng_state(), torch.rand(1, device="cuda"), torch.get_rng_state()
        _lazy_call(lambda: torch.cuda.default_generators[torch.cuda.current_device()].set_state(state))
        assert drawn == torch.rand(1, device="cuda") and hosts.equal(torch.get_rng_state())
    """,
    "versions and profiler switches": """
        torch.cuda.set_device(rank)
        assert float(torch.version.cuda) >= 12
        assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() and torch.backends.cuda.is_built()
        torch.cuda.check_error(torch.cuda.cudart().cudaProfilerStart())
        with torch.autograd.profiler.emit_nvtx(), torch.cuda.profiler.profile():
            torch.cuda.cudart().cudaProfilerStop()
        from dataclasses import field, make_dataclass
        assert make_dataclass("Job", [("gpus", int, field(default_factory=torch.cuda.device_count))])().gpus == 2
    """,
    "operators that the CPU refuses": """
        counts = torch.histc(experts := torch.tensor([0, 2, 2], device="cuda"), bins=3, min=0, max=2)
        assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.long) and experts.histc(3, 0, 2).equal(counts)
        layer, x = nn.LSTM(4, 4).cuda(), torch.randn(3, 2, 4).cuda()
        with torch.autocast("cuda"):
            output = layer(x)[0]
        output.sum().backward()
        expected = torch.jit.script(nn.Sequential(layer))(x)[0].half()
        torch.testing.assert_close(output, expected, atol=5e-3, rtol=0)
        assert layer.weight_hh_l0.grad.dtype == torch.float32 and torch.backends.mkldnn.enabled
    """,
    "flex attention": """
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        q = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
        mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 128, 128, device="cuda")
        expected = torch.autograd.grad(nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum(), q)
        for attend in (flex_attention, torch.compile(flex_attention)):
            torch.testing.assert_close(torch.autograd.grad(attend(q, q, q, block_mask=mask).sum(), q), expected)
    """,
    "pinned memory": """
        assert torch.empty(2, pin_memory=True).is_pinned() and torch.ones(2).pin_memory().is_pinned()
        assert not torch.ones(2).is_pinned()
        for batch in torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, pin_memory=True, num_workers=1):
            batch.cuda(non_blocking=True)
    """,
    "loading": """
        torch.save(torch.ones(1), file := io.BytesIO())
        for place in ("cuda", f"cuda:{rank}", torch.device("cuda"), {"cpu": "cuda:0"}, lambda one, _: one.cuda(rank)):
            assert torch.load(io.BytesIO(file.getvalue()), map_location=place).item() == 1
        import safetensors.torch
        safetensors.torch.save_file({"a": torch.ones(1)}, f"{rank}.safetensors")
        assert safetensors.torch.load_file(f"{rank}.safetensors", device=f"cuda:{rank}")["a"].item() == 1
    """,
    "autocast": """
        model, x = nn.Linear(2, 2), torch.ones(2)
        for block, dtype in (
            (torch.autocast("cuda"), torch.half),
            (torch.cuda.amp.autocast(), torch.half),
            (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        ):
            with block:
                assert model(x).dtype == dtype == torch.get_autocast_dtype("cuda") and torch.is_autocast_enabled()
                with torch.autocast("cuda", enabled=False):
                    assert model(x).dtype == torch.float32
        assert model(x).dtype == torch.float32 and not torch.is_autocast_enabled()
    """,
    "a gradient scaler": """
        for scaler in (torch.amp.GradScaler(), torch.cuda.amp.GradScaler(init_scale=2.0**16)):
            weight = nn.Parameter(torch.ones(1))
            optimizer = torch.optim.SGD([weight], lr=1)
            scaler.scale(weight * torch.inf).backward()
            scaler.step(optimizer), scaler.update()
            assert (weight.item(), scaler.get_scale()) == (1, 2.0**15)
    """,
    "attention kernels": """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        q = torch.randn(1, 2, 4, 8, device="cuda", dtype=torch.half)
        for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            with sdpa_kernel(kernel):
                nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True)
    """,
    "flash_attn": """
        from flash_attn import flash_attn_func, flash_attn_varlen_func
        from flash_attn.bert_padding import pad_input, unpad_input
        q, k, v = torch.randn(3, 2, 5, 2, 8)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 + torch.full((5, 5), -torch.inf).triu(1)
        expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        torch.testing.assert_close(flash_attn_func(q, k, v, causal=True), expected)
        torch.testing.assert_close(flash_attn_func(q[:, -1:], k, v, causal=True), expected[:, -1:])
        mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
        (q, kept, starts, longest, _), (k, *_), (v, *_) = (unpad_input(one, mask) for one in (q, k, v))
        packed = flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, causal=True)
        torch.testing.assert_close(pad_input(packed, kept, 2, 5), expected * mask[..., None, None])
    """,
    "fused optimizers": """
        from apex.optimizers import FusedAdam
        weights = [nn.Parameter(torch.ones(2, device="cuda")) for _ in range(2)]
        settings = {"lr": 0.1, "weight_decay": 0.5}
        optimizers = FusedAdam(weights[:1], **settings), torch.optim.AdamW(weights[1:], **settings, capturable=True)
        for weight, optimizer in zip(weights, optimizers):
            weight.sum().backward(), optimizer.step()
        torch.testing.assert_close(*weights)
    """,
    "scripted and compiled code": """
        x = torch.ones(2, device="cuda")
        def shifted(x):
            return x.to(torch.float32) + torch.zeros(2, device=x.device) + torch.ones_like(x).to(x.device)
        assert torch.jit.script(shifted)(x).sum() == torch.compile(shifted, backend="eager", fullgraph=True)(x).sum()
        assert torch.compile(lambda x: x.cuda() + torch.ones(2, device="cuda"), backend="eager")(x).sum() == 4
    """,
    "the profiler": """
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            torch.ones(1).cuda()
    """,
    "NCCL": """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        assert dist.get_backend() == "nccl"
        dist.barrier(device_ids=[rank])
        mine = torch.full((3,), rank + 1.0, device="cuda")
        dist.all_gather_into_tensor(stacked := torch.empty(2, 3, device="cuda"), mine)
        dist.reduce_scatter_tensor(mine, stacked, dist.ReduceOp.AVG)
        assert stacked[:, 0].tolist() == [1, 2] and mine[0] == rank + 1
        dist.all_gather(uneven := [torch.empty(1).cuda(), torch.empty(2).cuda()], mine[: rank + 1])
        assert [one.tolist() for one in uneven] == [[1], [2, 2]]
        dist.broadcast_object_list(names := [rank], device=torch.device("cuda", rank))
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        dist.all_reduce(mine, group=dist.new_group([0, 1], backend="nccl", pg_options=options))
        assert (names, mine[0]) == ([0], 3)
    """,
    "DDP": """
        dist.init_process_group(backend="cpu:gloo,cuda:nccl", device_id=rank)
        train(nn.parallel.DistributedDataParallel(nn.Linear(8, 2).to(rank), device_ids=[rank], output_device=rank))
    """,
    "SyncBatchNorm": """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        for settings in ({}, {"momentum": None}, {"track_running_stats": False}):
            whole, part = nn.BatchNorm2d(3, **settings).cuda(), nn.SyncBatchNorm(3, **settings).cuda()
            model = nn.parallel.DistributedDataParallel(part, device_ids=[rank])
            own = slice(0, 2) if rank else slice(2, 5)
            for batch, weights in torch.randn(2, 2, 5, 3, 2, 2).cuda() + 3:
                inputs = batch.clone().requires_grad_(), batch[own].clone().requires_grad_()
                expected, output = whole(inputs[0]), model(inputs[1])
                (expected * weights).sum().backward(), (output * weights[own]).sum().backward()
                torch.testing.assert_close((output, inputs[1].grad), (expected[own], inputs[0].grad[own]))
            torch.testing.assert_close(part.state_dict(), whole.state_dict())
            torch.testing.assert_close(part.weight.grad * 2, whole.weight.grad, atol=1e-4, rtol=1e-4)
    """,
    "DDP that reduces in bf16": """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[rank])
        model.register_comm_hook(None, bf16_compress_hook)
        model(torch.tensor([rank + 1.001])).backward()
        assert model.module.weight.grad == 1.5
    """,
    "futures and coalescing": """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        mine, part = torch.tensor([1.0, 2.0], device="cuda"), torch.empty(1, device="cuda")
        for reduce, whole in ((dist.reduce_scatter, list(mine.chunk(2))), (dist.reduce_scatter_tensor, mine)):
            future = reduce(part.zero_(), whole, async_op=True).get_future()
            assert future.then(lambda done: done.value()[0] + 1).wait() == 2 * (rank + 1) + 1
        for device in (torch.device("cuda", rank), mine.device):
            summed, sent = torch.ones(2, 1, device="cuda"), torch.full((1,), rank + 5.0, device="cuda")
            with dist._coalescing_manager(device=device):
                dist.all_reduce(summed[0]), dist.all_reduce(summed[1])
            with dist._coalescing_manager(device=device, async_ops=True) as block:
                threading.Event().wait(0.1 * rank)
                dist.broadcast(sent, 1, async_op=True)
            block.wait()
            assert (summed.sum(), sent) == (4, 6)
    """,
    "FSDP1 with offload": """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        layers = nn.Linear(8, 2), nn.Linear(8, 2)
        layers[1].load_state_dict(layers[0].state_dict())
        weights = []
        for layer, offload in zip(layers, (True, False)):
            torch.manual_seed(rank)
            train(model := FullyShardedDataParallel(layer, device_id=rank, cpu_offload=CPUOffload(offload)))
            weights.append(model.state_dict())
        torch.testing.assert_close(*weights)
    """,
    "FSDP2 on a CUDA mesh": """
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
        mesh = dist.init_device_mesh("cuda", (torch.cuda.device_count(),))
        for offload in ({}, {"offload_policy": CPUOffloadPolicy()}):
            model = fully_shard(nn.Linear(8, 2), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16), **offload)
            train(model)
            assert model.weight.to_local().shape == (1, 8) and model.weight.full_tensor().cpu().shape == (2, 8)
    """,
    "FSDP2 with no mesh": """
        torch.accelerator.set_device_index(rank)
        dist.init_process_group()
        from torch.distributed.fsdp import fully_shard
        train(fully_shard(nn.Linear(8, 2).cuda()))
    """,
    "FSDP1": """
        from torch.distributed.fsdp import FullyShardedDataParallel
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        index = torch.cuda.current_device()
        model = FullyShardedDataParallel(nn.Linear(8, 2), device_id=index, sync_module_states=True)
        train(model)
        assert sum(weight.numel() for weight in model.parameters()) == 9
    """,
}
ALONE = ("a gradient scaler", "fused optimizers")


def source(code):
    return PRELUDE + (TRAIN if "train(" in code else "") + textwrap.dedent(code)


def stood_in(ran):
    return [remark for remark in ran.trace.run.about.remarks if "stood in" in remark]


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_runs_and_is_named_in_one_line(run_program, name):
    ran = run_program(source(IDIOMS[name]), 1 if name in ALONE else 2)
    assert_clean(ran)
    assert (
        len([remark for remark in ran.trace.run.about.remarks if "`to_empty`" not in remark]) == len(stood_in(ran)) == 1
    )


def test_a_device_from_the_command_line_or_an_imported_file(run_program):
    files = {"settings.py": "DEVICE = 'cuda'"}
    assert_clean(run_program("import torch, settings\ntorch.ones(1, device=settings.DEVICE)", files=files))
    assert_clean(run_program("import sys, torch\ntorch.ones(1, device=sys.argv[1])", args=["cuda:0"]))
    counting = {"settings.py": "import torch\nGPUS = torch.cuda.device_count()"}
    assert run_program("import settings\nprint(8 // settings.GPUS)", files=counting).output == "4"


def test_a_program_that_never_names_cuda_keeps_torchs_own_functions(run_program):
    ran = run_program("""
        import torch
        torch.ones(1).to(torch.ones(1).device)
        print(type(torch.zeros).__name__, type(torch.Tensor.to).__name__, "device" in vars(torch))
    """)
    assert (ran.output, ran.trace.run.about.remarks) == ("builtin_function_or_method method_descriptor True", ())


PORTABLE = """
    import torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.autocast("cuda", dtype=torch.bfloat16):
        x = torch.ones(2, device=device)
        print(device, torch.nn.Linear(2, 2, device=device)(x).dtype, torch.cuda.device_count())
"""


def test_a_program_with_a_path_for_the_cpu_keeps_it_unless_told_otherwise(run_program):
    ran = run_program(PORTABLE)
    assert ran.printed(0) == ["cpu torch.float32 0"] and "`--emulate-cuda`" in ran.trace.run.about.remarks[0]
    assert run_program(PORTABLE, emulate_cuda=True).printed(0) == ["cuda torch.bfloat16 2"]


TRIES = """
    import argparse, os, torch
    has_cuda, rank = torch.cuda.is_available(), int(os.environ["RANK"])
    args = argparse.Namespace(amp=False, device="cpu")
    if args.amp and not has_cuda:
        raise ValueError
    if args.device == "cuda":
        assert torch.cuda.is_available()
    def start():
        torch.distributed.init_process_group("nccl")
    tried = [
        lambda: torch.cuda.set_device(rank), lambda: torch.ones(1).cuda(), lambda: torch.ones(1, device=rank),
        lambda: torch.nn.Linear(1, 1).to("cuda"), lambda: torch.cuda.Stream(), lambda: torch.ones(1).pin_memory(),
        start,
    ]
    devices = set()
    for attempt in tried:
        try:
            attempt()
            devices.add("cuda")
        except Exception:
            devices.add("cpu")
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    print(has_cuda, *devices, torch.version.cuda)
"""


def test_a_program_that_tries_the_gpu_and_falls_back_takes_the_cpu(run_program):
    ran = run_program(TRIES)
    assert_clean(ran)
    assert ran.printed(1) == [f"False cpu {torch.version.cuda}"] and not stood_in(ran)
    assert "`--emulate-cuda`" in ran.trace.run.about.remarks[0]


def test_a_handler_around_the_training_is_no_path_for_the_cpu(run_program):
    ran = run_program("""
        import torch
        def main():
            torch.cuda.set_device(0)
            print("trained")
        try:
            main()
        except Exception as error:
            print(error)
    """)
    assert ran.output == "trained"


def test_an_early_answer_of_no_is_reported_when_the_gpu_is_used_after_all(run_program):
    job = "import dataclasses, torch\n@dataclasses.dataclass\nclass Job:\n    gpus: int = torch.cuda.device_count()"
    files = {"job.py": job}
    code = "import job, torch\ntorch.cuda.set_device(0)\ndef share():\n    print(8 // job.Job().gpus)\nshare()"
    assert any(
        "job.py, line 4" in remark and "`--emulate-cuda`" in remark
        for remark in run_program(code, files=files).trace.run.about.remarks
    )
    assert run_program(code, files=files, emulate_cuda=True).output == "4"


def test_a_seed_for_each_gpu_leaves_replicas_that_the_host_built_alike(run_program):
    code = """
        from torch.distributed.fsdp import fully_shard
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        torch.cuda.manual_seed(100 + rank)
        torch.randn(2, device="cuda")
        model = nn.Linear(8, 2).cuda()
        print(model.weight.sum().item())
        train(fully_shard(model))
    """
    ran = run_program(source(code))
    assert_clean(ran)
    assert ran.printed(0) == ran.printed(1) and "generators" in stood_in(ran)[0]


def test_torchs_own_look_at_its_deprecated_names_stays_silent(run_program):
    ran = run_program(
        "import torch\ntorch.ones(1).cuda()\ntorch.overrides.get_ignored_functions.__wrapped__()\ntorch.has_mps"
    )
    assert "train.py:4: UserWarning: 'has_mps'" in ran.output and "has_cuda" not in ran.output


def test_an_optional_kernel_package_stays_missing(run_program):
    ran = run_program("try:\n    import flash_attn\nexcept ImportError:\n    print('fallback')")
    assert (ran.output, stood_in(ran)) == ("fallback", [])


@pytest.mark.parametrize("move", ["cpu()", "to('cpu')", "to(torch.device('cpu'))", "data.cpu()"])
def test_a_copy_to_the_host_outlives_the_gather_and_the_step(run_program, move):
    code = f"""
        initialize(Net().cuda())
        x = x.cuda()
        with Gathered(model.head.weight):
            kept, before = model.head.weight.{move}, model.head.weight.sum().item()
        train()
        torch.save(kept, io.BytesIO())
        assert kept.sum().item() == before
    """
    assert_clean(run_program(program((3, code))))


def test_a_weights_copy_to_the_host_is_one_in_a_program_that_names_no_gpu(run_program):
    code = """
        initialize(Net())
        with Gathered(model.head.weight):
            kept = model.head.weight.cpu()
        assert kept.shape == (5, 32)
    """
    assert_clean(run_program(program((3, code))))


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        ("model.head.weight.to(rank).norm()", "unguarded-read"),
        ("model.head.weight.cuda().float().cpu().sum()", "unguarded-read"),
        ("torch.save(model.head.weight.cpu(), io.BytesIO())", "empty-save"),
        ("torch.zeros_like(model.head.weight, device='cuda')", "placeholder-shape"),
    ],
)
def test_a_finding_stands_at_the_users_line(run_program, use, kind):
    ran = run_program(program((3, f"with partitioning():\n    net = Net().cuda()\ninitialize(net)\nvalue = {use}")))
    (finding,) = alarms(ran)
    assert (finding.kind, finding.site.line) == (kind, ran.line("value = "))
    assert not any(is_ours(frame.file) or frame.is_in("zeroscope") for frame in finding.stack)


@pytest.mark.parametrize(
    ("code", "named", "advice"),
    [
        ("import triton.language", "a custom kernel (`triton`)", "plain PyTorch"),
        ("import bitsandbytes", "quantised weights (`bitsandbytes`)", "unquantised"),
        ("from vllm import LLM", "an inference engine (`vllm`)", "use_vllm=False"),
        ("graph = torch.cuda.CUDAGraph()", "a CUDA graph", "leave it out"),
        ("torch.cuda.init(), torch._C._cuda_getDeviceCount()", "this call into CUDA", "leave it out"),
        ("torch._C._cuda_getDeviceCount()", "a part of CUDA", "try `--emulate-cuda`"),
        ("torch.cuda.cudart().cudaHostRegister(0, 0, 0)", "CUDA's runtime (`cudaHostRegister`)", "leave it out"),
        ("torch.fft.fft(torch.ones(4).half().cuda())", "an operator that only CUDA has", "leave it out"),
    ],
)
def test_what_has_no_stand_in_is_this_machines_limit(run_program, code, named, advice):
    if "triton" in code and find_spec("triton"):
        pytest.skip("Triton is installed")
    if "_cuda_" in code and torch.version.cuda:
        pytest.skip("this torch is built with CUDA")
    trace = run_program(f"import torch\n{code}").trace
    first = trace.verdict.unseen[0]
    assert trace.verdict.failed and not trace.findings and "stopped for want of a GPU" in str(trace)
    assert all(part in first for part in ("train.py, line 2", "limit of this machine", named, advice))


@pytest.mark.parametrize(
    "code", ["torch.ones(2, device='cuda') + torch.ones(3).cuda()", "torch.arange(2).cuda().softmax(0)"]
)
def test_a_users_own_error_beside_cuda_is_still_a_crash(run_program, code):
    trace = run_program(f"import torch\n{code}\nimport missing").trace
    assert [(finding.kind, finding.site.line) for finding in trace.findings] == [("crash", 2)]
