"""What capture records of a correct ZeRO-3 run."""

import json
import os
from importlib.metadata import version

import pytest

import zeroscope
from tests.support.misuses import OFFLOAD
from tests.support.zero_program import assert_clean, program
from zeroscope.trace.events import Call, Cause, Change, Collective, Engine, Kind, Memory, Phase, PhaseChange, State

BODY = """
    class Tied(Net):
        def __init__(self):
            super().__init__()
            self.twin = nn.Linear(32, 5, bias=False)
            self.extra = nn.Linear(5, 7)
        def forward(self, x):
            hidden = self.body(x)
            return F.linear(self.head(hidden) + self.twin(hidden), self.extra.weight, self.extra.bias)
    with partitioning():
        model, spare = Tied(), nn.Linear(2, 2)
    model.twin.weight = model.head.weight
    initialize(model)
    train(3)
    with Gathered(model.body.weight):
        pass
"""


@pytest.fixture(scope="module")
def run(run_program):
    ran = run_program(program((3, BODY), zero={**OFFLOAD, "stage3_param_persistence_threshold": 10}), ranks=3)
    assert_clean(ran)
    return ran.trace.run


def details(run, kind, rank=0):
    return [(event, event.detail) for event in run.events(run.rank(rank)) if isinstance(event.detail, kind)]


def test_weights_have_names_ties_shapes_and_settings(run):
    weights = {(run.catalog.models[weight.model].label, weight.name): weight for weight in run.catalog.parameters}
    head = weights["Tied", "head.weight"]
    assert (head.names, head.shape, head.dtype, head.shards) == (("head.weight", "twin.weight"), (5, 32), "float32", 3)
    assert [run.catalog.modules[owner].path for owner in head.owners] == ["head", "twin"]
    assert (head.offload, head.persistent, weights["Tied", "head.bias"].persistent) == ("cpu", False, True)
    assert weights["Tied", "twin.weight"].replaced and not head.replaced
    assert weights["Linear", "weight"].shape == (2, 2)  # a model that no engine has


def test_shards_cover_a_weight_with_padding_at_the_end(run):
    number = [weight.name for weight in run.catalog.parameters].index("head.weight")
    shards = [next(shard for shard in rank.shards if shard.parameter == number) for rank in run.ranks]
    assert [(shard.start, shard.stop, shard.padding) for shard in shards] == [(0, 54, 0), (54, 108, 0), (108, 160, 2)]


def test_each_cause_of_a_change_is_told_apart(run):
    changes = {(change.state, change.cause) for _, change in details(run, Change)}
    gathering = (Cause.FORWARD, Cause.BACKWARD, Cause.PREFETCH, Cause.CONTEXT, Cause.EXTERNAL, Cause.STEP)
    assert {(State.GATHERED, cause) for cause in gathering} <= changes
    assert {
        (State.IN_FLIGHT, Cause.PREFETCH),
        (State.PARTITIONED, Cause.ZERO_INIT),
        (State.PARTITIONED, Cause.STEP),
    } <= changes


def test_calls_have_shapes_and_steps_have_phases(run):
    body = [
        (event.kind, call) for event, call in details(run, Call) if run.catalog.module_name(event.subject) == "body"
    ]
    assert body[:3] == [
        (Kind.ENTER, Call(((4, 16),))),
        (Kind.EXIT, Call(((4, 32),))),
        (Kind.ENTER, Call(backward=True)),
    ]
    phases = [
        (event.subject, change.phase) for event, change in details(run, PhaseChange) if change.phase != Phase.BETWEEN
    ]
    assert phases == [(step, phase) for step in range(3) for phase in (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)]


def test_each_gather_names_the_weights_that_it_carries(run):
    gathers = [
        detail
        for event, detail in details(run, Collective)
        if detail.purpose == "weights" and detail.operation == "all_gather"
    ]
    assert gathers
    for gather in gathers:
        assert gather.numel == sum(-(-run.catalog.parameters[weight].numel // 3) for weight in gather.parameters)


def test_the_effective_configuration_versions_and_memory(run):
    ((_, engine),) = details(run, Engine)
    zero = json.loads(engine.config)["zero_optimization"]
    assert (engine.stage, zero["stage3_param_persistence_threshold"], zero["stage3_max_reuse_distance"]) == (
        3,
        10,
        10**9,
    )
    assert {"python", "torch", "deepspeed", "zeroscope"} <= dict(run.about.versions).keys()
    models = run.catalog.models
    weights = [
        weight for weight in run.catalog.parameters if models[weight.model].label == "Tied" and not weight.replaced
    ]
    # Its own shard of each, and all three shards, with their padding, of a persistent weight.
    elements = sum(-(-weight.numel // 3) * (1 + 3 * weight.persistent) for weight in weights)
    assert details(run, Memory)[0][1].parameters == 4 * elements


def test_backward_on_another_thread_keeps_its_findings(run_program):
    """On a GPU, autograd runs backward on threads of its own."""
    code = """
        initialize(Net())
        loss = engine(x).sum()
        loss.register_hook(lambda grad: print(model.body.weight.detach().sum()))  # the fault
        thread = threading.Thread(target=engine.backward, args=(loss,))
        thread.start()
        thread.join()
        engine.step()
        train()
    """
    ran = run_program(program((3, code)))
    assert [(finding.kind, finding.site.line) for finding in ran.trace.findings] == [
        ("unguarded-read", ran.line("the fault"))
    ]


def test_a_forked_data_loader_writes_nothing_to_the_stream(run_program):
    code = """
        initialize(Net())
        encoder = nn.Linear(16, 16)
        encode = lambda rows: encoder(rows[0]).detach()
        for batch in torch.utils.data.DataLoader(list(x), 2, num_workers=1, collate_fn=encode):
            train()
    """
    ran = run_program(program((3, code)))
    assert_clean(ran)
    assert [model.label for model in ran.trace.run.catalog.models] == ["Net"]


def test_a_missing_private_name_is_an_error_that_names_the_version(tmp_path):
    import types

    from zeroscope.patching.patches import Patches, UnsupportedVersion

    with pytest.raises(
        UnsupportedVersion, match=rf"cannot watch zeroscope {zeroscope.__version__}: it has no zeroscope\.old\.hook"
    ):
        Patches().wrap(types.ModuleType("zeroscope.old"), "hook", lambda original: original)


@pytest.fixture
def before_capture(monkeypatch, tmp_path):
    """Takes code that each rank of a cold run is to run as Python starts."""

    def arrange(code):
        in_ranks = f"import sys\nif sys.argv[1:2] == ['worker.main']:\n    exec({code!r})\n"
        (tmp_path / "sitecustomize.py").write_text(in_ranks)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return arrange


def test_a_deepspeed_that_lacks_a_private_name_fails_the_run_and_is_named(run_program, before_capture):
    removal = "import deepspeed\ndel deepspeed.DeepSpeedEngine._take_model_step\n"
    before_capture(removal)
    with pytest.raises(zeroscope.LaunchError, match=rf"deepspeed {version('deepspeed')}: .*\._take_model_step"):
        run_program("import deepspeed", ranks=1, cold=True)


def test_a_deepspeed_whose_bf16_optimizer_has_no_zero_grad_is_watched(run_program, before_capture):
    removal = "from deepspeed.runtime.bf16_optimizer import BF16_Optimizer\ndel BF16_Optimizer.zero_grad\n"
    before_capture(removal)
    ran = run_program(f"{removal.splitlines()[0]}\nprint(hasattr(BF16_Optimizer, 'zero_grad'))", ranks=1, cold=True)
    assert "False" in ran.output and not ran.trace.verdict.failed


@pytest.mark.parametrize(("minor", "missed"), [(16, False), (99, True)])
def test_a_function_is_missed_only_in_a_release_that_should_have_it(run_program, before_capture, minor, missed):
    removal = f"""
import deepspeed
from deepspeed.runtime.zero import parameter_offload, stage3
deepspeed.__version_minor__ = {minor}
del parameter_offload.DeepSpeedZeRoOffload.release_backward_leftovers, stage3.count_used_parameters_in_backward
"""
    before_capture(removal)
    report = str(run_program("import deepspeed", ranks=1, cold=True).trace)
    assert ("release_backward_leftovers" in report, "count_used_parameters_in_backward" in report) == (missed, missed)


def test_a_name_that_capture_can_do_without_is_not_seen_when_it_is_missing(run_program, before_capture):
    removal = "import torch\ndel torch.distributed.ProcessGroup.gather\n"
    before_capture(removal)
    unseen = run_program("import torch", ranks=1, cold=True).trace.verdict.unseen
    assert f"Not seen: some calls of `gather`, as torch {version('torch')} has no" in unseen[-1]
