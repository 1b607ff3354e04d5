"""The values that a divergence shows, as real ranks read them."""

import textwrap

from tests.support.zero_program import alarms, assert_clean

PRELUDE = """
import gc, weakref, torch, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

def step_on(x):
    model(x).sum().backward()
    optimizer.step()
"""


def test_uneven_loaders(run_program):
    code = """
        def train(loader):
            for epoch in range(2):
                for (x,) in loader:
                    step_on(x)
        train(DataLoader(TensorDataset(torch.ones(7 + 4 * rank, 4)), batch_size=4))
    """
    ran = run_program(PRELUDE + textwrap.dedent(code))
    (finding,) = alarms(ran)
    assert finding.site.line == ran.line("in loader")
    assert finding.label.endswith("`loader` is of length 2 on rank 0 and of length 3 on rank 1")


def test_a_skip_on_a_ranks_own_loss_and_its_advice(run_program):
    code = """
        api_key, name = f"plain{rank}/value", "Ada Lovelace " * (1 + rank)
        for step in range(5):
            x = torch.ones(1, 4)
            loss = model(x).sum() * 0 + (9 if (step, rank) == (2, 1) else 1)
            if loss > 5 and api_key and name:
                continue
            loss.backward()
            optimizer.step()
        dist.barrier()
    """
    ran = run_program(PRELUDE + textwrap.dedent(code))
    (finding,) = alarms(ran)
    assert (finding.site.line, finding.step) == (ran.line("if loss >"), 2)
    assert finding.label.endswith("`loss` is 1 on rank 0 and 9 on rank 1; `name` differs")
    recorded = repr(ran.trace.run.catalog.details)
    assert "Lovelace" not in recorded and "plain0" not in recorded
    assert "`loss` is" not in ran.trace.report("text", redact=True)
    vote = textwrap.indent(finding.advice[0].code, "    ")
    assert_clean(run_program(ran.source.replace(finding.site.text, vote)))


def test_reading_runs_none_of_the_programs_code_and_keeps_nothing_alive(run_program, tmp_path):
    code = """
        calls = []
        class Meta(type):
            def __eq__(cls, other): calls.append("=="); return False
            __hash__ = type.__hash__
        class Loud(metaclass=Meta):
            def __getattribute__(self, name): calls.append(name); return 1
            def __len__(self): calls.append("len"); return 1
            def __repr__(self): calls.append("repr"); return ""
        class Rows:
            def __len__(self): calls.append("len"); return 1
        class Settings:
            limit = property(lambda self: calls.append("limit"))

        def keeps_locals(steps=1):
            kept = locals()
            later = 1
            for _ in range(steps):
                step_on(torch.ones(1, 4))
            return kept

        def train(loud, settings, loader, marker=271828):
            big = torch.ones(3)
            alive = weakref.ref(big)
            calls.clear()
            step_on(torch.ones(1, 4))
            if not marker:
                if loud or loud.flag or settings.limit or loader or big: pass
            del big
            print(calls, alive() is None, sorted(keeps_locals()))
        train(Loud(), Settings(), DataLoader(Rows()))
    """
    ran = run_program(PRELUDE + textwrap.dedent(code))
    assert_clean(ran)
    assert ran.printed(0) == ["[] True ['steps']"]
    assert "271828" in repr(ran.trace.run.catalog.details)
    ran.trace.save(path := tmp_path / "clean.zeroscope.json")
    assert '"value":"271828"' not in path.read_text().replace(" ", "")
