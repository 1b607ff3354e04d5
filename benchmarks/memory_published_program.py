"""Models and loops of the shapes that the published figures were measured on. See `memory_published.py`."""

import argparse
import collections
import contextlib
import os
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import parallel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

Shape = collections.namedtuple("Shape", "width layers heads inner vocabulary tokens")
LLAMA, QWEN = Shape(4096, 32, 32, 14336, 128256, 8192), Shape(5120, 64, 64, 25600, 151936, 4096)
HEAD, SHARED_HEADS = 128, 8
Linear = partial(nn.Linear, bias=False)


class UnfusedNorm(nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * self.weight


def rotated(x, angles):
    if angles.is_complex():
        return (
            torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * angles).flatten(3).type_as(x)
        )
    first, second = x.chunk(2, -1)
    return x * angles.to(x.dtype) + torch.cat([-second, first], -1) * angles.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape, head_norm):
        super().__init__()
        self.query, self.out = Linear(shape.width, shape.heads * HEAD), Linear(shape.heads * HEAD, shape.width)
        self.key, self.value = (Linear(shape.width, SHARED_HEADS * HEAD) for _ in range(2))
        self.query_norm, self.key_norm, self.groups = head_norm(HEAD), head_norm(HEAD), shape.heads // SHARED_HEADS

    def forward(self, x, angles):
        query, key, value = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (self.query, self.key, self.value))
        query, key = rotated(self.query_norm(query), angles), rotated(self.key_norm(key), angles)
        key, value = (shared.unsqueeze(3).expand(-1, -1, -1, self.groups, -1).flatten(2, 3) for shared in (key, value))
        mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (query, key, value)), is_causal=True)
        return self.out(mixed.transpose(1, 2).contiguous().flatten(2))


class Gated(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.gate, self.up = (Linear(shape.width, shape.inner) for _ in range(2))
        self.down = Linear(shape.inner, shape.width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, shape, norm, head_norm):
        super().__init__()
        self.attention, self.gated = Attention(shape, head_norm), Gated(shape)
        self.first_norm, self.second_norm = norm(shape.width), norm(shape.width)

    def forward(self, x, angles):
        x = x + self.attention(self.first_norm(x), angles)
        return x + self.gated(self.second_norm(x))


class Decoder(nn.Module):
    def __init__(self, shape, norm, head_norm):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(shape.vocabulary, shape.width), norm(shape.width)
        self.layers = nn.ModuleList(Layer(shape, norm, head_norm) for _ in range(shape.layers))
        self.head = Linear(shape.width, shape.vocabulary)

    def forward(self, tokens, angles):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.norm(x))


def keeping_attention_and_every_other_product():
    products, aten = collections.Counter(), torch.ops.aten

    def policy(context, operator, *_, **__):
        products[context.is_recompute] += operator == aten.mm.default
        is_kept_product = operator == aten.mm.default and products[context.is_recompute] % 2
        keeps = is_kept_product or operator == aten._scaled_dot_product_flash_attention.default
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def split_layers(model, mesh):
    whole, by_token = tensor.Replicate(), tensor.Shard(1)
    plan = {
        "embedding": parallel.RowwiseParallel(input_layouts=whole, output_layouts=by_token),
        "head": parallel.ColwiseParallel(
            input_layouts=by_token, output_layouts=tensor.Shard(-1), use_local_output=False
        ),
        "layers.*.attention": parallel.PrepareModuleInput(
            input_layouts=(by_token, None), desired_input_layouts=(whole, None)
        ),
        "layers.*.gated": parallel.PrepareModuleInput(input_layouts=(by_token,), desired_input_layouts=(whole,)),
    }
    plan |= {name: parallel.SequenceParallel() for name in ("norm", "layers.*.first_norm", "layers.*.second_norm")}
    for name in ("attention.query", "attention.key", "attention.value", "gated.gate", "gated.up"):
        plan[f"layers.*.{name}"] = parallel.ColwiseParallel()
    for name in ("attention.out", "gated.down"):
        plan[f"layers.*.{name}"] = parallel.RowwiseParallel(output_layouts=by_token)
    parallel.parallelize_module(model, mesh, plan)


def train_with_fsdp2(options):
    shape = QWEN if (is_qwen := options.model == "qwen") else LLAMA
    mesh = torch.distributed.init_device_mesh(
        "cuda", (int(os.environ["WORLD_SIZE"]) // options.split, options.split), mesh_dim_names=("data", "tensor")
    )
    with torch.device("meta"):
        head_norm = nn.RMSNorm if is_qwen and options.split == 1 else nn.Identity
        model = Decoder(shape, nn.RMSNorm if is_qwen else UnfusedNorm, head_norm)
    if options.split > 1:
        split_layers(model, mesh["tensor"])
    shard = partial(
        fsdp.fully_shard, mesh=mesh["data"], mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    )
    selective = {} if is_qwen else {"context_fn": keeping_attention_and_every_other_product}
    for index, layer in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(layer, preserve_rng_state=False, **selective)
        shard(model.layers[index], reshard_after_forward=not options.keep and (is_qwen or index < shape.layers - 1))
    if is_qwen:
        shard(model.embedding)
        shard([model.norm, model.head], reshard_after_forward=False)
    shard(model, reshard_after_forward=False).to_empty(device="cuda")
    size, dtype = (HEAD, torch.float32) if is_qwen else (HEAD // 2, torch.complex64)
    angles = torch.ones(1, shape.tokens, 1, size, dtype=dtype, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), **{"fused" if is_qwen else "foreach": True})
    for _ in range(3):
        tokens = torch.randint(shape.vocabulary, (options.batch, shape.tokens)).cuda()
        optimizer.zero_grad()
        with parallel.loss_parallel() if options.split > 1 else contextlib.nullcontext():
            scores = model(tokens, angles)
            loss = F.cross_entropy(scores.flatten(0, 1).float(), tokens.flatten())
            del scores
            loss.backward()
        optimizer.step()


class Encoder(nn.Module):
    """6.86 billion weights."""

    def __init__(self, width=4096, vocabulary=50257):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 32, 4 * width, **settings) for _ in range(32))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions(torch.arange(512, device=tokens.device))
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x)


def train_with_zero3(options):
    import deepspeed

    is_low = options.model == "encoder-bf16"
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": is_low, "bf16_optimizer_states": is_low},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e7, "stage3_param_persistence_threshold": 0},
        "torch_autocast": {"enabled": is_low, "dtype": "torch.bfloat16"},
    }
    model = Encoder()
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    for _ in range(3):
        tokens = torch.randint(50257, (1, 512), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=is_low):
            loss = F.cross_entropy(engine(tokens).flatten(0, 1), tokens.flatten())
        engine.backward(loss)
        engine.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=("llama", "qwen", "encoder", "encoder-bf16"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--split", type=int, default=1, help="ranks of tensor parallelism")
    parser.add_argument("--keep", action="store_true", help="keep weights gathered from forward to backward")
    options = parser.parse_args()
    if options.model in ("llama", "qwen"):  # as torchtitan's launch script does
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl")
    (train_with_zero3 if options.model.startswith("encoder") else train_with_fsdp2)(options)
