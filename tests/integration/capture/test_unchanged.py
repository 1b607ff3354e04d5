"""Watching changes nothing: the same program under torchrun gives the same bits."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import fsdp1_programs
from tests.support.zero_program import assert_clean, program

BODY = """
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        def forward(self, x):
            return self.layer(x.unsqueeze(0))
    with partitioning():
        model = Encoder()
    initialize(model)
    seen = [train(3)]
    engine.eval()
    with torch.no_grad():
        seen.append(engine(x).tolist())
    weight = model.layer.linear1.weight
    seen += [repr(weight), repr(weight.data), type(weight).__name__, type(weight) == nn.Parameter, sorted(vars(weight))]
    seen += [type(nn.Parameter(weight.data)).__name__, type(weight)(torch.ones(1)).__class__ is nn.Parameter]
    with Gathered(model.parameters()):
        seen += [repr(weight), repr(weight.t()), type(copy.deepcopy(weight)) is nn.Parameter]
        seen.append(type(copy.deepcopy(weight.detach())) is torch.Tensor)
        if rank == 0:
            torch.save(model.state_dict(), os.path.join(os.path.dirname(__file__), "model.pt"))
            seen.append(len(pickle.dumps(model.state_dict()["layer.linear1.bias"])) > 128)
    engine.save_checkpoint(os.path.join(os.path.dirname(__file__), "checkpoint"), tag="last")
    seen.append(torch.rand(3).tolist())
    tell(seen)
"""
PLAIN = "import deepspeed\ndeepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
LOAD = """
import glob, sys, torch
sys.modules["zeroscope"] = None
weights = torch.load(sys.argv[1] + "/model.pt", weights_only=True)
assert {type(value) for value in weights.values()} == {torch.Tensor}
assert weights["layer.linear1.weight"].shape == (32, 16)
print(len([torch.load(path, weights_only=False) for path in glob.glob(sys.argv[1] + "/checkpoint/last/*.pt")]))
"""


@pytest.fixture(scope="module")
def watched(run_program):
    ran = run_program(program((3, BODY + "    print('folder', os.path.dirname(os.path.abspath(__file__)))")))
    return ran, Path(ran.printed(0)[-1].removeprefix("folder "))


def result_under_torchrun(text, folder):
    (folder / "train.py").write_text(text)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    plain = subprocess.run([*launcher, "--nproc-per-node", "2", "train.py"], cwd=folder, capture_output=True, text=True)
    results = [line for line in plain.stdout.splitlines() if line.startswith("result ")]
    assert len(results) == 1, plain.stderr[-3000:]
    return results[0]


def test_numbers_types_text_and_random_state_are_those_of_torchrun(watched, tmp_path):
    ran, _ = watched
    assert_clean(ran)
    assert result_under_torchrun(PLAIN + program((3, BODY)), tmp_path) in ran.printed(0)


FSDP1 = """
import hashlib, warnings
results = []
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for ORIGINALS in (True, False):
{settings}
        results.append(seen)
{on_shards}
        results += [seen, b"zeroscope" in open(f"shadow{{rank}}.pt", "rb").read()]
results.append([str(warning.message) for warning in warned if warning.category is not ResourceWarning])
if rank == 0:
    print("result", hashlib.sha256(repr(results).encode()).hexdigest())
dist.destroy_process_group()
"""


def test_fsdp1_gives_the_bits_and_warnings_of_torchrun(run_program, tmp_path):
    settings, on_shards = (
        textwrap.indent(part, "    ") for part in (fsdp1_programs.SETTINGS, fsdp1_programs.ON_SHARDS)
    )
    text = fsdp1_programs.program(FSDP1.format(settings=settings, on_shards=on_shards), originals=True)
    ran = run_program(text)
    assert_clean(ran)
    assert not ran.trace.verdict.unseen
    assert result_under_torchrun(text, tmp_path) in ran.printed(0)


def test_checkpoints_hold_nothing_of_zeroscope(watched):
    _, folder = watched
    loaded = subprocess.run([sys.executable, "-c", LOAD, str(folder)], capture_output=True, text=True)
    assert loaded.stdout.splitlines()[-1:] == ["4"], loaded.stderr
    assert not any(b"zeroscope." in path.read_bytes() for path in folder.rglob("*.pt"))
