"""How to divide and to shuffle data, in the terms of the library that made the loader."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.trace.events import Epoch
from zeroscope.trace.verdict import Advice, Place

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def _is_from(context: Context, stack: int, *packages: str) -> bool:
    return any(frame.is_in(*packages) for frame in context.frames(stack))


def _uses(context: Context, package: str) -> bool:
    """The package's code wrapped a model."""
    return any(_is_from(context, event.stack, package) for event, _ in context.engines)


def places_of(context: Context, epoch: Epoch, loop: int, site: int) -> tuple[Place, ...]:
    """The lines of the sampler, the loader and the loop, without the one that the finding stands at."""
    sampler = "sampler" if epoch.splits else "loader"
    lines = {context.line(site): Place("", "")}
    for label, text, stack in (
        (sampler, "made", epoch.sampler_stack),
        ("loader", "prepared" if _is_from(context, epoch.loader_stack, "accelerate") else "made", epoch.loader_stack),
        ("loop", "over the loader", loop),
    ):
        if stack >= 0:
            lines.setdefault(context.line(stack), Place(label, text, context.site(stack)))
    return tuple(lines.values())[1:]


def sampler_call(has_teams: bool) -> str:
    """Ranks that share a batch count as one."""
    if has_teams:
        return 'DistributedSampler(dataset, num_replicas=mesh["dp"].size(), rank=mesh["dp"].get_local_rank())'
    return "DistributedSampler(dataset)"


def divide(context: Context, epoch: Epoch, loop: int, has_teams: bool) -> tuple[Advice, ...]:
    if epoch.source.size < 0:
        return (
            Advice(
                "In `__iter__`, keep only the samples of this rank and this worker:",
                "worker = torch.utils.data.get_worker_info()\n"
                "workers, index = (worker.num_workers, worker.id) if worker else (1, 0)\n"
                "yield from itertools.islice(samples, rank * workers + index, None, world_size * workers)",
            ),
            Advice("For a stream of the library `datasets`:", "split_dataset_by_node(dataset, rank, world_size)"),
        )
    if _is_from(context, loop, *_LIGHTNING):
        return (
            Advice(
                "Let Lightning add the sampler: leave `use_distributed_sampler` on, or under Fabric call "
                "`fabric.setup_dataloaders(loader)`. Or give the loader a `DistributedSampler` yourself."
            ),
        )
    if _uses(context, "accelerate") and not _is_from(context, epoch.loader_stack, "accelerate"):
        if _is_from(context, loop, "transformers"):
            text = "In `get_train_dataloader`, return the loader that accelerate has divided:"
            return (Advice(text, "return self.accelerator.prepare(loader)"),)
        return (Advice("Loop over the loader that accelerate has divided:", "loader = accelerator.prepare(loader)"),)
    if epoch.replacement:
        generator = "generator=torch.Generator().manual_seed(seed + rank)"
        return (Advice("Give the sampler a generator with another seed on each data-parallel rank:", generator),)
    if _is_from(context, epoch.loader_stack, "deepspeed"):
        return (Advice("Give `deepspeed_io` no `data_sampler`, or a `DistributedSampler`."),)
    return (
        Advice(
            "Give the loader a sampler that takes this rank's part, in place of `shuffle=True`, and call "
            "`sampler.set_epoch(epoch)` before each epoch:",
            f"sampler = {sampler_call(has_teams)}\nloader = DataLoader(dataset, batch_size, sampler=sampler)",
        ),
    )


def set_epoch(context: Context, epoch: Epoch) -> tuple[Advice, ...]:
    if _is_from(context, epoch.sampler_stack, "deepspeed"):
        text = "The loader that `deepspeed.initialize` returns never does so itself. Before each pass over it, call:"
        return (Advice(text, "loader.data_sampler.set_epoch(epoch)"),)
    return (Advice("Before each pass over the loader, call:", "sampler.set_epoch(epoch)"),)


def seed_by_rank(context: Context, has_teams: bool) -> tuple[Advice, ...]:
    text = "Once the model is built and the data are divided, give each data-parallel rank its own seed:"
    if has_teams:
        return (Advice(text, 'torch.manual_seed(seed + mesh["dp"].get_local_rank())'),)
    if any(_uses(context, package) for package in _LIGHTNING):
        text = "Give each rank its own seed once the model is built, as in `on_fit_start`:"
        first = Advice(text, "torch.manual_seed(seed + self.global_rank)")
    elif _uses(context, "transformers"):
        text = "The Trainer gives all ranks one seed. Draw from a generator that you make once on each rank:"
        return (Advice(text, "generator = torch.Generator(args.device).manual_seed(args.seed + args.process_index)"),)
    elif _uses(context, "accelerate"):
        first = Advice(text, "accelerate.utils.set_seed(seed, device_specific=True)")
    else:
        first = Advice(text, "torch.manual_seed(seed + torch.distributed.get_rank())")
    return first, Advice("If the draw takes a `generator`, add the rank to that generator's seed.")
