"""The page at a laptop's size: its panes, its keys, its search and its charts."""

from dataclasses import replace
from itertools import combinations

import pytest
from msgspec import structs
from playwright.sync_api import expect

from tests.browser.chromium import cursor, on_store, viewer_in
from tests.support.synthetic import synthetic
from zeroscope.report import html
from zeroscope.trace.events import Kind
from zeroscope.trace.streams.definitions import StandIn
from zeroscope.trace.streams.merge import _stood_in
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Difference, Outcome, Quantity, Verification

RUN, VERDICT = synthetic(blocks=12)
USE = VERDICT.findings[0].moments[0].position


@pytest.fixture
def show(page, tmp_path):
    def opened(run=RUN, verdict=VERDICT):
        (path := tmp_path / "page.html").write_text(html.render(run, verdict), encoding="utf-8")
        # What a cell has of a window of 1366 by 700.
        page.set_viewport_size({"width": 930, "height": 520})
        page.goto(path.as_uri())
        return viewer_in(page)

    return opened


def test_the_pointer_and_the_keys_resize_a_pane_and_a_double_click_undoes_it(page, show):
    app = show()
    for name, pane, side in (("findings", ".findings", "width"), ("timeline", ".upper", "height")):
        edge, before = app.get_by_label(f"Resize the {name}"), app.locator(pane).bounding_box()[side]
        box = edge.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 60, y + 60, steps=2)
        page.mouse.up()
        assert app.locator(pane).bounding_box()[side] == pytest.approx(before + 60, abs=1)
        edge.press("ArrowLeft" if side == "width" else "ArrowUp")
        assert app.locator(pane).bounding_box()[side] == pytest.approx(before + 36, abs=1)
        edge.dblclick()
        assert app.locator(pane).bounding_box()[side] == before
    assert cursor(app) == (0, USE)


def test_the_keys_go_on_after_a_click_on_a_button_that_vanishes(page, show):
    app = show()
    page.keyboard.press("Home")
    (button := app.get_by_role("button", name="Back to this moment")).click()
    expect(button).to_have_count(0)
    page.keyboard.press("ArrowLeft")
    assert cursor(app) == (0, USE - 1)


def test_enter_in_the_search_selects_each_match_and_a_matched_module_is_open(page, show):
    app = show()
    page.keyboard.press("/")
    expect(app.get_by_role("searchbox")).to_be_focused()
    page.keyboard.type("down")
    for name in ("blocks.0.down", "blocks.1.down"):
        page.keyboard.press("Enter")
        selected = app.get_by_role("treeitem", selected=True)
        expect(selected).to_have_attribute("data-name", name)
        expect(selected).to_have_attribute("aria-expanded", "true")
        expect(app.locator(f'[data-name="{name}.weight"]')).to_be_attached()


def test_the_keys_step_on_after_a_dropdown_and_after_a_search(page, show):
    app = show()
    app.get_by_label("Rank", exact=True).focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    assert cursor(app) == (1, USE - 1)
    for moves, key in enumerate(("Enter", "Escape"), 2):
        page.keyboard.press("/")
        page.keyboard.type("down")
        page.keyboard.press(key)
        page.keyboard.press("ArrowLeft")
        assert cursor(app) == (1, USE - moves)
    expect(app.get_by_role("searchbox")).to_have_value("")


def test_a_searchs_first_match_comes_into_view_as_it_is_typed(page, show):
    app = show()
    page.keyboard.press("/")
    page.keyboard.type("down")
    expect(app.locator('[data-name="blocks.0.down"]')).to_be_in_viewport()


def test_on_a_narrow_page_the_menu_is_whole_and_a_line_link_scrolls_to_its_source(page, show):
    app = show()
    page.set_viewport_size({"width": 380, "height": 520})
    for name in ("Keys", "Share"):
        app.get_by_role("button", name=name).click()
        box = app.locator(".popup").bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 380
    page.keyboard.press("Escape")
    app.locator(".excerpt").get_by_role("button", name="train.py").click()
    expect(app.locator(".listing .here")).to_be_in_viewport()


def test_the_header_says_when_the_cpu_stood_in(show):
    expect(show().locator(".setting")).to_contain_text("2 ranks on CPU ·")
    about = structs.replace(RUN.about, remarks=tuple(_stood_in([StandIn("devices", "")])))
    expect(show(replace(RUN, about=about)).locator(".setting")).to_contain_text("on CPU, standing in for GPUs")


def test_a_long_path_gives_way_to_its_line_number(show):
    first = VERDICT.findings[0]
    site = structs.replace(first.site, file="/a/long/way/down" * 12 + "/train.py", line=35)
    header = show(RUN, structs.replace(VERDICT, findings=(structs.replace(first, site=site),))).locator(
        ".excerpt header"
    )
    is_whole = """(header) => {
        const range = document.createRange();
        range.selectNode([...header.querySelector(".link").childNodes].find((one) => one.data === ", line 35"));
        return range.getBoundingClientRect().right <= header.querySelector(".where").getBoundingClientRect().right + 1;
    }"""
    assert header.evaluate(is_whole)
    assert header.evaluate("(header) => header.scrollWidth <= header.clientWidth")


def test_the_resident_chart_has_event_numbers_steps_and_the_cursor(page, show):
    app = show()
    app.get_by_role("tab", name="Charts").click()
    expect(app.locator(".chart .annotation")).to_have_text(["step 0", "step 1", "step 2"])
    line = app.locator(".chart").evaluate("(chart) => chart.data[0]")
    assert line["x"] == [position for _, position in line["customdata"]]
    assert line["x"][-1] == len(RUN.ranks[0].rows) - 1
    area, (low, high) = app.locator(".nsewdrag").bounding_box(), (0, line["x"][-1])
    page.mouse.move(x := area["x"] + area["width"] * 0.25, y := area["y"] + area["height"] / 2)
    expect(app.locator(".hovertext").first).to_be_attached()
    page.mouse.click(x, y)
    expect(app.get_by_role("button", name="Back to this moment")).to_be_visible()
    assert cursor(app)[1] == pytest.approx(low + (high - low) * 0.25, abs=15)
    assert app.locator(".chart-cursor").bounding_box()["x"] == pytest.approx(x, abs=4)
    assert on_store(app, "({trace}) => trace.ranks[0].resident.peak < trace.unshardedBytes")
    expect(app.locator(".caption")).to_have_count(0)


def test_a_chart_has_room_and_its_labels_are_whole_and_apart(show):
    slow = [replace(rank, rows=rank.rows.copy()) for rank in RUN.ranks]
    for rank in slow:
        rank.rows["time"] *= 1000
    app = show(replace(RUN, ranks=slow))
    app.get_by_role("tab", name="Charts").click()
    for name, text in (("Resident", "unsharded size"), ("Gathered by", "blocks.0.up"), ("Waiting for", "rank 1")):
        app.get_by_role("button", name=name).click()
        expect(app.locator(".chart")).to_contain_text(text)
        labels = app.locator(".chart text").evaluate_all(
            "(all) => all.map((one) => ({text: one.textContent, ...one.getBoundingClientRect().toJSON()}))"
        )
        assert len(labels) > 4 and not [label for label in labels if "k ms" in label["text"]]
        assert app.locator(".nsewdrag").bounding_box()["height"] > 130
        frame = app.locator(".chart").bounding_box()
        assert all(frame["x"] <= one["left"] and one["right"] <= frame["x"] + frame["width"] for one in labels), name
        for one, other in combinations(labels, 2):
            across = min(one["right"], other["right"]) - max(one["left"], other["left"])
            down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
            assert across < 1 or down < 2, (name, one["text"], other["text"])


def verified(outcome, position=None):
    first = position and Difference(Quantity.OUTPUT, 1, 1, "2.0", "1.0", module="head", moment=Moment(1, position))
    told = Verification(outcome, "the output of `<b>head</b>` was compared", first)
    return replace(RUN, about=structs.replace(RUN.about, verification=told))


def test_the_first_difference_from_the_unsharded_run_is_a_click_away(page, show):
    position = int(RUN.ranks[1].positions(Kind.EXIT)[RUN.ranks[1].positions(Kind.EXIT) < USE - 40][-1])
    app = show(verified(Outcome.DIFFERENT, position))
    expect(app.locator(".verification")).to_contain_text("Differs from the unsharded run. The output of <b>head</b>")
    share = on_store(
        app,
        """({view: {value: [from, to]}, axis, trace}, position) =>
            (axis.value.at(trace.rank(1), position) - from) / (to - from)""",
        position,
    )
    plot = app.locator(".plot").bounding_box()
    page.mouse.move(x := plot["x"] + share * plot["width"], y := plot["y"] + 12)
    expect(app.get_by_role("tooltip")).to_contain_text("The first difference")
    page.mouse.click(x, y)
    assert cursor(app) == (1, position)
    page.keyboard.press("Home")
    app.get_by_role("button", name="first difference").click()
    assert cursor(app) == (1, position)
    expect(app.locator(".sentence")).to_have_text("Δ the output of head is 2.0; unsharded it is 1.0")


def test_an_outcome_with_no_difference_has_nothing_to_go_to(show):
    for outcome, label in ((Outcome.EQUAL, "Equal to the unsharded run."), (Outcome.INCONCLUSIVE, "Not verified.")):
        banner = show(verified(outcome)).locator(".verification")
        expect(banner).to_contain_text(label)
        expect(banner.get_by_role("button")).to_have_count(0)
