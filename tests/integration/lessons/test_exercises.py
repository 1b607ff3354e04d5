"""Does each exercise as a student would: by the advice of its report, and not by the lesson's answer."""

import nbformat
import pytest

from notebooks.execute import LESSONS, execute

STUDENT = """
from zeroscope.trace.hunks import split_lines

def apply_the_edit(trace):
    hunks = trace.findings[0].advice[0].hunks
    assert hunks, trace
    for file in dict.fromkeys(hunk.file for hunk in hunks):
        lines = split_lines(trace.run.catalog.sources[file])
        for hunk in reversed([hunk for hunk in hunks if hunk.file == file]):
            lines[hunk.line - 1 : hunk.line - 1 + len(split_lines(hunk.old))] = [hunk.new]
        magic = "%%zeroscope -n 2 --as trace" if lines[0] == "\\n" else ""
        get_ipython().run_cell(magic + "".join(lines), store_history=True).raise_error()

def advice(trace):
    return " ".join(f"{advice.text} {advice.code}" for advice in trace.findings[0].advice)

def assert_mended(trace, *printed):
    assert "no errors or warnings" in repr(trace) and not trace.verdict.failed, trace
    assert set(printed) <= {line.text for line in trace.run.output}, trace.run.output
"""


def edit(after, *printed, trace="trace", rerun=""):
    return after, f"apply_the_edit({trace})", rerun, f"assert_mended(trace, *{printed})"


def by_hand(after, words, cell, *printed):
    return after, f"assert {words!r} in advice(trace), trace", cell, f"assert_mended(trace, *{printed})"


SAVE = """
def gathered_save():
    model, file = Network(), io.BytesIO()
    train(start(model, persistence=100_000))
    with deepspeed.zero.GatheredParameters(model.parameters()):
        if torch.distributed.get_rank() == 0:
            torch.save(model.state_dict(), file)
            file.seek(0)
            print("saved values:", sum(tensor.numel() for tensor in torch.load(file).values()))

trace = attempt(gathered_save)"""
EVERY_EXPERT = """
class Every(Mixture):
    def needed(self, routes):
        return range(2)

trace = attempt(lambda: route(Every))"""
ENGINE = """%%zeroscope -n 2 --as trace
accelerator, policy, optimizer, reference = two_models()
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
reference, *_ = deepspeed.initialize(model=reference, config=config)
align(accelerator, policy, optimizer, reference)"""
PLAN = """%%zeroscope -n 4 --as trace
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

train_t5({"wi_0": ColwiseParallel(), "wi_1": ColwiseParallel(), "wo": RowwiseParallel()})"""
RUN = "%%zeroscope -n 2 --as trace\n"
EXERCISES = {
    1: [edit("--as broken", trace="broken")],
    5: [
        edit("\nfit(Classifier())", rerun=f"{RUN}fit(Classifier())"),
        by_hand("trace\naccelerator,", "deepspeed.initialize(model=model", ENGINE),
        edit("\ntrain_prior(ImagePrior())", rerun=f"{RUN}train_prior(ImagePrior())"),
        by_hand('train_t5({"wi":', '"wi_0": ColwiseParallel(), "wi_1": ColwiseParallel()', PLAN),
        by_hand("REVIEWS[int(", "the same tokens on every rank", f"{RUN}train_on_reviews(REVIEWS)"),
    ],
    6: [
        edit("attempt(set_the_bias)", "mean: 5.00"),
        edit("attempt(set_the_bias_in_bf16)", "mean: 5.00"),
        edit("attempt(decay_the_matrices)", "decayed: 2"),
        by_hand("attempt(save)", "GatheredParameters(model.parameters())", SAVE, "saved values: 544"),
        edit("attempt(validate)", "validation loss: 3.50"),
        by_hand("attempt(route)", "call all its children", EVERY_EXPERT, "finished step 4"),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("number", EXERCISES)
def test_the_advice_of_a_report_solves_its_exercise(number, tmp_path):
    lesson, waiting, sources = nbformat.read(LESSONS[number - 1], 4), list(EXERCISES[number]), [STUDENT]
    for cell in lesson.cells:
        if waiting and cell.cell_type == "code" and "Markdown(" not in cell.source and "(passes(" not in cell.source:
            sources.append(cell.source)
            if waiting[0][0] in cell.source:
                sources += filter(None, waiting.pop(0)[1:])
    assert not waiting
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), tmp_path / "a.ipynb")
    execute(tmp_path / "a.ipynb")
