"""A 7B job of 3,000 steps under the Trainer, with no weights in its folder."""

import os

import pytest

import zeroscope
from tests.support.rehearsed import FILES, but, detail, results, trainer_job
from tests.support.zero_program import alarms, assert_clean

SAVES_HEAD = """def on_save(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            torch.save(model.lm_head.state_dict(), "out/head.pt")"""
RELOADS = """
final = AutoModelForCausalLM.from_pretrained("out/final", dtype=torch.bfloat16)
with deepspeed.zero.GatheredParameters([final.lm_head.weight, model.lm_head.weight]):
    print("reloaded", torch.equal(final.lm_head.weight, model.lm_head.weight), trainer.state.best_global_step > 0)
if os.environ.get("PUBLISH"):
    model.save_pretrained("published")
"""


@pytest.fixture(scope="module")
def healthy(run_program):
    job = trainer_job(after="torch.distributed.barrier()" + RELOADS, load_best_model_at_end=True)
    return run_program(job, files=FILES, rehearse=True)


def test_a_healthy_job_passes_every_stage(healthy):
    assert_clean(healthy)
    assert results(healthy) == but()
    assert "resume-mismatch" not in healthy.trace.report()


def test_the_report_says_what_was_made_smaller(healthy):
    [model] = healthy.trace.run.about.rehearsal.shrunk
    assert model.true_numel > 6e9 and model.numel < 1e6
    cuts = {cut.what: (cut.true, cut.used) for cut in healthy.trace.run.about.rehearsal.cuts}
    assert cuts["max_steps"] == (3000, 4) and cuts["gradient_accumulation_steps"] == (8, 2)
    assert cuts["rows of a data loader"][1] % 2 == 1, "the last batch stays uneven"
    assert healthy.trace.report().startswith("rehearsal\n  build      passed\n")


def test_a_model_that_the_rehearsal_saved_is_loaded_from_its_weights(healthy):
    assert "reloaded True True" in healthy.printed(0)


def test_a_line_that_saves_and_never_ran_is_listed(healthy):
    assert [frame.line for frame in healthy.trace.checklist.never_ran] == [healthy.line('"published"')]


def test_a_saved_trace_keeps_the_checklist(healthy, tmp_path):
    for redact in (False, True):
        loaded = zeroscope.load(healthy.trace.save(tmp_path / "run.zeroscope.json", redact))
        assert [check.result for check in loaded.checklist.checks] == ["passed"] * 6
    assert "published" not in loaded.report("json")


def test_a_fault_in_the_save_is_found_and_the_true_jobs_checkpoint_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out/checkpoint-500").mkdir(parents=True)
    for name, text in {**FILES, "train.py": trainer_job(SAVES_HEAD), "out/checkpoint-500/latest": "big"}.items():
        (tmp_path / name).write_text(text)
    before = sorted(tmp_path.rglob("*"))
    trace = zeroscope.run("train.py", 2, rehearse=True, quiet=True)
    assert [(found.kind, found.parameters) for found in trace.findings if not found.minor] == [
        ("empty-save", ("lm_head.weight",))
    ]
    assert {str(check.stage): check.result for check in trace.checklist.checks} == but(save="failed")
    assert sorted(tmp_path.rglob("*")) == before and os.path.getsize("out/checkpoint-500/latest") == 3


@pytest.mark.slow
def test_an_undivided_loader_fails_training_and_the_advice_mends_it(run_program):
    own = "class Own(Trainer):\n    def get_train_dataloader(self):\n"
    own += "        loader = torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True)\n        return loader\n"
    job = trainer_job(resume=None).replace("trainer = Trainer(", f"{own}trainer = Own(")
    ran = run_program(job, files=FILES, rehearse=True)
    [finding] = alarms(ran)
    assert finding.kind == "wrong-data" and results(ran) == but(train="failed", resume="not reached")
    [note] = (found for found in ran.trace.findings if found.cause == "transformers_loader")
    assert "leave it as it is" in note.advice[0].text
    assert_clean(run_program(job.replace("return loader", finding.advice[0].code), files=FILES, rehearse=True))


@pytest.mark.slow
def test_a_job_that_needs_arguments_to_resume_gets_a_line_and_then_its_fault_is_found(run_program):
    job = trainer_job(resume="(__import__('sys').argv + [None])[1]", ignore_data_skip=True)
    plain = run_program(job, files=FILES, rehearse=True)
    assert results(plain) == but(resume="not reached") and "--resume-args" in detail(plain, "resume")
    given = run_program(job, files=FILES, rehearse=True, resume_args="{checkpoint}")
    [finding] = alarms(given)
    assert finding.cause == "data_position_not_restored" and "ignore_data_skip" in finding.advice[0].text


@pytest.mark.slow
def test_a_dry_rehearsal_reaches_the_save_at_full_size(run_program):
    ran = run_program(trainer_job(SAVES_HEAD), files=FILES, rehearse=True, dry=True, timeout=280)
    assert [finding.kind for finding in alarms(ran)] == ["empty-save"]
    assert results(ran) == but(save="failed", resume="not reached")
    assert ran.trace.memory.peak_bytes > 50e9 and not ran.trace.run.about.rehearsal.shrunk


@pytest.mark.slow
def test_a_rehearsal_equals_its_unsharded_twin(run_program):
    ran = run_program(trainer_job(), files=FILES, rehearse=True, verify=True, timeout=280)
    assert ran.trace.verification.outcome == "equal" and results(ran) == but()


def test_a_plain_run_with_no_weights_names_the_rehearsal(run_program):
    ran = run_program('import transformers\ntransformers.AutoModel.from_pretrained(".")', files=FILES)
    assert "--rehearse" in ran.trace.findings[0].advice[0].text
