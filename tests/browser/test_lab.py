"""The viewer in a real JupyterLab: as a cell's output, as a widget, and on a trace file."""

import hashlib
from dataclasses import replace

import nbformat
import pytest
from msgspec import structs
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from tests.browser.chromium import cursor, viewer_in
from tests.browser.lab import serve
from tests.support.decoding import decoded
from tests.support.synthetic import synthetic
from zeroscope.report.mimebundle import MIME, mimebundle
from zeroscope.trace import file
from zeroscope.trace.hunks import hunks_between
from zeroscope.trace.memory import Dry
from zeroscope.trace.verdict import Advice

MAKE = """from tests.support.synthetic import synthetic
from zeroscope.api.trace import Trace
trace = Trace(*synthetic())"""
RUN, VERDICT = synthetic()
FIRST, SECOND = ((0, finding.moments[0].position) for finding in VERDICT.findings)


def saved_output(*made):
    output = nbformat.v4.new_output("display_data", mimebundle(*made))
    return nbformat.v4.new_code_cell("trace", outputs=[output])


def test_a_cell_shows_the_viewer_and_so_does_the_saved_notebook_with_no_kernel(page, lab):
    path = lab.notebook(page, [f"{MAKE}\ntrace"])
    app = viewer_in(lab.run(page, 0))
    expect(page.locator(".zeroscope-viewer")).to_have_count(1)
    app.get_by_role("button", name="blocks.0.down.weight was used").click()
    assert cursor(app) == SECOND
    for key in ("ArrowRight", "d", "d", "a"):
        page.keyboard.press(key)
    assert cursor(app) == (0, SECOND[1] + 1)
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(1)

    with page.expect_response(lambda response: response.request.method == "PUT" and "/contents/" in response.url):
        page.keyboard.press("Control+s")
    assert {MIME, "text/html", "text/plain"} == set(nbformat.read(path, 4).cells[0].outputs[0].data)
    assert path.stat().st_size < 300_000
    lab.end_kernels(page)
    lab.visit(page)
    lab.command(page, "docmanager:open", path=path.name, kernelPreference={"shouldStart": False, "canStart": False})
    app = viewer_in(page)
    assert cursor(app) == FIRST
    app.get_by_role("tab", name="Charts").click()
    expect(app.locator(".chart")).to_contain_text("unsharded size")
    assert page.evaluate("[...jupyterapp.serviceManager.kernels.running()].length") == 0

    lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(app).to_have_css("background-color", "rgb(22, 25, 31)")
    lab.command(page, "apputils:change-theme", theme="JupyterLab Light")
    expect(app).to_have_css("background-color", "rgb(255, 255, 255)")


def test_one_click_opens_a_report_as_a_tab_at_the_readers_place(page, lab):
    lab.notebook(page, [saved_output(RUN, VERDICT)])
    app = viewer_in(page)
    app.get_by_role("button", name="Next event", exact=True).click()
    app.get_by_role("button", name="Open in a tab").click()
    tab = viewer_in(page.locator(".lm-DockPanel > .zeroscope-viewer"))
    expect(tab).to_be_focused()
    page.keyboard.press("ArrowRight")
    assert (cursor(app), cursor(tab)) == ((0, FIRST[1] + 1), (0, FIRST[1] + 2))
    assert tab.bounding_box()["height"] > page.viewport_size["height"] - 120


def test_a_tab_says_when_its_cell_has_run_again_and_shows_the_new_report(page, lab):
    path = lab.notebook(page, [f"{MAKE}\nblocks = globals().get('blocks', 1) + 1\nTrace(*synthetic(blocks=blocks))"])
    viewer_in(lab.run(page, 0)).get_by_role("button", name="Open in a tab").click()
    tab = viewer_in(page.locator(".lm-DockPanel > .zeroscope-viewer"))
    newer = tab.get_by_role("button", name="Show the new report")
    expect(newer).to_have_count(0)
    page.get_by_role("tab", name=path.name, exact=True).click()
    lab.run(page, 0)
    page.get_by_role("tab", name="Report of").click()
    expect(tab.locator(".sentence")).to_contain_text("reads blocks.1.up.weight")
    newer.click()
    expect(tab.locator(".sentence")).to_contain_text("reads blocks.2.up.weight")
    expect(newer).to_have_count(0)


def test_a_cells_report_offers_to_find_a_fix_if_it_has_an_edit_and_is_not_dry(page, lab):
    about = structs.replace(RUN.about, command="%%zeroscope")
    real, dry = (replace(RUN, about=structs.replace(about, dry=dry)) for dry in (None, Dry()))
    edit = Advice("Gather it:", "gather()", tuple(hunks_between("train.py", "use()\n", "gather()\nuse()\n")))
    with_edit = structs.replace(VERDICT, findings=(structs.replace(VERDICT.findings[0], advice=(edit,)),))
    lab.notebook(page, [saved_output(real, with_edit), saved_output(dry, with_edit), saved_output(real, VERDICT)])
    for index, count in enumerate((1, 0, 0)):
        expect(viewer_in(page, index).locator(".fix")).to_be_attached()
        expect(viewer_in(page, index).get_by_role("button", name="Find a proven fix")).to_have_count(count)


@pytest.mark.slow
def test_ten_reports_in_an_untrusted_notebook_do_not_disturb_each_other(page, lab):
    lab.notebook(page, [saved_output(RUN, VERDICT) for _ in range(10)])
    apps = [viewer_in(page, index) for index in range(10)]
    apps[3].get_by_role("button", name="Next event", exact=True).click()
    page.keyboard.press("ArrowRight")
    apps[7].get_by_role("tab", name="Output").click()
    assert [cursor(app)[1] - FIRST[1] for app in apps] == [0, 0, 0, 2, 0, 0, 0, 0, 0, 0]
    expect(page.get_by_role("tabpanel", name="Output")).to_have_count(1)


def test_a_double_click_opens_a_trace_file(page, lab):
    names = ["plain.zeroscope.json", "packed.zeroscope.json.gz", "again.zeroscope (1).json.gz"]
    for name, blocks in zip(names, (2, 3, 4), strict=True):
        file.save(lab.root / name, *synthetic(blocks=blocks))
    (lab.root / "empty.zeroscope.json").write_bytes(b"")
    lab.visit(page)
    listing = page.locator(".jp-DirListing-item")
    for index, name in enumerate(names):
        listing.filter(has_text=name).dblclick()
        app = viewer_in(page.locator(".jp-MimeDocument:visible"))
        expect(app.locator(".sentence")).to_contain_text(f"reads blocks.{index + 1}.up.weight")
    listing.filter(has_text="empty.zeroscope.json").dblclick()
    expect(page.locator(".refusal")).to_have_text("Cannot open this trace: it is empty.")


@pytest.mark.slow
def test_python_reads_sets_and_observes_the_widget(page, lab):
    cells = [
        f"{MAKE}\nviewer, seen = trace.widget(), []\n"
        "viewer.observe(lambda change: seen.append(change.new), 'cursor')\nviewer",
        "viewer.cursor, viewer.selection = (1, 40), 'blocks.3.down.bias'",
        "print(viewer.cursor, viewer.selection, seen[-1], viewer.state == trace.state_at(*viewer.cursor))",
        "viewer.show(*synthetic(steps=5))",
        "viewer.finding = 1",
    ]
    lab.notebook(page, cells)
    app = viewer_in(lab.run(page, 0))
    assert cursor(app) == FIRST
    lab.run(page, 1)
    expect(app.locator(".position")).to_contain_text("event 40")
    expect(app.get_by_role("treeitem", selected=True)).to_have_attribute("data-name", "blocks.3.down.bias")
    app.get_by_role("button", name="Next event", exact=True).click()
    app.locator('[data-name="blocks.0.down.weight"]').click()
    app.get_by_role("tab", name="Charts").click()
    expect(app.locator(".chart")).to_contain_text("unsharded size")
    expect(lab.run(page, 2)).to_have_text("(1, 41) blocks.0.down.weight (1, 41) True")

    app.get_by_role("button", name="Share").click()
    with page.expect_download() as download:
        app.get_by_role("button", name="Save for Perfetto").click()
    assert "traceEvents" in download.value.path().read_text()
    lab.run(page, 3)
    longer, verdict = synthetic(steps=5)
    expect(app.locator(".setting")).to_contain_text(f"after {longer.about.seconds * 1000:.0f} ms")
    assert cursor(app) == (1, 41)
    lab.run(page, 4)
    expect(app.locator(".position")).to_contain_text(f"event {verdict.findings[1].moments[0].position}")


@pytest.mark.slow
def test_without_the_extension_the_html_output_is_the_viewer(page, tmp_path):
    with serve(tmp_path, extension=False) as lab:
        lab.notebook(page, [f"{MAKE}\ndisplay(trace, trace)"])
        output = lab.run(page, 0)
        first, second = viewer_in(output), viewer_in(output, 1)
        expect(page.locator(".zeroscope-viewer")).to_have_count(0)
        second.get_by_role("button", name="Previous event", exact=True).click()
        assert (cursor(first), cursor(second)) == (FIRST, (0, FIRST[1] - 1))
        first.get_by_role("tab", name="Charts").click()
        expect(first.locator(".figure")).to_contain_text("trace.charts.resident()")


def test_a_page_from_nbconvert_shows_each_report_as_a_viewer(page, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[saved_output(RUN, VERDICT), saved_output(*synthetic(blocks=2))])
    (path := tmp_path / "notebook.html").write_text(HTMLExporter().from_notebook_node(notebook)[0], "utf-8")
    # Its template names scripts on other hosts, which a viewer must do without.
    page.route(lambda url: url.startswith("http"), lambda route: route.abort())
    page.goto(path.as_uri())
    for index, block in enumerate((5, 1)):
        expect(viewer_in(page, index).locator(".sentence")).to_contain_text(f"reads blocks.{block}.up.weight")
    viewer_in(page).get_by_role("button", name="Next event", exact=True).click()
    assert cursor(viewer_in(page)) == (0, FIRST[1] + 1)


def test_the_user_sees_the_output_whole_and_the_saved_notebook_holds_it_filtered(page, lab):
    body = """import os, pathlib, time, numpy
os.environ["ACME_TOKEN"] = "fake-" + str(6 * 7) * 4
print("<b>signed in</b> with", os.environ["ACME_TOKEN"], numpy.arange(3) / 8, flush=True)
while not pathlib.Path("go-on").exists():
    time.sleep(0.1)
raise KeyError("10.9.8." + str(7))"""
    path = lab.notebook(page, ["%load_ext zeroscope", f"%%zeroscope -n 2\n{body}"])
    lab.run(page, 0)
    output = lab.run(page, 1, wait=False).locator(".zeroscope-output")

    def saved():
        lab.command(page, "docmanager:save")
        text = decoded(path.read_bytes())
        assert not any(private in text for private in ("42424242", "0.125 0.25", "10.9.8.7"))
        return text

    whole = "[0-1] <b>signed in</b> with fake-42424242 [0. 0.125 0.25 ]"
    expect(output).to_contain_text(whole, timeout=120_000)
    assert "with <secret> [...]" in saved()
    (lab.root / "go-on").touch()
    viewer_in(page)
    expect(output).to_contain_text("KeyError: '10.9.8.7'")
    lab.command(page, "notebook:move-cell-up")
    expect(page.locator(".zeroscope-output")).to_contain_text(whole)
    assert "KeyError: '<address>'" in saved()

    lab.end_kernels(page)
    lab.visit(page)
    lab.command(page, "docmanager:open", path=path.name, kernelPreference={"shouldStart": False, "canStart": False})
    expect(page.locator(".zeroscope-output")).to_contain_text("with <secret> [...]")


@pytest.mark.slow
def test_jupyterlab_fetches_each_script_under_a_name_that_holds_its_hash(page, lab):
    fetched = []
    page.on("response", lambda response: "/extensions/zeroscope/" in response.url and fetched.append(response))
    lab.notebook(page, [saved_output(RUN, VERDICT)])
    app = viewer_in(page)
    app.get_by_role("tab", name="Charts").click()
    expect(app.locator(".chart")).to_contain_text("unsharded size")
    names = {response.url.rpartition("/")[2]: response.body() for response in fetched}
    assert sorted(name.split(".")[0] for name in names) == ["plotly", "remoteEntry", "viewer"]
    assert all(name.split(".")[1] == hashlib.sha256(body).hexdigest()[:16] for name, body in names.items())
