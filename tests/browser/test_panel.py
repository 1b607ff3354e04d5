"""Drives the panel of a paused run in a real JupyterLab."""

import os
import re

from playwright.sync_api import expect

from tests.browser.chromium import cursor, on_store, viewer_in

CELL = """\
%%zeroscope -n 2 --break module:head --break finding --as live
import deepspeed, time, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(24, 48), nn.Linear(48, 21)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden).square().mean()

config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True,
          "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
model = Net()
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for step in range(2):
    engine.backward(engine(torch.randn(4, 24)))
    engine.step()
    print("step", step, "done")
penalty = model.head.weight.square().sum()"""


def test_the_panel_steps_evaluates_peeks_and_gives_way_to_the_report(page, lab):
    page.set_viewport_size({"width": 1400, "height": 1700})
    lab.notebook(page, ["%load_ext zeroscope", CELL, "live.step('out')[1].reason", "type(live).__name__"])
    lab.run(page, 0)
    output = lab.run(page, 1)
    panel = output.locator(".zeroscope-panel")
    status = panel.locator(".zs-headline .zs-status")

    def press(name):
        panel.get_by_role("button", name=name).first.click()

    def enter(placeholder, text):
        panel.get_by_placeholder(placeholder).fill(text)
        panel.get_by_placeholder(placeholder).press("Enter")

    def picture(name):
        if folder := os.environ.get("ZEROSCOPE_SCREENSHOTS"):
            output.screenshot(path=f"{folder}/{name}.png")

    expect(status).to_have_text("Paused in step 0: entering the forward of head")
    cards = panel.locator(".zs-card")
    expect(cards).to_have_count(2)
    for text in ("rank 1", "cell 2, line 12", "float32[4, 48]: mean"):
        expect(cards.nth(1)).to_contain_text(text)
    app = viewer_in(output)
    before = cursor(app)

    enter("An expression", "engine.global_rank + 40")
    expect(cards.locator("section > pre")).to_have_text(["40", "41"])
    enter("An expression", "'<img src=x>'")
    expect(cards.locator("section > pre")).to_have_text(["'<img src=x>'"] * 2)
    enter("An expression", "time.sleep(600)")
    press("Interrupt")
    expect(panel.locator(".zs-problem:visible")).to_contain_text("The run can go on")
    enter("An expression", "time.sleep(600)")
    expect(panel.locator(".zs-answers")).to_contain_text("Evaluating")
    lab.command(page, "notebook:interrupt-kernel")
    expect(panel.locator(".zs-problem:visible")).to_contain_text("The run can go on")
    enter("An expression", "hidden.abs().amax(dim=1)")
    enter("A weight's name", "head.weight")
    expect(panel.locator(".zeroscope-peek")).to_contain_text("elements 504 to 1,007")
    assert panel.locator(".shard-borders").get_attribute("d").count("h") == 48
    picture("panel")

    expect(lab.run(page, 2)).to_contain_text("leaving the forward of head")
    expect(status).to_contain_text("leaving the forward of head")
    press("Step out")
    expect(status).to_contain_text("leaving the forward of Net")
    press("Next module")
    expect(status).to_contain_text("entering the backward of")
    press("Next event")
    expect(status).to_contain_text("Paused")
    expect(status).not_to_contain_text("entering the backward of Net")
    press("Next step")
    expect(status).to_have_text("Paused in step 1: step 1 begins")
    expect(output).to_contain_text("[0-1] step 0 done")
    press("Continue")
    expect(status).to_have_text("Paused in step 1: entering the forward of head")
    press("Continue")
    expect(status).to_contain_text("error[unguarded-read]: head.weight")
    expect(app).to_contain_text("unguarded-read")
    assert cursor(app)[1] > before[1]
    picture("panel-finding")

    press("Stop")
    expect(panel).to_have_count(0)
    expect(viewer_in(output)).to_contain_text("unguarded-read")
    expect(lab.run(page, 3)).to_contain_text("Trace")
    picture("panel-report")


def test_pins_refresh_at_every_pause_and_share_a_laptops_screen_with_the_timeline(page, lab):
    page.set_viewport_size({"width": 1366, "height": 768})
    lab.notebook(page, ["%load_ext zeroscope", CELL])
    lab.run(page, 0)
    panel = lab.run(page, 1).locator(".zeroscope-panel")
    pins, app = panel.locator(".zs-pin"), viewer_in(panel)
    panel.get_by_role("tab", name="Pins").click()
    for count, text in enumerate(["head.weight", "body.weight", "step, hidden.shape", "deepspeed.comm.barrier()"], 1):
        panel.get_by_placeholder("Pin a weight").press_sequentially(f"{text}\n")
        expect(pins.locator(".zs-weight, .zs-expression")).to_have_count(count)
    expect(pins.nth(0)).to_contain_text(re.compile(r"partitioned.*rank 1: 504 to 1,007.*none yet in this step"))
    expect(pins.nth(2)).to_contain_text("ranks 0-1 (0, torch.Size([4, 48]))")

    step = panel.get_by_role("button", name="Next event").first
    step.click()
    expect(pins.nth(0).locator(".zs-state")).to_have_text("in flight")
    expect(pins.nth(0).locator(".zs-changed")).to_have_text("requested for the forward of head")
    expect(pins.nth(3)).to_contain_text("Not refreshed, as it calls a module or starts a collective")
    pins.nth(1).get_by_role("button", name="body.weight", exact=True).click()
    panel.get_by_role("button", name="Continue").click()
    expect(pins.nth(2)).to_contain_text("(1, ")
    expect(app.locator(".stepper")).to_contain_text("step 1")
    assert on_store(app, "(store) => store.trace.nameOf(store.selection.value)") == "body.weight"
    for part in (step, pins.nth(0), pins.nth(3), app.locator(".timeline")):
        expect(part).to_be_in_viewport(ratio=0.99)

    pins.nth(1).locator(".zs-unpin").click()
    expect(pins).to_have_count(3)
    lab.run(page, 1)
    expect(pins.locator(".zs-pin-name")).to_have_text(["head.weight", "step, hidden.shape"])
    expect(pins.nth(1)).to_contain_text("(0, ")


def test_running_a_paused_cell_again_ends_its_earlier_ranks(page, lab):
    lab.notebook(page, ["%load_ext zeroscope", "%%zeroscope\nbreakpoint()", "%zeroscope list"])
    for index in (0, 1, 1):
        output = lab.run(page, index)
    expect(output.locator(".zs-headline")).to_contain_text("breakpoint()")
    expect(lab.run(page, 2)).to_have_text("cell-3: 2 ranks on cpu, paused")
