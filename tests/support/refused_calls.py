"""A program for two ranks: it makes the libraries raise each known error, and then follows each piece of advice.

A trial is called with 0 for the mistake, and with 1, 2, ... for its cures. Rank 0 writes what was raised as JSON.
"""

import argparse
import json
import os
import sys
import traceback

import accelerate
import deepspeed
import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DummyOptim, DummyScheduler
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import LambdaLR

TRIALS = []
X = torch.ones(2, 4)
MICRO = "train_micro_batch_size_per_gpu"
ADAM = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}


def trial(cures=1):
    return lambda function: TRIALS.append((function, cures))


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def adam(model):
    return torch.optim.AdamW(model.parameters())


def config(stage=2, zero=None, **more):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {MICRO: 2, "zero_optimization": {"stage": stage, **buckets, **(zero or {})}, **more}


def start(settings, model=None, **more):
    model = model or net()
    more = more if "optimizer" in settings else {"optimizer": adam(model), **more}
    return deepspeed.initialize(model=model, config=settings, **more)[0]


def step(engine):
    engine.backward(engine(X).sum())
    engine.step()


def mesh():
    return init_device_mesh("cpu", (2,))


@trial()
def no_process_group(cure):
    """It comes first, and its cure makes the group that the other trials use."""
    if cure:
        dist.init_process_group("gloo")
    dist.get_rank()


@trial()
def second_process_group(cure):
    if not (cure and dist.is_initialized()):
        dist.init_process_group("gloo")


@trial(2)
def batch_sizes_disagree(cure):
    total = [{"train_batch_size": 32}, {}, {"train_batch_size": 12}][cure]
    step(start(config(gradient_accumulation_steps=3, **total)))


@trial()
def no_batch_size(cure):
    step(start(config() if cure else {}))


@trial()
def batch_too_small(cure):
    step(start({MICRO if cure else "train_batch_size": 1, "gradient_accumulation_steps": 4}))


@trial()
def auto_batch_size(cure):
    step(start(config(**{MICRO: 2 if cure else "auto", "gradient_accumulation_steps": 1 if cure else "auto"})))


@trial()
def two_configurations(cure):
    step(start(config(), args=argparse.Namespace(deepspeed_config=None if cure else "ds.json")))


@trial()
def configuration_not_found(cure):
    path = os.path.abspath(f"ds{dist.get_rank()}.json")
    with open(path, "w") as file:
        json.dump(config(), file)
    step(start(path if cure else "configs/ds_zero2.json"))


@trial()
def unknown_setting(cure):
    step(start(config(zero={"overlap_comm" if cure else "overlap_com": False})))


@trial(3)
def stage_needs_optimizer(cure):
    if cure == 3:
        start(config(0), optimizer=None)(X)
        return
    step(start(config(optimizer=ADAM)) if cure == 2 else start(config(), **({} if cure else {"optimizer": None})))


@trial(2)
def engine_without_optimizer(cure):
    step(start(config(0, optimizer=ADAM)) if cure == 2 else start(config(0), **({} if cure else {"optimizer": None})))


@trial()
def untested_optimizer(cure):
    model = net()
    step(
        start(
            config(zero_allow_untested_optimizer=bool(cure)), model, optimizer=torch.optim.RMSprop(model.parameters())
        )
    )


@trial(2)
def offload_with_own_optimizer(cure):
    offload = {"offload_optimizer": {"device": "cpu"}}
    step(start(config(zero=offload if cure < 2 else {}, zero_force_ds_cpu_optimizer=cure != 1)))


@trial()
def empty_group_dropped(cure):
    model = net()
    groups = [{"params": list(model.parameters())}, {"params": [], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]] if cure else groups)
    step(start(config(), model, optimizer=optimizer, lr_scheduler=LambdaLR(optimizer, lambda _: 1)))


@trial()
def no_sync_under_zero(cure):
    engine = start(config(gradient_accumulation_steps=2))
    if not cure:
        with engine.no_sync():
            engine.backward(engine(X).sum())
    step(engine)
    step(engine)
    assert engine.global_steps == 1


@trial()
def loss_is_no_scalar(cure):
    engine = start(config())
    engine.backward(engine(X).mean() if cure else engine(X))


@trial(2)
def checkpoint_of_other_world(cure):
    """The checkpoint is made to be one of four ranks."""
    engine, folder = start(config()), f"checkpoint{cure}"
    step(engine)
    engine.save_checkpoint(folder, "last")
    if cure != 1 and dist.get_rank() == 0:
        path = f"{folder}/last/mp_rank_00_model_states.pt"
        torch.save({**torch.load(path, weights_only=False), "dp_world_size": 4}, path)
    dist.barrier()
    model = net()
    if cure == 2:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder, "last"))
        step(start(config(), model))
    else:
        start(config(), model).load_checkpoint(folder, "last")


@trial(2)
def ddp_with_nothing_to_train(cure):
    model = net().requires_grad_(cure == 2)
    (model if cure == 1 else DDP(model))(X)


@trial()
def ddp_with_lazy_weights(cure):
    model = nn.LazyLinear(4)
    if cure:
        model(X)
    DDP(model)(X).sum().backward()


@trial()
def container_given_to_fully_shard(cure):
    layers = nn.ModuleList(net())
    for module in layers.children() if cure else [layers]:
        fully_shard(module, mesh=mesh())
    layers[1](layers[0](X)).sum().backward()


@trial()
def scalar_weight(cure):
    model = nn.Linear(4, 4)
    model.scale = nn.Parameter(torch.tensor(1.0).reshape(1 if cure else ()))
    fully_shard(model, mesh=mesh())(X).sum().backward()


@trial()
def sharded_twice(cure):
    model = net()
    for module in (*model, model) if cure else (*model, *model.modules()):
        fully_shard(module, mesh=mesh())
    model(X).sum().backward()


@trial()
def root_not_called_first(cure):
    model = net()
    for module in (*model, model):
        fully_shard(module, mesh=mesh())
    if cure:
        with torch.no_grad():
            model(X)
    model[0](X)
    model(X).sum().backward()


@trial()
def fsdp1_root_not_called_first(cure):
    cpu = torch.device("cpu")
    model = FSDP(nn.Sequential(FSDP(nn.Linear(4, 4), device_id=cpu), nn.Linear(4, 4)), device_id=cpu)
    if cure:
        with torch.no_grad():
            model(X)
    model.module[0](X)
    model(X).sum().backward()


@trial()
def weights_still_on_meta(cure):
    with torch.device("meta"):
        model = nn.Linear(4, 4)
    fully_shard(model, mesh=mesh())
    if cure:
        model.to_empty(device="cpu").reset_parameters()
    model(X).sum().backward()


@trial()
def mesh_larger_than_world(cure):
    init_device_mesh("cpu", (dist.get_world_size() // 2 if cure else 2, 2))


@trial()
def tensor_parallel_on_whole_mesh(cure):
    whole = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(net(), whole["tp"] if cure else whole, {"0": ColwiseParallel()})


@trial()
def style_for_other_layer(cure):
    parallelize_module(nn.Sequential(net()), mesh(), {"0.0" if cure else "0": ColwiseParallel()})


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return adam(self)


class OwnBatches:
    def __iter__(self):
        yield [dist.get_rank()]

    def __len__(self):
        return 1


@trial()
def own_batch_sampler(cure):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, use_distributed_sampler=not cure, **quiet
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(X, batch_sampler=OwnBatches()))


def accelerator(settings):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config={"gradient_accumulation_steps": 1, **settings})
    return accelerate.Accelerator(deepspeed_plugin=plugin)


@trial(2)
def optimizer_in_code_and_file(cure):
    model = net()
    optimizer = DummyOptim(model.parameters()) if cure == 2 else adam(model)
    accelerator(config() if cure == 1 else config(optimizer=ADAM)).prepare(model, optimizer)


@trial(2)
def scheduler_in_code_and_file(cure):
    model = net()
    optimizer = adam(model)
    scheduler = DummyScheduler(optimizer) if cure == 2 else LambdaLR(optimizer, lambda _: 1)
    settings = config() if cure == 1 else config(scheduler={"type": "WarmupLR", "params": {}})
    accelerator(settings).prepare(model, optimizer, scheduler)


@trial(2)
def batch_size_unknown_to_prepare(cure):
    model, loaders = net(), [torch.utils.data.DataLoader(X, batch_size=1)] * (cure == 1)
    accelerator(config(**{MICRO: 2 if cure == 2 else "auto"})).prepare(model, adam(model), *loaders)


@trial(2)
def several_models_prepared(cure):
    student, teacher = net(), net()
    models = [[student, teacher], [student], [nn.ModuleList([student, teacher])]][cure]
    accelerator(config()).prepare(*models, adam(models[0]))


@trial(2)
def dispatched_batches_differ(cure):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.ones(4 if cure == 2 else length) for length in range(1, 5))

    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "false"
    settings = accelerate.DataLoaderConfiguration(dispatch_batches=False if cure == 1 else None)
    loader = torch.utils.data.DataLoader(Stream(), batch_size=1)
    prepared = accelerate.Accelerator(cpu=True, dataloader_config=settings).prepare(loader)
    if cure or dist.get_rank() == 0:  # It raises before it sends anything.
        list(prepared)


@trial()
def checkpoint_lacks_shards(cure):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine, names = start(config()), [f"shards{cure}-{dist.get_rank()}"]
    if cure:
        dist.broadcast_object_list(names)
    step(engine)
    engine.save_checkpoint(names[0])
    if dist.get_rank() == 0:
        get_fp32_state_dict_from_zero_checkpoint(names[0])


@trial()
def checkpoint_is_a_folder(cure):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    step(engine := start(config()))
    engine.save_checkpoint("folder.ckpt")
    net().load_state_dict((get_fp32_state_dict_from_zero_checkpoint if cure else torch.load)("folder.ckpt"))


@trial()
def file_not_yet_written(cure):
    if cure and dist.get_rank() == 1:
        torch.save(X, "late.pt")
    if cure:
        dist.barrier()
    if dist.get_rank() == 0:
        torch.load("late.pt" if cure else "never.pt")


@trial(2)
def trainer_disagrees_with_file(cure):
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=8, use_cpu=True)
    settings = HfTrainerDeepSpeedConfig(config(**{MICRO: [2, "auto", 8][cure]}))
    settings.trainer_config_process(arguments)
    settings.trainer_config_finalize(arguments, net(), 10)


def outcome(function, cure):
    try:
        function(cure)
    except Exception as error:
        walk = traceback.walk_tb(error.__traceback__)
        frames = [(frame.f_code.co_filename, line, frame.f_code.co_qualname) for frame, line in walk]
        return {"type": type(error).__name__, "message": str(error), "frames": frames}
    return None


if __name__ == "__main__":
    results = {function.__name__: [outcome(function, cure) for cure in range(cures + 1)] for function, cures in TRIALS}
    if dist.get_rank() == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(results, file)
    dist.barrier()
