"""What CUDA or NCCL would refuse: the refusal that ended each rank, and its words."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.formatting import shape_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import GpuRule, Holder, Kind, Refusal
from zeroscope.trace.verdict import Advice

ABOUT_PLACES = (
    GpuRule.ONE_DEVICE, GpuRule.ONE_GPU, GpuRule.NUMPY, GpuRule.COLLECTIVE_ON_GPU, GpuRule.WEIGHTS_ON_GPU,
    GpuRule.OWN_GPU,
)  # fmt: skip
_SET_DEVICE = Advice(
    "Give each rank its own GPU, before anything is put on one:", 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
)
_MOVE_MODEL = Advice("Move the model to the GPU before you wrap it, build its optimizer or call it:", "model.cuda()")
_BATCH = """operations = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
for work in dist.batch_isend_irecv(operations):
    work.wait()"""
_WORDS = {
    GpuRule.ONE_DEVICE: (
        "{tensor} is on the host, and `{operator}` needs it on the GPU",
        "CUDA computes only with tensors on one device, but for scalars and indices",
    ),
    GpuRule.ONE_GPU: (
        "{tensor} is on {device}, and `{operator}` needs it on {other}",
        "CUDA computes only with tensors on one GPU, and `cuda` with no number is the current one: 0 at the start",
    ),
    GpuRule.NUMPY: ("{tensor} is on the GPU, where NumPy cannot read it", "NumPy reads only the host's memory"),
    GpuRule.COLLECTIVE_ON_GPU: (
        "{tensor} is on the host, and NCCL's `{operator}` needs it on the GPU",
        "a group with the `nccl` backend has no way to send a tensor from the host",
    ),
    GpuRule.HOST_BACKEND: (
        "`{operator}` needs a backend for the host, and the process group has only NCCL",
        "the thread that saves exchanges its plans through the host",
    ),
    GpuRule.WEIGHTS_ON_GPU: (
        "the weights are on the host, and `{operator}` needs them on the GPU",
        "it works only on weights that are on a GPU, and does not move them",
    ),
    GpuRule.OWN_GPU: (
        "two ranks use {device}",
        "NCCL refuses two ranks on one GPU, and `cuda` with no number is GPU 0 until `set_device` is called",
    ),
    GpuRule.CONTIGUOUS: (
        "NCCL's `{operator}` refuses {tensor}, which is not contiguous",
        "NCCL sends one stretch of memory, and a column, a transpose or a slice with a step is not one",
    ),
    GpuRule.BATCHED: (
        "two ranks that each call `{operator}` first deadlock on NCCL",
        "between two ranks NCCL runs sends and receives one at a time, so each rank's second call never starts",
    ),
    GpuRule.AUTOCAST: (
        "CUDA's autocast refuses `{operator}`",
        "its gradient can be too large for 16 bits",
    ),
    GpuRule.ATTENTION_KERNEL: (
        "none of the attention kernels that are allowed takes these inputs",
        "flash attention takes no mask and only 16-bit inputs, and the efficient kernel no grouped queries",
    ),
}


class Refusals:
    """A program may catch a refusal. Only one that its last exception repeats is kept."""

    def __init__(self, context: Context) -> None:
        self.fatal: dict[int, Refusal] = {}
        if (run := context.run) is None:
            return
        for rank, (_, raised) in context.raised.items():
            for event in run.events(run.rank(rank), run.rank(rank).positions(Kind.FACT)):
                refusal = event.detail
                if isinstance(refusal, Refusal) and refusal.rule in _WORDS and refusal.message[:200] in raised.message:
                    self.fatal[rank] = refusal


def _move_it(refusal: Refusal) -> Advice:
    if refusal.holder is Holder.ATTRIBUTE:
        name = refusal.name.rpartition(".")[2]
        return Advice(
            "Moving a model leaves its plain attributes behind. Make this one a buffer, in place of the assignment:",
            f'self.register_buffer("{name}", tensor, persistent=False)',
        )
    if refusal.holder in (Holder.WEIGHT, Holder.BUFFER):
        return Advice(
            "Move its module to the GPU after you add it to the model, or move the whole model:", "model.cuda()"
        )
    code = f"{refusal.name} = {refusal.name}.cuda()" if refusal.name else ""
    return Advice(
        "Make it on the GPU with `device=`, or move it there. A move returns a new tensor, so keep that.", code
    )


def _advice(refusal: Refusal) -> Advice:
    name = refusal.name if refusal.holder is Holder.VARIABLE else "tensor"
    match refusal.rule:
        case GpuRule.ONE_GPU | GpuRule.OWN_GPU:
            return _SET_DEVICE
        case GpuRule.NUMPY:
            return Advice("Copy it to the host first:", f"{name}.detach().cpu().numpy()")
        case GpuRule.WEIGHTS_ON_GPU:
            return _MOVE_MODEL
        case GpuRule.COLLECTIVE_ON_GPU if refusal.operator == "DistributedDataParallel":
            return _MOVE_MODEL
        case GpuRule.HOST_BACKEND:
            return Advice("Give the group both backends:", 'dist.init_process_group("cpu:gloo,cuda:nccl")')
        case GpuRule.CONTIGUOUS:
            text = "Pass a contiguous copy. If the collective writes to it, read the result from that copy:"
            return Advice(text, f"{name} = {name}.contiguous()")
        case GpuRule.BATCHED:
            return Advice("Start both in one batch:", _BATCH)
        case GpuRule.AUTOCAST:
            return Advice(
                "Drop the sigmoid, and pass the logits:", "F.binary_cross_entropy_with_logits(logits, target)"
            )
        case GpuRule.ATTENTION_KERNEL:
            return Advice("Allow more kernels in `sdpa_kernel`. `SDPBackend.MATH` takes all inputs, with more memory.")
    return _move_it(refusal)


def wording(refusal: Refusal) -> tuple[str, str, Why, list[Advice]]:
    """The title, the label of the line, the reason and the advice."""
    title, rule = _WORDS[refusal.rule]
    tensor = f"`{refusal.name}`" if refusal.name else f"a tensor of shape {shape_text(refusal.shape)}"
    title = title.format(tensor=tensor, operator=refusal.operator, device=refusal.device, other=refusal.other_device)
    label = "raises on a GPU" if refusal.rule is not GpuRule.BATCHED else "never returns on a GPU"
    return title, label, because(FindingCause.BREAKS_GPU_RULE, rule=rule), [_advice(refusal)]
