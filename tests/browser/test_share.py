"""Every item of the Share menu delivers, in a cell and in a tab."""

import json
import re
from xml.etree import ElementTree

from playwright.sync_api import expect

import zeroscope
from tests.browser.chromium import viewer_in
from tests.support.synthetic import synthetic
from zeroscope.report.viewer_payload import count_events
from zeroscope.trace import file

TRACE, PAGE, PICTURE, PERFETTO = "Save the trace file", "Save as a page", "Save a picture", "Save for Perfetto"
LARGE = """from tests.support.synthetic import synthetic
from zeroscope.api.trace import Trace
from zeroscope.report.mimebundle import mimebundle
mimebundle.__defaults__ = (25_000,)
Trace(*synthetic(steps=40))"""


def saved(app, choice, folder):
    if not app.locator(".popup").count():
        app.get_by_role("button", name="Share", exact=True).click()
    with app.page.expect_download() as download:
        app.get_by_role("button", name=choice).click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_a_numbered_download_opens_in_a_tab_that_shares_every_format(page, lab, tmp_path):
    run, verdict = synthetic()
    file.save(lab.root / "trace.zeroscope.json (1).gz", run, verdict)
    lab.visit(page)
    page.locator(".jp-DirListing-item").filter(has_text="(1).gz").dblclick()
    app, kernels = viewer_in(page), f"{lab.url}api/kernels?token={lab.token}"
    before = len(page.request.get(kernels).json())
    # As Jupyter Notebook asks for it, and as Firefox numbers it.
    for name in ("a.zeroscope.json%20(1).gz", "a.zeroscope(2).json"):
        assert page.evaluate("(name) => jupyterapp.docRegistry.defaultWidgetFactory(name).name", name) == "zeroscope"
    assert file.load(saved(app, TRACE, tmp_path))[1] == verdict
    assert ElementTree.parse(saved(app, PICTURE, tmp_path)).getroot().tag.endswith("svg")
    assert json.loads(saved(app, PERFETTO, tmp_path).read_text())["traceEvents"]
    assert f"<title>{verdict.findings[0].title.replace('`', '')} ·" in saved(app, PAGE, tmp_path).read_text()
    app.get_by_role("button", name="Copy as Markdown").click()
    expect(app.locator(".popup").get_by_role("status")).to_contain_text("Copied")
    assert "was used while partitioned" in page.evaluate("navigator.clipboard.readText()")
    assert {path.name.partition(".")[0] for path in tmp_path.iterdir()} == {"train-made"}
    assert len(page.request.get(kernels).json()) <= before


def test_a_cell_that_holds_a_part_of_a_run_shares_all_of_it_while_its_kernel_runs(page, lab, tmp_path):
    run, verdict = synthetic(steps=40)
    lab.notebook(page, [LARGE])
    app = viewer_in(lab.run(page, 0))
    expect(app.locator(".banner")).to_contain_text("Part of the run")
    for choice in (TRACE, PAGE):
        assert count_events(file.load(saved(app, choice, tmp_path))[0]) == count_events(run)
    slices = json.loads(saved(app, PERFETTO, tmp_path).read_text())["traceEvents"]
    assert {event["args"]["step"] for event in slices if event["name"] == "forward"} == set(range(40))
    expect(page.locator(".jp-InputPrompt").first).to_have_text("[1]:")

    lab.end_kernels(page)
    for choice in (TRACE, PAGE):
        part = zeroscope.load(path := saved(app, choice, tmp_path))
        assert re.search(r"-part\.zeroscope\.", path.name) and count_events(part.run) < count_events(run)
        assert [finding.title for finding in part.findings] == [finding.title for finding in verdict.findings]
        expect(app.locator(".popup").get_by_role("status")).to_contain_text("the part of the run that this output has")
