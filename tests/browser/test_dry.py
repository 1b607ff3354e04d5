"""The viewer on a dry run."""

from playwright.sync_api import expect

from tests.browser.chromium import on_store, viewer_in
from tests.integration.dry.test_sizes import large
from zeroscope.formatting import bytes_text
from zeroscope.report.pieces import memory


def test_the_memory_chart_follows_the_cursor_and_a_weight_shows_all_its_shards(page, run_program, tmp_path):
    trace = run_program(large(tokens=1024), 1024, dry=True, gpu_memory="24GB").trace
    (path := tmp_path / "page.html").write_text(trace.report("html"), "utf-8")
    page.goto(path.as_uri())
    app = viewer_in(page)
    expect(app.locator(".setting")).to_contain_text("a dry run of 1,024 ranks")
    table, part = app.get_by_role("tabpanel", name="Memory"), trace.memory.largest[0].part
    for name, size, _ in memory.table(trace.memory):
        expect(table.locator(".parts tr").filter(has_text=name)).to_contain_text(bytes_text(size))
    expect(table).to_contain_text(f"{bytes_text(trace.memory.largest[0].nbytes)}{memory.NAMES.get(part, part)}")
    expect(table.locator(".traffic tr")).to_have_count(len(trace.memory.traffic))
    app.get_by_role("tab", name="Modules").click()
    expect(app.get_by_title("1,023 more shards").first).to_be_visible()
    app.get_by_role("button", name="peak").click()
    expect(app.locator(".readout")).to_contain_text(f"At the cursor {bytes_text(trace.memory.peak_bytes)}")
    expect(app.locator(".chart")).to_contain_text("a GPU of 25.4 GB")
    expect(app.locator(".banner.clean")).to_contain_text("to spare: on batches of [4, 1024, 16384]")
    at_peak = app.locator(".chart-cursor").bounding_box()["x"]
    on_store(app, "(store) => store.jump({rank: 0, position: 20})")
    expect(app.locator(".readout")).to_contain_text("optimizer 0 B")
    assert app.locator(".chart-cursor").bounding_box()["x"] < at_peak
