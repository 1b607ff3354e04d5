"""On real ranks, the notes on size and speed appear, and their advice makes them go."""

import textwrap

import pytest

from tests.support.zero_program import assert_clean, program

DEEP = """
class Deep(nn.Sequential):
    def generate(self, x):
        with torch.no_grad():
            for _ in range(6):
                x = self(x)

model = Deep(nn.Linear(16, 200), *(nn.Linear(200, 200) for _ in range(4)), nn.Linear(200, 16))
"""
FRUGAL = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
FSDP2 = "from torch.distributed.fsdp import fully_shard\nfor unit in (*model, model):\n    fully_shard(unit)\n"


def test_a_resident_model(run_program):
    code = f"{DEEP}initialize(model)\ntrain(3)"
    [note] = run_program(program((3, code))).trace.findings
    assert note.severity == "note" and note.title.endswith(
        "gathered at once, because `stage3_max_reuse_distance` and `stage3_prefetch_bucket_size` are large for this "
        "model"
    )
    assert not run_program(program((3, code), zero=eval(f"{{{note.advice[0].code}}}"))).trace.findings


@pytest.mark.parametrize("shard", ["initialize(model)\n", FSDP2], ids=["ZeRO-3", "FSDP2"])
def test_generate(run_program, shard):
    ran = run_program(program((3, f"{DEEP}{shard}model.generate(x)"), zero=FRUGAL))
    [note] = ran.trace.findings
    assert (note.kind, note.severity) == ("needless-gather", "note") and "6 times" in note.title
    advised = textwrap.dedent(note.advice[0].code).replace("...", "x")
    advised += "" if "generate" in advised else "\nmodel.generate(x)"
    mended = run_program(program((3, DEEP + shard + advised), zero=FRUGAL))
    assert_clean(mended)
    assert not mended.trace.findings and 2 * gathers(mended) < gathers(ran)


def gathers(ran):
    return sum("all_gather" in getattr(event.detail, "operation", "") for event in ran.trace.events)
