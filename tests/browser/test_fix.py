"""From a faulty cell, through the button on its finding, to a clean report."""

from playwright.sync_api import expect

from tests.browser.chromium import viewer_in

MODEL = """%load_ext zeroscope
from torch import nn

class Net(nn.Sequential):
    def size(self):
        return self[0].weight.norm().item()  # for the log"""
TRAIN = """%%zeroscope -n 2
import deepspeed, helpers, torch

config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
torch.manual_seed(0)
model = Net(nn.Linear(8, 4), nn.Linear(4, 4))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
engine.backward(engine(torch.ones(2, 8)).sum())
engine.step()
print(model.size())
print(model[0].bias.sum().item())
print(helpers.size(model))"""
HELPERS = "def size(model):\n    return model[1].weight.norm().item()\n"
MARK = ".zeroscope-mark-error"
SEARCH_MS = 180_000


def sources(page):
    return page.evaluate("jupyterapp.shell.currentWidget.content.widgets.map((x) => x.model.sharedModel.getSource())")


def edit(page, index, code):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.widgets[{index}].model.sharedModel.{code}")


def test_a_patch_in_two_cells_and_a_file_is_proven_applied_followed_and_taken_back(page, lab):
    (helpers := lab.root / "helpers.py").write_text(HELPERS)
    lab.notebook(page, [MODEL, TRAIN])
    lab.run(page, 0)
    expect(viewer_in(lab.run(page, 1)).locator(".fix")).to_contain_text("This edit is untested")
    lab.command(page, "docmanager:save")
    page.reload()
    app = viewer_in(page)
    status, apply = app.locator(".fix").get_by_role("status"), app.get_by_role("button", name="Apply")
    expect(page.locator(MARK)).to_have_count(2)
    app.get_by_role("button", name="Find a proven fix").click()
    expect(app.locator(".search-stage")).to_contain_text("s in all)")
    app.get_by_role("button", name="Cancel").click()
    expect(app.locator(".fix")).to_contain_text("it was interrupted")
    app.get_by_role("button", name="Find a proven fix").click()
    expect(app.locator(".search-stage")).to_contain_text("Comparing", timeout=SEARCH_MS)
    expect(apply).to_have_text("Apply to cell 1, cell 2 and helpers.py", timeout=SEARCH_MS)
    expect(app.locator(".proof")).to_contain_text("equals the original program run unsharded")
    expect(app.locator(".diff .added").filter(has_text="GatheredParameters")).to_have_count(3)
    expect(app.locator(".diff .moved")).to_have_count(3)
    expect(app.locator(".diff .removed")).to_have_count(0)
    app.get_by_role("button", name="Copy the diff").click()
    diff = page.evaluate("navigator.clipboard.readText()")
    assert "\n %load_ext zeroscope\n" in diff and "--- a/helpers.py\n+++ b/helpers.py\n@@ -1,2 +1," in diff
    assert sources(page) == [MODEL, TRAIN]

    at = TRAIN.index("bias.sum")
    edit(page, 1, f"updateSource({at}, {at + 4}, 'weight')")
    expect(status).to_contain_text("The lines to patch have changed in cell 2")
    expect(apply).to_have_count(0)
    edit(page, 1, "undo()")

    apply.click()
    expect(status).to_contain_text("Run cell 1, then this cell.")
    page.wait_for_function("getSelection().toString().startsWith('with deepspeed.zero.GatheredParameters(self')")
    expect(page.locator(MARK)).to_have_count(0)
    patched = sources(page)
    assert patched[0].startswith("%load_ext zeroscope\n") and patched[0].endswith("  # for the log")
    assert "GatheredParameters(self[0].weight)" in patched[0] and "GatheredParameters(model[0].bias)" in patched[1]
    assert "GatheredParameters" in helpers.read_text()
    page.keyboard.press("Control+z")
    expect(status).to_have_text("Applied to cell 2 and helpers.py only.")
    expect(apply).to_have_text("Apply to cell 1")
    app.get_by_role("button", name="Take back").click()
    expect(page.locator(MARK)).to_have_count(2)
    assert (sources(page), helpers.read_text()) == ([MODEL, TRAIN], HELPERS)

    edit(page, 0, f"updateSource({len(MODEL)}, {len(MODEL)}, '\\nmine = 1')")
    lab.run(page, 0)
    expect(status).to_contain_text("tested before your edit of cell 1")
    app.get_by_role("button", name="Apply anyway").click()
    expect(status).to_contain_text("Applied to cell 1, cell 2 and helpers.py.")
    assert sources(page) == [f"{patched[0]}\nmine = 1", patched[1]]
    lab.run(page, 0)
    expect(viewer_in(lab.run(page, 1))).to_contain_text("No errors or warnings")
