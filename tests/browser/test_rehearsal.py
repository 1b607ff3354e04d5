"""The viewer on a rehearsal."""

from playwright.sync_api import expect

from tests.browser.chromium import viewer_in
from tests.integration.rehearsal.test_loops import zero3


def test_the_checklist_and_the_stages_are_shown(page, run_program, tmp_path):
    source = zero3("for step in range(10**9):\n    train()\ntorch.save(model.state_dict(), 'final.pt')")
    (path := tmp_path / "page.html").write_text(run_program(source, rehearse=True).trace.report("html"), "utf-8")
    page.goto(path.as_uri())
    app = viewer_in(page)
    expect(app.locator(".setting")).to_contain_text("a rehearsal of 2 ranks")
    expect(app.get_by_role("button", name="train: passed")).to_be_enabled()
    expect(app.get_by_role("button", name="resume: not reached")).to_be_disabled()
    app.get_by_text("What was made smaller").click()
    expect(app.locator(".checklist")).to_contain_text("was ended after 8 steps")
    app.get_by_role("button", name="export: failed").click()
    expect(app.locator(".timeline")).to_contain_text("job")
