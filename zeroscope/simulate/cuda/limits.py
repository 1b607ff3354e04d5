"""Tells an exception that comes of having no GPU from one that the program would raise anywhere."""

from __future__ import annotations

import re
import traceback

from zeroscope.simulate.cuda.state import NeedsGpu

_KERNELS = "a custom kernel"
_QUANTISED = "quantised weights"
_PACKAGES = {
    **dict.fromkeys(("triton", "xformers", "liger_kernel", "cupy", "pycuda", "apex", "flash_attn"), _KERNELS),
    **dict.fromkeys(("flash_attn_interface", "flashinfer", "mamba_ssm", "causal_conv1d", "unsloth"), _KERNELS),
    **dict.fromkeys(("transformer_engine", "fla", "deep_ep", "deep_gemm", "cut_cross_entropy"), _KERNELS),
    **dict.fromkeys(("bitsandbytes", "auto_gptq", "gptqmodel", "awq", "fbgemm_gpu", "exllamav2"), _QUANTISED),
    **dict.fromkeys(("vllm", "sglang", "tensorrt", "tensorrt_llm"), "an inference engine"),
    "pynvml": "NVIDIA's driver",
}
_REFUSALS = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|not linked with support for cuda|CUDA_HOME|"
    r"no attribute '_cuda_|dummy base class|Cannot access accelerator|not implemented on CPU backend|"
    r"0 active drivers|libcuda",
)
"""How torch, DeepSpeed and Triton say that there is no GPU."""
_NO_OPERATOR = re.compile(
    r"arguments from the 'CPU' backend|not implemented for '(Half|BFloat16|ComplexHalf|Float8)|\"histogram_cpu\" not|"
    r"Unsupported dtype (Half|BFloat16)|could not create a primitive|(does not|doesn't) support \w+ on CPU|"
    r"on CPU only supports|(is|are) not supported on (the )?CPU|only (supported|available) (on|for) (CUDA|GPU)",
)
"""How torch says that an operator, or a dtype of one, exists for GPUs only. Most have no integer form on either."""
_OF_THE_CPU = re.compile(r"mixed dtype \(CPU\)|on CPU does not|for CPU backend|(?i:\b(mkldnn|onednn|dnnl)\b)")
"""The CPU's kernels have rules of their own, which CUDA's need not share."""
_OF_GLOO = re.compile(
    r"with Gloo|in Gloo|(?i:gloo\)? does not support)|ProcessGroupGloo::\w+: (unsupported|does not support)|"
    r"^Invalid scalar type|Backend doesn.t support"
)
_MISSING = (ImportError, OSError, RuntimeError, AssertionError, NotImplementedError, AttributeError)


def _named(package: str) -> str:
    return f"{_PACKAGES[package]} (`{package}`)"


def missing_for(error: BaseException, emulating: bool = True) -> str:
    """What this machine lacks, such as "quantised weights (`bitsandbytes`)"; empty if that is not the cause.

    `emulating`: the program was shown a GPU, so `--emulate-cuda` has nothing to add.
    """
    if isinstance(error, NeedsGpu):
        return str(error)
    if emulating and isinstance(error, RuntimeError | ValueError | TypeError):
        if _OF_GLOO.search(str(error)):
            return "this use of NCCL or of a stream"
        if _OF_THE_CPU.search(str(error)):
            return "CUDA's form of this operator"
    if not isinstance(error, _MISSING):
        return ""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A library that misses a package often raises an error of its own, which names the package in its text alone.
    missed = re.findall(r"\w+", str(error).lower().replace("-", "_")) if isinstance(error, ImportError) else []
    for package in [name.partition(".")[0] for name in (*missed, *modules)]:
        if package in _PACKAGES:
            return _named(package)
    if any(name.startswith("transformers.quantizers") for name in modules):
        return _QUANTISED
    if isinstance(error, FileNotFoundError) and error.filename in ("nvidia-smi", "nvcc"):
        return f"NVIDIA's tools (`{error.filename}`)"
    builds = any(name.startswith(("torch.utils.cpp_extension", "deepspeed.ops")) for name in modules)
    if _REFUSALS.search(str(error)):
        return _KERNELS if builds else "this call into CUDA" if emulating else "a part of CUDA"
    if _NO_OPERATOR.search(str(error)):
        return _KERNELS if builds else "an operator that only CUDA has in this form"
    return ""
