"""On real ranks: the viewer agrees with Python, and a cell's finding leads to its line."""

import random
from importlib.resources import files

import pytest
from playwright.sync_api import expect

import zeroscope
from tests.browser.chromium import on_store, viewer_in
from zeroscope.analysis.state import weight_names

DEMOS = files("zeroscope") / "demos"
LOOKS = {"whole": "gathered", "sharded": "partitioned", "prefetching": "in flight"}


@pytest.fixture(scope="module", params=["hang", "lost_write", "tensor_parallel"])
def trace(request):
    return zeroscope.run(str(DEMOS / f"{request.param}.py"), 2, quiet=True, timeout=120)


@pytest.fixture
def app(page, trace, tmp_path):
    (path := tmp_path / "page.html").write_text(trace.report("html"), "utf-8")
    page.set_viewport_size({"width": 1400, "height": 3000})
    page.goto(path.as_uri())
    return viewer_in(page)


def test_the_tree_shows_what_state_at_gives(app, trace):
    app.get_by_role("searchbox").fill(".")
    chance = random.Random(0)
    move = """async (store, [rank, position]) => {
        store.moveTo({rank, position});
        await new Promise(requestAnimationFrame);
    }"""
    read = "(all) => all.map((one) => [one.closest('.item').dataset.name, one.textContent])"
    names = {name for tied in weight_names(trace.run.catalog) for name in tied}
    for rank in trace.run.ranks:
        for position in chance.sample(range(len(rank.rows)), min(len(rank.rows), 12)):
            on_store(app, move, [rank.rank, position])
            shown = dict(app.locator(".item .state").evaluate_all(read))
            assert set(shown) == names
            states = {name: LOOKS.get(look, look) for name, look in shown.items() if look != "absent"}
            assert states == trace.state_at(rank.rank, position).weights


def test_every_sentence_and_chart_equals_pythons(app, trace):
    told = on_store(
        app,
        "({trace}) => trace.ranks.flatMap((rank) => [...rank.events.kind.keys()].map((at) => trace.tell(rank, at)))",
    )
    shared = zeroscope.Trace(*trace._shared())
    assert told == [shared.events.tell(event) for event in shared.events]

    resident = on_store(app, "({trace}) => trace.ranks.map((rank) => [...rank.resident.values])")
    assert resident == [list(line.y[:-1]) for line in trace.charts.resident().data[:-1]]
    app.get_by_role("tab", name="Charts").click()
    expect(app.locator(".chart")).to_contain_text("unsharded size")

    def plotted(name):
        app.get_by_role("button", name=name).click()
        expect(app.get_by_role("button", name=name)).to_have_attribute("aria-pressed", "true")
        series = app.locator(".chart").evaluate(
            "(chart) => chart.data.map(({x, y}) => x.map((one, at) => [one, y[at]]))"
        )
        return [sorted(map(tuple, points)) for points in series]

    for name, figure in (("Gathered by", trace.charts.gathered()), ("Waiting for", trace.charts.waiting())):
        assert plotted(name) == [sorted(zip(series.x, series.y, strict=True)) for series in figure.data]


def test_a_magic_cells_finding_leads_to_its_line_in_an_earlier_cell(page, lab):
    model = """from torch import nn

class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 8)

    def size(self):
        return (self.embedding.weight**2).sum(dim=1)"""
    cell = """%%zeroscope -n 2
import deepspeed

model = Codebook()
deepspeed.initialize(model=model, config={"train_batch_size": 2, "zero_optimization": {"stage": 3}})
model.size()"""
    page.set_default_timeout(150_000)
    lab.notebook(page, ["%load_ext zeroscope", model, cell])
    app = viewer_in([lab.run(page, index) for index in range(3)][-1])
    expect(app.get_by_role("treeitem", selected=True)).to_have_attribute("data-name", "embedding.weight")
    chosen = """() => {
        const notebook = jupyterapp.shell.currentWidget.content, editor = notebook.activeCell.editor;
        return `${notebook.activeCellIndex}: ${editor.getLine(editor.getSelection().start.line).trim()}`;
    }"""
    for link, index, line in (
        (".excerpt .link", 1, model.splitlines()[-1]),
        (".story .link", 2, cell.splitlines()[-2]),
    ):
        app.locator(link).first.click()
        page.wait_for_function(f"(wanted) => ({chosen})() === wanted", arg=f"{index}: {line.strip()}", timeout=20_000)


def test_a_finding_leads_to_its_line_though_the_report_has_that_line_filtered(page, lab):
    line = 'raise KeyError(dict(password="fake-planted-value"))'
    page.set_default_timeout(150_000)
    lab.notebook(page, ["%load_ext zeroscope", f"%%zeroscope -n 1\nsize = 1\n{line}\nsize = 2"])
    app = viewer_in([lab.run(page, index) for index in range(2)][-1])
    expect(app.locator(".excerpt")).to_contain_text('password="<secret>"')
    app.locator(".excerpt .link").first.click()
    page.wait_for_function(
        """(line) => {
            const editor = jupyterapp.shell.currentWidget.content.activeCell.editor;
            return editor.getLine(editor.getSelection().start.line) === line;
        }""",
        arg=line,
        timeout=15_000,
    )
