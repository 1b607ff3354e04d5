"""The standalone page, driven as a reader would drive it."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec import structs
from playwright.sync_api import expect

from tests.browser.chromium import cursor, on_store, viewer_in
from tests.support.synthetic import synthetic
from zeroscope.analysis.state import state_at
from zeroscope.report import html
from zeroscope.report.mimebundle import mimebundle
from zeroscope.trace import file
from zeroscope.trace.events import Kind, Phase

RUN, VERDICT = synthetic()
ERROR, WARNING = VERDICT.findings
USE = ERROR.moments[0].position
MARKUP = "</script><!--<script><img src=x onerror=window.attacked=1>{{viewer}}$&"


@pytest.fixture
def show(page, tmp_path):
    def opened(run=RUN, verdict=VERDICT):
        path = tmp_path / "page.html"
        path.write_text(html.render(run, verdict), encoding="utf-8")
        page.goto(path.as_uri())
        return viewer_in(page)

    return opened


def view(app):
    return on_store(app, "(store) => store.view.value")


def test_it_opens_on_the_first_finding_and_makes_no_request(page, show, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    app = show()
    assert cursor(app) == (0, USE)
    expect(app.locator(".excerpt mark")).to_have_text("model.blocks[-1].up.weight.norm()")
    expect(app.locator(".listing .here")).to_have_attribute("data-line", "5")
    selected = app.get_by_role("treeitem", selected=True)
    expect(selected).to_have_attribute("data-name", "blocks.5.up.weight")
    expect(selected).to_contain_text("[256, 64][8192]partitioned")
    expect(app.locator("footer")).to_contain_text("source (train.py) and 1 line of output. No tensor values.")
    for chart, text in (
        ("Resident bytes", "unsharded size"),
        ("Gathered by", "blocks.0.up"),
        ("Waiting for", "rank 1"),
    ):
        app.get_by_role("tab", name="Charts").click()
        app.get_by_role("button", name=chart).click()
        expect(app.locator(".chart")).to_contain_text(text)
    assert requests == [page.url]
    assert (tmp_path / "page.html").stat().st_size < 2_000_000
    assert page.evaluate("window.Plotly") is None


def test_a_finding_and_its_places_move_every_pane(show):
    app = show()
    app.get_by_role("button", name="last gathered").click()
    assert cursor(app) == (0, ERROR.places[1].moment.position)
    expect(app.locator(".sentence")).to_contain_text("gathers blocks.5.up.weight, 65.5 kB from 2 shards, because")
    expect(app.get_by_role("treeitem", selected=True)).to_contain_text("gathered")
    expect(app.locator(".listing .here")).to_have_attribute("data-line", "3")
    app.get_by_role("button", name="blocks.0.down.weight was used").click()
    assert cursor(app) == (0, WARNING.moments[0].position)
    expect(app.get_by_role("treeitem", selected=True)).to_have_attribute("data-name", "blocks.0.down.weight")


def test_the_keys_step_by_event_module_step_weight_rank_and_finding(page, show):
    app = show()

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return RUN.event(*cursor(app))

    assert after("ArrowLeft").position == USE - 1
    assert after("p", ",").position == ERROR.places[0].moment.position
    assert after("p", "n").position == WARNING.moments[0].position
    assert after("Shift+ArrowRight").kind is Kind.ENTER
    assert [(one.step, one.detail.phase) for one in (after("["), after("["))] == [
        (2, Phase.FORWARD),
        (1, Phase.FORWARD),
    ]
    assert after("]", "ArrowDown")[:2] == (1, after().position)
    assert after("End", "ArrowRight").position == len(RUN.ranks[1].rows) - 1
    assert after("Home", "ArrowLeft").position == 0
    page.keyboard.press("Space")
    expect(app.locator(".position")).to_contain_text("event 2 ")
    app.get_by_role("button", name="Pause").click()
    expect(app.get_by_role("button", name="Play")).to_be_visible()


def test_the_timeline_zooms_pans_and_tells_what_is_under_the_pointer(page, show):
    app = show()
    plot, row = app.locator(".plot").bounding_box(), app.locator(".label.picked").bounding_box()
    x, y = plot["x"] + plot["width"] / 2, row["y"] + row["height"] / 2
    page.mouse.move(x, y)
    expect(app.get_by_role("tooltip")).to_contain_text("releases blocks.5.up.weight")
    start, end = view(app)
    page.mouse.down()
    page.mouse.move(x + plot["width"] / 4, y, steps=3)
    page.mouse.up()
    assert view(app) == pytest.approx([start - (end - start) / 4, end - (end - start) / 4], abs=0.5)
    assert cursor(app) == (0, USE)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.mouse.click(x, y)
    assert view(app)[1] - view(app)[0] < 0.8 * (end - start)
    assert cursor(app) != (0, USE)
    app.get_by_role("button", name="Time", exact=True).click()
    app.get_by_role("button", name="Show the whole run").click()
    assert view(app)[1] > RUN.ranks[0].rows["time"][-1]


def test_ranks_that_did_the_same_share_a_lane(show):
    app = show(*synthetic(ranks=4, odd=(2,)))
    expect(app.locator(".label.head")).to_have_text(["ranks 0-1, 3alike", "rank 2≠ differs"])
    app.get_by_label("Fold ranks").uncheck()
    assert on_store(app, "({lanes}) => lanes.value.map((lane) => lane.odd)") == [False, False, True, False]


def test_a_wait_on_one_rank_is_no_difference_and_shifts_nothing(show):
    run, verdict = synthetic(faulty=False)
    other = run.ranks[1]
    other.rows = np.delete(other.rows, other.positions(Kind.WAIT, Kind.DONE)[::3])
    app = show(run, verdict)
    expect(app.locator(".label.head")).to_have_text(["ranks 0-1alike"])
    position = int(run.ranks[0].positions(Kind.STATE)[-1])
    on_store(app, "(store, position) => store.moveTo({rank: 0, position})", position)
    app.get_by_label("Rank", exact=True).select_option("1")
    assert cursor(app) == (1, other.positions(Kind.STATE)[-1])


def test_a_replaced_weight_is_in_the_tree_only_for_a_finding(show):
    run, verdict = synthetic()
    weights = run.catalog.parameters
    for index in (20, 21):
        weights[index] = structs.replace(weights[index], replaced=True)
    app = show(run, verdict)
    app.get_by_role("searchbox").fill("5.up")
    expect(app.get_by_role("tree").locator(".name")).to_have_text(
        ["Net", "blocks", "blocks.5", "up", "weight (replaced)"]
    )


def test_the_tree_folds_like_blocks_rolls_badges_up_and_searches(page, show):
    app = show()
    tree = app.get_by_role("tree")
    tree.focus()
    page.keyboard.press("Home")
    expect(tree.locator('[data-name="Net"] .badge')).to_have_text("2")
    for key in ("ArrowDown", "ArrowDown", "ArrowLeft"):
        page.keyboard.press(key)
    expect(tree.locator('[data-name="blocks.0"]')).to_have_attribute("aria-expanded", "false")
    tree.get_by_text("4 more Block").click()
    expect(tree.locator('[data-name="blocks.3"]')).to_be_visible()
    app.get_by_role("searchbox").fill("4.DOWN.b")
    expect(tree.locator(".name")).to_have_text(["Net", "blocks", "blocks.4", "down", "bias"])
    assert cursor(app) == (0, USE)


def test_a_clean_run_says_what_was_checked_after_what_was_not(show):
    run, verdict = synthetic(faulty=False)
    app = show(run, structs.replace(verdict, unseen=("Rank 1 was lost.",)))
    expect(app.locator(".findings > *")).to_have_text(
        ["Not seen: Rank 1 was lost.", f"No errors or warnings in what was seen{verdict.watched[0]}"]
    )


def test_many_things_not_seen_leave_the_finding_in_view_and_open_in_full(page, show):
    page.set_viewport_size({"width": 1366, "height": 768})
    run, verdict = synthetic()
    app = show(run, structs.replace(verdict, unseen=tuple(f"Part {n}. {'More of it. ' * 25}" for n in range(5))))
    expect(app.locator(".finding .title").first).to_be_in_viewport(ratio=1)
    item, is_cut = app.locator(".unseen li").last, "(item) => item.scrollWidth > item.clientWidth"
    assert item.evaluate(is_cut)
    app.get_by_role("button", name="Show in full").click()
    expect(app.get_by_role("button", name="Show less")).to_be_visible()
    assert not item.evaluate(is_cut)


def test_it_follows_the_theme_and_fits_700_pixels(page, show):
    page.set_viewport_size({"width": 700, "height": 900})
    app = show()
    corner = "(canvas) => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[0]"
    assert app.locator(".plot canvas").evaluate(corner) > 200
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"(canvas) => ({corner})(canvas) < 60", arg=app.locator(".plot canvas").element_handle())
    panes = app.locator(".top, .findings, .stepper, .timeline, .tabs, .bar, footer")
    assert (
        panes.evaluate_all("(all) => all.filter((one) => one.scrollWidth > one.clientWidth || one.clientWidth > 700)")
        == []
    )


def test_markup_in_names_source_and_output_stays_text(page, show):
    app = show(*synthetic(text=MARKUP))
    for part in (".title >> nth=0", ".excerpt", ".why", ".story", ".snippet", ".sentence", ".labels", ".nodes"):
        expect(app.locator(part)).to_contain_text(MARKUP)
    for tab in ("Source", "Events", "Output", "Run", "Charts"):
        app.get_by_role("tab", name=tab).click()
        if tab == "Charts":
            app.get_by_role("button", name="Gathered by").click()
        expect(app.get_by_role("tabpanel")).to_contain_text(MARKUP)
    assert MARKUP in page.title()
    assert page.locator("img").count() == 0 and page.evaluate("window.attacked") is None


@pytest.mark.parametrize("scripts", [True, False])
def test_a_cells_html_shows_the_viewer_or_else_the_findings_and_a_picture(browser, tmp_path, scripts):
    (path := tmp_path / "cell.html").write_text(
        "<meta charset=utf-8>" + mimebundle(*synthetic(text=MARKUP))["text/html"], "utf-8"
    )
    with browser.new_context(java_script_enabled=scripts) as context:
        page = context.new_page()
        page.goto(path.as_uri())
        expect(viewer_in(page) if scripts else page.locator("pre")).to_contain_text("was used while partitioned")
        expect(page.locator("img")).to_be_visible(visible=not scripts)
        assert page.locator("img").evaluate("(image) => [image.naturalWidth, window.attacked]") == [1000, None]


def test_the_share_menu_hands_over_each_format(page, show, tmp_path):
    app = show()
    app.get_by_role("button", name="Share").click()

    def saved(choice):
        with page.expect_download() as download:
            app.get_by_role("button", name=choice).click()
        download.value.save_as(path := tmp_path / download.value.suggested_filename)
        return path

    app.get_by_role("button", name="Copy as Markdown").click()
    expect(app.locator(".popup").get_by_role("status")).to_contain_text("Copied")
    assert "was used while partitioned" in page.evaluate("navigator.clipboard.readText()")
    assert ElementTree.parse(saved("Save a picture")).getroot().tag.endswith("svg")
    assert json.loads(saved("Save for Perfetto").read_text())["traceEvents"]
    assert file.load(saved("Save the trace file"))[1] == VERDICT
    copy = saved("Save as a page")
    assert file.load(copy)[1] == VERDICT
    page.goto(copy.as_uri())
    viewer_in(page).get_by_role("tab", name="Charts").click()
    expect(page.locator(".chart")).to_contain_text("unsharded size")


def test_an_excerpt_says_so_and_shows_the_true_state(page, tmp_path):
    run, verdict = synthetic(blocks=20, steps=40)
    (path := tmp_path / "cell.html").write_text(
        "<meta charset=utf-8>" + mimebundle(run, verdict, 60_000)["text/html"], "utf-8"
    )
    page.goto(path.as_uri())
    app = viewer_in(page)
    expect(app.locator(".banner")).to_contain_text(f"of {2 * len(run.ranks[0].rows):,} events")
    expect(app.locator(".sentence")).to_contain_text("reads blocks.19.up.weight with norm while it is partitioned")
    expect(app.locator(".position")).to_contain_text(
        f"step {state_at(run, 0, verdict.findings[0].moments[0].position).step} "
    )
    app.get_by_role("button", name="Share").click()
    expect(app.get_by_role("button", name="Perfetto")).to_have_count(0)
    expect(app.locator(".popup")).to_contain_text("--format perfetto")
    with page.expect_download() as download:
        app.get_by_role("button", name="Save as a page").click()
    download.value.save_as(copy := tmp_path / download.value.suggested_filename)
    page.goto(copy.as_uri())
    expect(viewer_in(page).locator(".banner")).to_contain_text("Part of the run")
    assert page.title() == "blocks.19.up.weight was used while partitioned · zeroscope"
