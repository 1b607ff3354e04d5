"""The short cuts inside DeepSpeed's own functions hide nothing and change nothing."""

import pytest
from msgspec import structs

from tests.support.misuses import MISUSES
from tests.support.zero_program import alarms, assert_clean, program, results
from zeroscope.trace.events import Kind

INSIDE_A_HOOK = """
    initialize(Net())
    train(2)
    coordinator = type(engine.optimizer.parameter_offload.param_coordinator)
    release = coordinator.release_sub_module
    def release_and_meddle(self, module, *args, **kwargs):
        release(self, module, *args, **kwargs)
        if module is model.body:
            meddle()
    coordinator.release_sub_module = release_and_meddle
"""
RELEASING = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}


def test_another_thread_is_seen_while_a_hook_runs(run_program):
    body = """
    weight = model.body.weight
    def log():
        weight.sum()
    def meddle():
        thread = threading.Thread(target=log)
        thread.start(), thread.join()
    engine(x)
    """
    ran = run_program(program((3, INSIDE_A_HOOK + body), zero=RELEASING))
    (found,) = alarms(ran)
    assert (found.kind, found.parameters) == ("unguarded-read", ("body.weight",))
    assert found.site.line == ran.line("weight.sum()")


def test_a_hook_that_raises_leaves_the_weights_watched(run_program):
    body = """
    weight = model.body.weight
    def meddle():
        raise ValueError
    try:
        engine(x)
    except ValueError:
        pass
    size = weight.numel()
    size = size or weight.ds_numel
    weight.sum()
    """
    ran = run_program(program((3, INSIDE_A_HOOK + body), zero=RELEASING))
    assert [(finding.kind, finding.site.line) for finding in alarms(ran)] == [
        ("unguarded-read", ran.line("weight.sum()"))
    ]


def test_a_weight_with_its_own_torch_function_still_gets_deepspeeds_calls(run_program):
    body = """
    seen = set()
    class Spy(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.add(function.__name__)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
    net = Net()
    net.body.weight = Spy(net.body.weight.data)
    initialize(net)
    train()
    seen.clear()
    with torch.no_grad():
        engine(x)
    tell("__set__" in seen)  # the hooks' `weight.data = ...`
    """
    ran = run_program(program((3, body), zero=RELEASING))
    assert_clean(ran)
    assert results(ran) == [True]


def test_a_slot_that_is_set_behind_the_modules_back_is_found_after_steady_steps(run_program):
    body = """
    initialize(Net())
    train(3)
    model.head._parameters["bias"] = nn.Parameter(torch.zeros(5))
    engine.step()
    """
    ran = run_program(program((3, body)))
    assert ("replaced-parameter", ("head.bias",)) in [(finding.kind, finding.parameters) for finding in alarms(ran)]


THE_LONG_WAY = "zeroscope.capture.uses.use_recorder.UseRecorder.guarded_weights.__code__ = (lambda *_: None).__code__"


@pytest.mark.parametrize("name", ["gather with no modifier", "side loss stored on a module", "custom function"])
def test_the_short_way_for_guarded_reads_records_what_the_long_way_does(run_program, name):
    """`guarded_weights` repeats a part of `identify` and `matters`, and has to be changed with them."""

    def recorded(first_line):
        trace = run_program(program((3, first_line), (3, MISUSES[name].wrong))).trace
        return [
            (event.subject, structs.replace(event.detail, gathered_stack=-1, released_stack=-1, origin_stack=-1))
            for event in trace.events
            if event.rank == 0 and event.kind is Kind.USE
        ]

    assert recorded("pass") == recorded(THE_LONG_WAY) != []
