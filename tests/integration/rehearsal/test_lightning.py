"""A Lightning job of 100 epochs around a 7B model."""

import pytest

from tests.support.rehearsed import FILES, but, results
from tests.support.zero_program import alarms, assert_clean

JOB = """
import lightning as L, torch, transformers
from lightning.pytorch.callbacks import ModelCheckpoint

class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(".").train()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens):
        self.log("loss", self.model(tokens, labels=tokens).loss, sync_dist=True)

    def on_validation_epoch_end(self):
        {after_validation}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=99)
        return [optimizer], [dict(scheduler=schedule, interval="step")]

L.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randint(2000, (50_001, 16)), batch_size=4, shuffle=True)
trainer = L.Trainer(
    accelerator="gpu", devices=8, strategy={strategy!r}, max_epochs=100, accumulate_grad_batches=16, logger=False,
    check_val_every_n_epoch=5, enable_progress_bar=False,
    callbacks=[ModelCheckpoint("out", save_last=True, every_n_epochs=5)],
)
trainer.fit(Tuned(), loader, loader, ckpt_path="last")
"""


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("deepspeed_stage_3", marks=pytest.mark.slow)])
def test_a_healthy_job_passes_every_stage(run_program, strategy):
    ran = run_program(JOB.format(strategy=strategy, after_validation="pass"), files=FILES, rehearse=True)
    assert_clean(ran)
    assert results(ran) == but()


@pytest.mark.slow
def test_a_fault_after_validation_is_found(run_program):
    read = "self.global_step and self.log('norm', self.model.lm_head.weight.norm())"
    ran = run_program(JOB.format(strategy="deepspeed_stage_3", after_validation=read), files=FILES, rehearse=True)
    # In the first run a prefetch has the weight gathered. The resumed run validates before any has been made.
    assert [finding.kind for finding in alarms(ran)] == ["unguarded-read", "lucky-use"]
    assert results(ran) == but(evaluate="failed", resume="failed")
