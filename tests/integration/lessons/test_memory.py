"""`Memory` facts under the DeepSpeed optimizers that lesson 2 does not reach, in bytes for each parameter."""

import pytest

from zeroscope.trace.events import Memory

LAYERS, LAYER = 4, 16 * 16
PROGRAM = """
    import deepspeed, torch

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(4)))
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, **SETTINGS}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    dtype = next(model.parameters()).dtype
    for _ in range(4 * engine.gradient_accumulation_steps()):
        engine.backward(engine(torch.randn(2, 16, dtype=dtype, device=engine.device)).sum())
        engine.step()
"""
BF16 = {"bf16": {"enabled": True}}


def zero(stage, **more):
    settings = {"reduce_bucket_size": LAYER, "stage3_param_persistence_threshold": 0}
    return {"zero_optimization": {"stage": stage, **settings, **more}}


# On two ranks, the last of which ends backward with a layer that is not its own in the bucket.
CASES = {
    "fp32 has no master copy": (zero(0), (4, 4, 0, 8, 0)),
    "an fp32 share of stage 3 is its own master copy": (zero(3), (2, 2 + 1, 0, 4, 1)),
    "stage 1 holds every gradient until the reduction": ({**BF16, **zero(1)}, (2, 2, 2, 4, 0.5)),
    "stage 1 can add gradients up in fp32": (
        {**BF16, **zero(1), "data_types": {"grad_accum_dtype": "fp32"}},
        (2, 2 + 4, 2, 4, 0),
    ),
    "overlap takes a second bucket": ({**BF16, **zero(2, overlap_comm=True)}, (2, 1 + 0.5, 2, 4, 1)),
    "offload keeps an fp32 gradient beside the master copy": (
        {**BF16, **zero(3, offload_optimizer={"device": "cpu"}), "zero_force_ds_cpu_optimizer": False},
        (1, 1 + 0.5 + 2, 2, 4, 0.5),
    ),
    "accumulation reuses the shares": ({**BF16, **zero(3), "gradient_accumulation_steps": 2}, (1, 1 + 0.5, 2, 4, 0.5)),
}


@pytest.mark.parametrize(("settings", "expected"), CASES.values(), ids=CASES)
def test_bytes_for_each_parameter(run_program, settings, expected):
    trace = run_program(PROGRAM.replace("SETTINGS", repr(settings)), device="cpu").trace
    assert not trace.verdict.failed, trace
    facts = [event.detail for event in trace.events if event.rank == 1 and isinstance(event.detail, Memory)]
    assert len(facts) == 3
    last = facts[-1]
    sizes = last.parameters, last.gradients, last.master, last.optimizer, last.buffers
    assert tuple(size / (LAYERS * LAYER) for size in sizes) == expected
