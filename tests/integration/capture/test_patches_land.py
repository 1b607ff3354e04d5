"""Every patch finds its name in the installed releases, or `patching/releases.py` declares that it cannot."""

import pytest

from zeroscope.trace.events import Blind

PROGRAM = """
    import importlib, importlib.util, sys
    import deepspeed, torch, transformers
    from zeroscope.patching.imports import IMPORT_HOOK
    from zeroscope.patching.misses import MISSES
    from zeroscope.patching.releases import is_declared_absent

    # Some stand-ins are made only for a program that has lines like these.
    if (ones := torch.ones(2, device="cuda")).is_cuda:
        ones.cpu()
    torch.nn.Linear(2, 2).cuda()(ones)  # for the twin to compare
    tried = set()
    while awaited := sorted(set(IMPORT_HOOK.awaited()) - tried):
        tried.add(name := awaited[0])
        if importlib.util.find_spec(name.partition(".")[0]):
            try:
                importlib.import_module(name)
            except ImportError as error:
                if not is_declared_absent(name):
                    print("miss: module", name, error)
    for miss in MISSES.recorded:
        print("miss:", miss.reason)
    print("imported", "torch.distributed.fsdp" in sys.modules)
"""


@pytest.mark.parametrize("options", [{"dry": True}, {"verify": True, "emulate_cuda": True}], ids=["dry", "verify"])
def test_every_patch_lands(run_program, options):
    ran = run_program(PROGRAM, ranks=1, **options)
    assert "imported True" in ran.output, ran.trace.report("text")
    assert [line for line in ran.printed(0) if line.startswith("miss:")] == []
    assert [detail.what for detail in ran.trace.run.catalog.details if isinstance(detail, Blind) and detail.gap] == []
    if "verify" in options:  # The twin's own misses and faults are told only here.
        assert ran.trace.verification.outcome == "equal", ran.trace.verification
