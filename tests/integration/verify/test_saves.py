"""What the ranks' files hold together is compared with what the unsharded run saves, in whatever format."""

import pytest

from tests.support.twin_programs import TORCH, assert_equal, assert_mismatch, verified
from tests.support.zero_program import assert_clean

FSDP2 = (
    TORCH
    + """
import json, pickle
import numpy as np
import safetensors.numpy, safetensors.torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

model = fully_shard(Block(), mesh=mesh)
train(model, own)
state = model.state_dict()
local = {name: value.to_local() if isinstance(value, DTensor) else value for name, value in state.items()}
arrays = {name: value.numpy() for name, value in local.items()}
"""
)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "save",
    [
        "dcp.save(local, checkpoint_id='out')",
        "if rank == 0: np.savez('out', **arrays)",
        pytest.param("if rank == 0: torch.save(local, 'out')", marks=slow),
        pytest.param("torch.save({'model': arrays}, 'out')", marks=slow),
        pytest.param("dcp.async_save(local, checkpoint_id='out').result()", marks=slow),
        pytest.param("dcp.save({'model': local}, storage_writer=dcp.FileSystemWriter('out'))", marks=slow),
        pytest.param("if rank == 1: np.savez_compressed('out.npz', *arrays.values())", marks=slow),
        pytest.param("if rank == 0: np.save('out', arrays['up.weight'])", marks=slow),
        pytest.param("if rank == 0: safetensors.torch.save_file(local, 'out')", marks=slow),
        pytest.param("if rank == 0: safetensors.numpy.save_file(arrays, 'out')", marks=slow),
        pytest.param("if rank == 0: pickle.dump(arrays, open('out', 'wb'))", marks=slow),
    ],
)
def test_half_of_each_weight_is_a_finding(run_program, save):
    first = assert_mismatch(run_program(FSDP2 + save, verify=True), "saved")
    assert first.file.startswith("out") and first.sharded == "incomplete, with 384 of its 768 values"


def test_whole_checkpoints_are_compared(run_program):
    saves = """
dcp.save({"model": model}, checkpoint_id="first")
dcp.async_save(state, checkpoint_id="second").result()
torch.save(local, f"shard-{rank}.pt")
for name, array in arrays.items():
    np.save(f"{name}-{rank}", array)
whole = {name: value.full_tensor() for name, value in state.items()}
if rank == 0:
    safetensors.torch.save_file(whole, "whole")
"""
    summary = assert_equal(run_program(FSDP2 + saves, 3, verify=True))
    assert f"{4 * (4 * 3 + 1)} saved tensors" in summary and "Not compared" not in summary


def test_a_format_that_cannot_be_read_is_never_called_equal_if_it_may_hold_a_shard(run_program):
    ran = run_program(FSDP2 + "if rank == 0: arrays['up.weight'].tofile('out.bin')", verify=True)
    told = ran.trace.verification
    assert told.outcome == "inconclusive" and "out.bin has 1.54 kB, and unsharded 3.07 kB" in told.summary
    assert_clean(ran)


@slow
def test_a_distributed_checkpoint_with_other_values(run_program):
    save = "state['up.bias'] = state['up.bias'] * isinstance(state['up.bias'], DTensor)\n"
    save += "dcp.save(state, checkpoint_id='out')"
    assert assert_mismatch(run_program(FSDP2 + save, verify=True), "saved").name == "up.bias"


@slow
def test_the_sharded_state_dict_of_fsdp1(run_program):
    code = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict
model = FullyShardedDataParallel(Block(), device_id=torch.device("cpu"))
train(model, own)
dcp.save(get_model_state_dict(model), checkpoint_id="out")
"""
    assert "8 saved tensors" in assert_equal(run_program(TORCH + code, verify=True))


def test_a_zero_checkpoint_lacks_a_write_that_its_master_copy_never_got(run_program):
    code = """
        initialize(Net())
        train()
        engine.save_checkpoint("right")
        with Gathered(model.head.bias, modifier_rank=0):
            model.head.bias.data.fill_(3)
        engine.save_checkpoint("stale", tag="last")
        """
    first = verified(run_program, code, extra={"bf16": {"enabled": True}}).trace.verification.first
    assert (first.quantity, first.name, first.file) == ("saved", "head.bias", "last")
