"""From a faulty cell, through the button on its finding, to a clean report."""

from playwright.sync_api import expect

from tests.browser.chromium import viewer_in

MODEL = """%load_ext zeroscope
from torch import nn

class Net(nn.Sequential):
    def size(self):
        return self[0].weight.norm().item()  # for the log"""
TRAIN = """%%zeroscope -n 2
import deepspeed, torch

config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
torch.manual_seed(0)
model = Net(nn.Linear(8, 4))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
engine.backward(engine(torch.ones(2, 8)).sum())
engine.step()
print(model.size())
print(model[0].bias.sum().item())"""
MARK = ".zeroscope-mark-error"
SEARCH_MS = 180_000


def sources(page):
    return page.evaluate("jupyterapp.shell.currentWidget.content.widgets.map((x) => x.model.sharedModel.getSource())")


def edit(page, index, code):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.widgets[{index}].model.sharedModel.{code}")


def test_the_button_proves_a_patch_and_applies_it_to_both_cells_as_undoable_edits(page, lab):
    lab.notebook(page, [MODEL, TRAIN])
    lab.run(page, 0)
    app = viewer_in(lab.run(page, 1))
    expect(app.locator(".fix")).to_contain_text("This edit is untested")
    app.get_by_role("button", name="Find a proven fix").click()
    expect(app.locator(".search-stage")).to_contain_text("s in all)")
    app.get_by_role("button", name="Cancel").click()
    expect(app.locator(".fix")).to_contain_text("it was interrupted")
    app.get_by_role("button", name="Find a proven fix").click()
    expect(app.locator(".search-stage")).to_contain_text("Comparing", timeout=SEARCH_MS)
    apply = app.get_by_role("button", name="Apply to cell 1 and cell 2")
    expect(apply).to_be_visible(timeout=SEARCH_MS)
    expect(app.locator(".proof")).to_contain_text("equals the original program run unsharded")
    expect(app.locator(".diff .added").filter(has_text="GatheredParameters")).to_have_count(2)
    expect(app.locator(".diff .moved")).to_have_count(2)
    expect(app.locator(".diff .removed")).to_have_count(0)
    expect(page.locator(MARK)).to_have_count(2)
    assert sources(page) == [MODEL, TRAIN]

    edit(page, 1, f"updateSource({len(TRAIN)}, {len(TRAIN)}, '\\nprint(1)')")
    apply.click()
    expect(app.get_by_role("status").filter(has_text="cell 2 has changed since it was run")).to_be_visible()
    assert sources(page)[0] == MODEL
    edit(page, 1, "undo()")

    apply.click()
    expect(app.locator(".fix")).to_contain_text("Run cell 1, then this cell.")
    page.wait_for_function("getSelection().toString().startsWith('with deepspeed.zero.GatheredParameters(self')")
    expect(page.locator(MARK)).to_have_count(0)
    patched = sources(page)
    assert patched[0].startswith("%load_ext zeroscope\n") and patched[0].endswith("  # for the log")
    assert "GatheredParameters(self[0].weight)" in patched[0] and "GatheredParameters(model[0].bias)" in patched[1]
    edit(page, 0, "undo()")
    assert sources(page)[0] == MODEL
    edit(page, 0, "redo()")

    lab.run(page, 0)
    expect(viewer_in(lab.run(page, 1))).to_contain_text("No errors or warnings")
