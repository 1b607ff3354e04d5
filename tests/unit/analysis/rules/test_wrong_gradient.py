"""`wrong-gradient` goes by what the program loses."""

import pytest

from tests.support.builder import Job, library, line
from zeroscope.trace.catalog import System
from zeroscope.trace.events import EngineName, Gradient, GradientUse, Intent, Phase


def severities(job):
    return [(kind, severity) for kind, severity, *_ in job.found()]


@pytest.mark.parametrize(
    ("intent", "state", "severity"),
    [
        (Intent.EDIT, Gradient.MOVED, "error"),
        (Intent.MEASURE, Gradient.MOVED, "error"),
        (Intent.MEASURE, Gradient.CONSUMED, "warning"),
        (Intent.TEST, Gradient.MOVED, "note"),
        (Intent.AVERAGE, Gradient.MOVED, "note"),
    ],
)
def test_severity_follows_the_intent(intent, state, severity):
    job = Job()
    job.fact(GradientUse(intent, state), 10, "head.weight")
    assert job.found() == [("wrong-gradient", severity, ("head.weight",), (0, 1), 10)]


@pytest.mark.parametrize(
    ("limit", "used", "severity"), [(1.0, False, "note"), (1.0, True, "warning"), (0.5, False, "error")]
)
def test_clipping_that_the_engine_does_anyway_loses_only_the_norm(limit, used, severity):
    job = Job(engine=False)
    job.engine(EngineName.DEEPSPEED, 2, stage=3, config={"gradient_clipping": 1.0})
    use = GradientUse(Intent.CLIP, Gradient.MOVED, "clip_grad_norm_", limit=limit, result_used=used)
    job.fact(use, (10, library("clip_grad_norm_")), "head.weight")
    assert severities(job) == [("wrong-gradient", severity)]


@pytest.mark.parametrize(("function", "found"), [("log", []), ("other", [("wrong-gradient", "error")])])
def test_only_the_same_function_can_go_on_to_the_accessor(function, found):
    job = Job()
    job.fact(GradientUse(Intent.READ, Gradient.MOVED), line(10, "log"), "head.weight")
    job.fact(GradientUse(Intent.READ, Gradient.WHOLE, "safe_get_full_grad"), line(12, function), "head.weight")
    assert severities(job) == found


@pytest.mark.parametrize(("in_time", "found"), [(True, []), (False, [("wrong-gradient", "warning")])])
def test_pieces_may_be_added_up_before_the_next_forward(in_time, found):
    job = Job(System.FSDP2)
    job.fact(GradientUse(Intent.MEASURE, Gradient.PART, "item"), 10, "head.weight")
    if not in_time:
        job.phase(Phase.FORWARD)
    job.collective("all_reduce", 11, numel=1)
    assert severities(job) == found


@pytest.mark.parametrize(("at", "kinds"), [(10, ["wrong-gradient"]), (40, ["wrong-gradient", "crash"])])
def test_an_exception_is_its_consequence_only_beside_it(at, kinds):
    job = Job()
    job.fact(GradientUse(Intent.MEASURE, Gradient.MOVED), 10, "head.weight")
    job.raises("AttributeError", at)
    assert [kind for kind, _ in severities(job)] == kinds
