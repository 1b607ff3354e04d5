"""The edit that each shape of code gets, or why it gets none. The faults are built, so no process runs."""

import re
import textwrap

import pytest
from msgspec import structs

from tests.support.builder import Job
from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.fault import faults_of
from zeroscope.fixing.fixes.registry import edits_for
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Access, EngineName, Gradient, GradientUse, Intent
from zeroscope.trace.run import Ending

GATHER = "with deepspeed.zero.GatheredParameters"


class Program:
    """`«1 x»` marks `x` as place 1, the outermost frame of the fault. Place 9 is where the engine is made."""

    def __init__(self, text, **others):
        marked = "import deepspeed\n" + textwrap.dedent(text).lstrip("\n")
        self.text, self.others, self.at = re.sub(r"«\d |»", "", marked), others, {}
        for number, line in enumerate(marked.splitlines(), 1):
            if mark := re.search(r"«(\d) (.*)»", line):
                plain = self.text.splitlines()[number - 1]
                frame = Frame("train.py", number, "<module>", True, plain, mark.start(), mark.start() + len(mark[2]))
                self.at[int(mark[1])] = frame
        self.job, self.ending = Job(engine=9 not in self.at), None
        self.job.catalog.sources["train.py"] = self.text
        if 9 in self.at:
            self.job.engine(EngineName.DEEPSPEED, self.at[9], stage=3)

    @property
    def stack(self):
        return tuple(frame for number, frame in sorted(self.at.items()) if number != 9)

    def read(self, *ranks):
        (self.job.on(*ranks) if ranks else self.job).read("head.weight", self.stack)
        return self

    def deadlock(self):
        self.job.on(0).block_in("all_reduce", self.stack, numel=1)
        self.job.on(1).block_in("barrier", 1)
        self.ending = Ending.DEADLOCK
        return self

    def clip(self):
        for weight in ("body.weight", "head.weight"):
            self.job.fact(GradientUse(Intent.CLIP, Gradient.MOVED, limit=0.05), self.stack, weight)
        return self

    def _first(self):
        run = self.job.run(self.ending)
        others = {f"{name}.py": textwrap.dedent(text) for name, text in self.others.items()}
        found = list(edits_for(faults_of(run, others)[0]))
        return next((edit for edit in found if isinstance(edit, Edit)), None), " ".join(map(str, found))

    def assert_becomes(self, expected):
        edit, reasons = self._first()
        assert edit is not None, reasons
        assert expected in edit.texts["train.py"], edit.texts["train.py"]

    def assert_declined(self, why):
        edit, reasons = self._first()
        assert edit is None, edit.texts["train.py"]
        assert why in reasons


def test_a_read_gets_a_gather():
    Program("print(«1 model.head.weight.norm()»)\n").read().assert_becomes(
        f"{GATHER}(model.head.weight):\n    print(model.head.weight.norm())"
    )


def test_a_size_is_read_in_a_way_that_works_at_every_stage():
    program = Program("total = sum(«1 p.numel()» for p in model.parameters())\n")
    program.job.use(Access.SHAPE, "head.weight", program.stack, "numel")
    program.assert_becomes('sum(getattr(p, "ds_numel", p.numel()) for p in')


def test_a_gather_goes_around_a_loop_whose_length_depends_on_the_rank():
    Program("""
        for query in queries[rank::world]:
            print(«1 model.head.weight @ query»)
    """).read().assert_becomes(f"{GATHER}(model.head.weight):\n    for query in queries[rank::world]:")


def test_a_gather_leaves_a_function_that_such_a_loop_calls():
    Program("""
        def score(net, query):
            return «2 net.head.weight @ query»
        def search(mine):
            for query in mine:
                print(«1 score(model, query)»)
        search(queries[dist.get_rank()::2])
    """).read().assert_becomes(f"    {GATHER}(model.head.weight):\n        for query in mine:")


def test_a_loop_with_a_collective_keeps_the_gather_inside():
    Program("""
        for batch in batches[rank::world]:
            engine.backward(engine(batch))
            print(«1 model.head.weight.norm()»)
    """).read().assert_becomes(f"    {GATHER}(model.head.weight):\n        print(")


def test_weights_that_each_rank_picks_for_itself_get_no_gather():
    Program("""
        for layer in layers[rank::2]:
            print(«1 layer.weight.norm()»)
    """).read().assert_declined("equally often")


CALLED_ELSEWHERE = {
    "under a branch": "import train\nif rank == 0:\n    train.size(model)\n",
    "through another function": "from train import size as s\ndef log():\n    s(model)\nif is_main:\n    log()\n",
    "in a condition": "from train import size\nrank == 0 and print(size(model))\n",
    "in a handler": "from train import size\ntry:\n    go()\nexcept OSError:\n    size(model)\n",
    "as a callback": "from train import size\nif rank == 0:\n    callbacks.append(size)\n",
}
SIZE = """
    def size(net):
        return «2 net.head.weight.norm()»
    print(«1 size(model)»)
"""


@pytest.mark.parametrize("how", CALLED_ELSEWHERE)
def test_a_gather_stays_out_of_a_function_that_another_module_calls_on_some_ranks(how):
    program = Program(SIZE, evaluate=CALLED_ELSEWHERE[how])
    program.read().assert_becomes(f"{GATHER}(model.head.weight):\n    print(size(model))")


def test_a_function_of_the_same_name_in_a_library_is_no_caller():
    program = Program(SIZE, evaluate="import numpy\nif rank == 0:\n    numpy.size(x)\n")
    program.read().assert_becomes(f"    {GATHER}(net.head.weight):\n        return net")


def test_a_gather_that_cannot_leave_such_a_function_is_declined():
    Program("""
        def size():
            net = find_model()
            return «2 net.head.weight.norm()»
        print(«1 size()»)
        if args.resume and rank == 0:
            size()
    """).read().assert_declined("line 7 of train.py is under a branch")


EVALUATE = """
    def evaluate():
        loss = compute()
        «2 dist.all_reduce(loss)»
        {more}
        return loss
    master = rank == 0
    {before}
    if {test}:
        loss = «1 evaluate()»
        print(loss)
"""


def evaluation(test="master", before="", more="", **others):
    return Program(EVALUATE.format(test=test, before=before, more=more), **others).deadlock()


def test_what_ran_at_every_fifth_step_still_does():
    resume = "step = torch.load(path, map_location=f'cuda:{rank}')['step']"
    evaluation("step % 5 == 0 and master", resume).assert_becomes(
        "if step % 5 == 0:\n    loss = evaluate()\n    if master:\n        print(loss)"
    )


@pytest.mark.parametrize(
    ("test", "before"),
    [
        ("master and is_due(step)", ""),
        ("master and should_save", "should_save = step % 5 == 0 and rank == 0"),
        ("master and (done or best.item() > 3)", ""),
    ],
)
def test_a_test_that_picks_more_than_ranks_is_never_dropped(test, before):
    evaluation(test, before).assert_declined("depends on more than the rank")


@pytest.mark.parametrize(
    ("more", "helpers"),
    [
        ("size = store.add(loss)", "class Store:\n    def add(self, row):\n        return self.file.write(row)\n"),
        ("size = store.add(loss)", "class Store:\n    def add(self, row):\n        upload(row)\n        return 1\n"),
        ("size = log.write(str(loss))", ""),
    ],
)
def test_code_is_not_moved_to_every_rank_with_its_effects(more, helpers):
    evaluation(more=more, helpers=helpers).assert_declined("Put that call under a test of the rank")


def test_an_effect_that_can_stay_on_its_rank_does():
    evaluation(more="upload(loss)").assert_becomes("    dist.all_reduce(loss)\n    if master:\n        upload(loss)")


def test_a_caller_on_every_rank_keeps_its_effects():
    evaluation(before="if args.final: evaluate()", more="upload(loss)").assert_declined("every rank calls its function")


CLIP = """
    {before}
    config = {{"zero_optimization": {{"stage": 3}}}}
    engine, *_ = «9 deepspeed.initialize(model=model, config=config)»
    def train({parameters}):
        «1 clip_grad_norm_(model.parameters(), {limit})»
        engine.step()
"""


def clipping(limit, before="", parameters=""):
    return Program(CLIP.format(limit=limit, before=before, parameters=parameters)).clip()


def test_a_flag_stays_a_flag():
    clipping("args.clip", "args = parse_args()").assert_becomes('config["gradient_clipping"] = args.clip')


@pytest.mark.parametrize(("limit", "parameters"), [("args.clip", "args"), ("schedule(step)", "")])
def test_a_limit_that_the_engine_cannot_be_given_is_not_frozen(limit, parameters):
    clipping(limit, parameters=parameters).assert_declined("is not known where the engine is made")


@pytest.mark.parametrize(
    "making",
    [
        "if args.deepspeed: engine = «9 deepspeed.initialize(model=model, config=config)»",
        "engine = model if args.plain else «9 deepspeed.initialize(model=model, config=config)»",
        "def wrap():\n    if args.plain: return model\n    return «9 deepspeed.initialize(model=model, config=config)»",
        "engine = «9 backends[args.backend].initialize(model=model, config=config)»",
    ],
)
def test_the_engine_does_not_take_over_what_a_run_without_it_needs(making):
    text = f"config = {{}}\n{making}\n«1 clip_grad_norm_(model.parameters(), 1.0)»\nengine.step()\n"
    Program(text).clip().assert_declined("decides whether the model is sharded this way")


def test_no_gather_goes_around_a_lambda_that_is_called_later():
    program = Program("nearest = lambda x: «2 model.head.weight @ x»\nprint(«1 nearest(x)»)\n")
    program.at[2] = structs.replace(program.at[2], function="<lambda>")
    program.read().assert_declined("runs later")


def test_a_load_still_refuses_other_shapes_and_keys():
    program = Program("«1 model.load_state_dict(state)»\n")
    program.job.write("head.weight", program.stack, "copy_")
    program.assert_becomes("if state.keys() != model.state_dict().keys():\n    raise RuntimeError")
    program.assert_becomes(
        "modifier_rank=0):\n        if state[name].shape != weight.shape:\n            raise Runtime"
    )
