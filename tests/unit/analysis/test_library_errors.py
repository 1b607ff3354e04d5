"""An exception gets a row of the table only if all of the row's facts are on record."""

import io

import pytest

from tests.support.builder import Job, library
from zeroscope.analysis.explain.library_errors import errors_in
from zeroscope.api.explain import explain_log
from zeroscope.trace.causes import FindingCause

CONFIG = library("DeepSpeedConfig._batch_assertion", "deepspeed/runtime/config.py")
SCHEDULER = library("LRScheduler._update_lr", "torch/optim/lr_scheduler.py")
SIZES = "train_batch_size is not equal to micro_batch_per_gpu * gradient_acc_step * world_size {} != 4 * 2 * 2"
ZIP = "zip() argument 2 is longer than argument 1"


@pytest.mark.parametrize(("total", "end"), [(32, "make 16. These settings are for 4 ranks"), (17, "make 16")])
def test_the_messages_numbers_fill_the_cause_and_the_advice(total, end):
    job = Job(engine=False)
    job.raises("AssertionError", at=(8, CONFIG), message=SIZES.format(total))
    finding = job.finding()
    assert finding.cause is FindingCause.REFUSED_BY_LIBRARY and finding.why.endswith(end)
    assert finding.advice[1].text == "Or, for 2 ranks only, set `train_batch_size` to 16."


@pytest.mark.parametrize(
    ("type_name", "at", "message", "engine", "explained"),
    [
        ("ValueError", (8, SCHEDULER), ZIP, True, True),
        ("ValueError", (8, SCHEDULER), ZIP, False, False),
        ("KeyError", (8, SCHEDULER), ZIP, True, False),
        ("ValueError", (8, SCHEDULER), "another message", True, False),
        ("ValueError", (8, SCHEDULER, 9), ZIP, True, False),
        ("ValueError", (8, library("_update_lr")), ZIP, True, False),
        ("ValueError", (8, library("__init__", "torch/optim/lr_scheduler.py")), ZIP, True, False),
    ],
)
def test_every_fact_of_a_row_must_hold(type_name, at, message, engine, explained):
    job = Job(engine=engine)
    job.raises(type_name, at=at, message=message)
    finding = job.finding()
    assert (finding.cause is FindingCause.REFUSED_BY_LIBRARY, bool(finding.advice)) == (explained, explained)


def test_words_that_any_code_may_raise_are_not_explained_without_a_trace():
    assert list(errors_in(f"ValueError: {ZIP}")) == []


@pytest.mark.parametrize(
    "before",
    [
        "",
        '[rank0]: Traceback (most recent call last):\n[rank0]:   File "train.py", line 8, in <module>\n'
        '[rank0]:   File "/env/site-packages/deepspeed/runtime/config.py", line 9, in _batch_assertion\n[rank0]: ',
    ],
)
def test_explain_gives_the_advice_once_for_a_message_or_a_log(before):
    text, _ = explain_log([io.BytesIO(f"{before}AssertionError: {SIZES.format(32)}\n".encode())], False, 200)
    assert text.count("set `train_batch_size` to 16") == 1
