"""A paused run is never lost in JupyterLab, and its panel tells the truth."""

import fcntl

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.chromium import viewer_in

LOAD = "%load_ext zeroscope"
WAIT = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.05)"


def parts(output):
    panel = output.locator(".zeroscope-panel")
    return panel, panel.locator(".zs-headline .zs-status"), lambda name: panel.get_by_role("button", name=name).first


def start(page, lab, *cells):
    """Runs the first of the cells, which stands second in the notebook."""
    path = lab.notebook(page, [LOAD, *cells])
    lab.run(page, 0)
    return path, lab.run(page, 1)


def test_the_report_reaches_its_cell_after_a_reload_and_after_the_tab_was_closed(page, lab):
    body = f"breakpoint()\nprint('went on')\nbreakpoint()\n{WAIT.format('closed')}\nraise KeyError('late')"
    path, output = start(page, lab, f"%%zeroscope -n 2\n{body}")
    panel, status, button = parts(output)
    expect(status).to_contain_text("breakpoint()")
    lab.command(page, "docmanager:save")
    page.reload()
    button("Continue").click()
    expect(output).to_contain_text("[0-1] went on")
    expect(panel.locator(".zs-here").first).to_contain_text("line 4")
    button("Continue").click()
    expect(status).to_contain_text("Running")
    lab.command(page, "docmanager:save")
    page.goto("about:blank")
    (lab.root / "closed").touch()
    page.wait_for_timeout(3000)
    lab.visit(page, path.name)
    expect(output).to_contain_text("[0-1] KeyError: 'late'")
    expect(panel).to_have_count(0)
    expect(viewer_in(output)).to_contain_text("crash")
    lab.command(page, "docmanager:save")
    saved = [output.data for output in nbformat.read(path, 4).cells[1].outputs]
    assert "error[crash]" in saved[-1]["text/plain"] and "widget-view" not in str([list(one) for one in saved])


@pytest.mark.slow
def test_a_reload_without_saving_brings_back_the_status_and_the_panel(page, lab):
    lab.notebook(page, [LOAD, f"%%zeroscope -n 1\nprint('begun')\n{WAIT.format('reloaded')}\nbreakpoint()"])
    lab.run(page, 0)
    output = lab.run(page, 1, wait=False)
    panel, status, button = parts(output)
    expect(output).to_contain_text("[0] begun", timeout=90_000)
    page.reload()
    expect(output).to_contain_text("[0] begun", timeout=45_000)
    (lab.root / "reloaded").touch()
    expect(status).to_contain_text("breakpoint()")
    page.reload()
    button("Finish").click()
    expect(panel).to_have_count(0)
    viewer_in(output)
    assert output.inner_text().count("[0] begun") == 1


@pytest.mark.slow
def test_a_saved_panel_or_status_gives_way_to_what_came_of_its_run(page, lab):
    path, output = start(page, lab, f"%%zeroscope -n 1\nbreakpoint()\nprint('on')\n{WAIT.format('left')}")
    _, status, _ = parts(output)
    expect(status).to_contain_text("breakpoint()")
    lab.command(page, "docmanager:save")
    lab.end_kernels(page)
    lab.visit(page, path.name)
    expect(output).to_contain_text("Its ranks have ended since", timeout=45_000)
    expect(output).not_to_contain_text("model not found")

    path = lab.notebook(page, [LOAD, f"%%zeroscope -n 1\nprint('on')\n{WAIT.format('left')}\nraise KeyError('late')"])
    lab.run(page, 0)
    expect(lab.run(page, 1, wait=False)).to_contain_text("[0] on", timeout=90_000)
    lab.command(page, "docmanager:save")
    page.goto("about:blank")
    (lab.root / "left").touch()
    page.wait_for_timeout(3000)
    lab.visit(page, path.name)
    expect(viewer_in(output)).to_contain_text("KeyError")
    expect(output).not_to_contain_text("setting up")


def test_a_sessions_paused_cell_keeps_its_panel_when_run_again_and_stop_asks_first(page, lab):
    session = "%%zeroscope -n 2 --session lab\n"
    _, output = start(
        page, lab, f"{session}kept = 41\nbreakpoint()\nkept += 1", f"{session}kept", "%zeroscope show lab"
    )
    panel, status, button = parts(output)
    expect(status).to_contain_text("breakpoint()")
    expect(lab.run(page, 1)).to_contain_text("Not run again")
    expect(lab.run(page, 2)).to_contain_text("%zeroscope show lab")
    elsewhere = lab.run(page, 3)
    expect(parts(elsewhere)[1]).to_contain_text("breakpoint()")
    button("Continue").click()
    for place in (output, elsewhere):
        expect(place.locator(".zeroscope-panel")).to_have_count(0)
        viewer_in(place)
    expect(lab.run(page, 2)).to_contain_text("[0-1] 42")

    lab.run(page, 1)
    button("Stop session").dblclick()
    expect(panel.get_by_text("all its variables are lost")).to_be_visible()
    button("Keep it").click()
    expect(status).to_be_visible()
    expect(status).to_contain_text("breakpoint()")
    button("Stop session").click()
    button("End the session").click()
    expect(panel).to_have_count(0)
    expect(output).to_contain_text("session lab are gone with their variables, because they were stopped")


@pytest.mark.slow
def test_the_panel_says_paused_only_of_ranks_that_are(page, lab):
    long_call = "print('waiting'); fcntl.flock(open('held'), fcntl.LOCK_SH)"
    body = f"import fcntl, time\nbreakpoint()\n{long_call}\nwhile True: time.sleep(0.01)"
    with (lab.root / "held").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        _, output = start(page, lab, f"%%zeroscope -n 2\n{body}")
        panel, status, button = parts(output)
        button("Finish").click()
        expect(output).to_contain_text("[0-1] waiting")
        button("Pause").click()
        expect(status).to_contain_text("Not paused yet")
    expect(status).to_have_text("Paused in step 0: on request")
    button("Continue").click()
    expect(status).to_contain_text("Running")
    lab.command(page, "notebook:interrupt-kernel")
    expect(status).to_have_text("Paused in step 0: on request")
    expect(panel.locator(".zs-silence")).to_be_hidden()
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(panel.locator(".zs-silence")).to_be_visible()
    expect(status).to_be_hidden()


def test_an_interrupt_cancels_the_cells_that_wait(page, lab):
    lab.notebook(page, [LOAD, f"%%zeroscope -n 2\nprint('begun')\n{WAIT.format('never')}", "print('next')"])
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    outputs = page.locator(".jp-Cell-outputArea")
    expect(outputs.nth(1)).to_contain_text("[0-1] begun", timeout=90_000)
    lab.command(page, "notebook:interrupt-kernel")
    expect(viewer_in(outputs.nth(1))).to_contain_text("interrupted")
    expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text("[ ]:")


@pytest.mark.slow
def test_the_controls_land_in_view_and_stay_where_they_are(page, lab):
    page.set_viewport_size({"width": 1366, "height": 700})
    body = "import time\ndef deeper():\n    a = b = c = d = 1\n    breakpoint()\nbreakpoint()\nprint('a\\nb')\ndeeper()"
    lab.notebook(page, [LOAD, f"%%zeroscope -n 2\n{body}" + "\n# more" * 45])
    lab.run(page, 0)
    page.locator(".cm-content").nth(1).click()
    page.keyboard.press("Shift+Enter")
    output = page.locator(".jp-Cell-outputArea").nth(1)
    panel, status, button = parts(output)
    expect(status).to_contain_text("breakpoint()", timeout=90_000)
    viewer_in(output)
    names = ("Continue", "Evaluate", "Peek")
    for name in names:
        expect(button(name)).to_be_in_viewport(ratio=1)

    panel.get_by_placeholder("A weight's name").fill("head.weight")
    button("Peek").click()
    expect(panel).to_contain_text("no weight is called head.weight")
    places = [button(name).bounding_box() for name in names]
    panel.get_by_placeholder("An expression").fill("time.sleep(2) or 6 * 7")
    button("Evaluate").click()
    expect(button("Continue")).to_be_disabled()
    expect(panel.locator("section > pre")).to_have_text(["42", "42"])
    expect(panel.locator("section > pre").first).to_be_in_viewport(ratio=1)
    button("Continue").click()
    expect(panel).to_contain_text("in deeper")
    expect(output).to_contain_text("[0-1] b")
    expect(panel.locator("section > pre")).to_have_count(0)
    assert [button(name).bounding_box() for name in names] == places
