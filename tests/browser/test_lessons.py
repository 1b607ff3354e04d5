"""The parts of the lessons that need a browser: the panel of lesson 3 and the sliders of lesson 4."""

import nbformat
import pytest
from playwright.sync_api import expect

from notebooks.execute import LESSONS
from tests.browser.chromium import viewer_in

RUN_MS = 120_000


def cells(number, *parts):
    """The code cells of a lesson that hold these texts."""
    sources = [cell.source for cell in nbformat.read(LESSONS[number - 1], 4).cells if cell.cell_type == "code"]
    return [next(source for source in sources if part in source) for part in parts]


@pytest.mark.slow
def test_the_panel_follows_a_weight_as_lesson_3_says(page, lab):
    lab.notebook(page, cells(3, "%load_ext", "def train", "%%zeroscope"))
    for index in range(3):
        output = lab.run(page, index)
    panel = output.locator(".zeroscope-panel")
    status = panel.locator(".zs-headline")
    expect(status).to_contain_text("middle.weight is partitioned (deepspeed.initialize)")

    panel.get_by_placeholder("A weight's name").fill("middle.weight")
    panel.get_by_role("button", name="Peek").click()
    expect(panel.locator(".zeroscope-peek")).to_contain_text("elements 5 to 8")
    for reason in ("gathered (deepspeed", "partitioned (deepspeed", "gathered (forward hook)", "breakpoint()"):
        panel.get_by_role("button", name="Continue").click()
        expect(status).to_contain_text(reason)
    panel.get_by_role("button", name="Finish").click()
    expect(panel).to_have_count(0)
    expect(viewer_in(output)).to_contain_text("no errors or warnings", ignore_case=True)


@pytest.mark.slow
def test_a_slider_of_lesson_4_makes_a_new_run(page, lab):
    lab.notebook(page, cells(4, "def measure", "def slider"))
    for index in range(2):
        output = lab.run(page, index)
    expect(output).to_contain_text("gathers after them: 0", timeout=RUN_MS)
    output.locator(".noUi-handle").nth(1).press("End")
    expect(output).to_contain_text("gathers in the passes: 0", timeout=RUN_MS)
    expect(output.locator("img")).to_have_count(1)
