"""On real ranks: the viewer agrees with Python, and a cell's finding leads to its line."""

import random
from importlib.resources import files
from pathlib import Path

import pytest
from playwright.sync_api import expect

import zeroscope
from tests.browser.chromium import on_store, viewer_in
from zeroscope.analysis.state import weight_names

DEMOS = files("zeroscope") / "demos"
LOOKS = {"whole": "gathered", "sharded": "partitioned", "prefetching": "in flight"}
SENTENCES = "({trace}) => trace.ranks.flatMap((rank) => [...rank.events.kind.keys()].map((at) => trace.tell(rank, at)))"
RESIDENT = "({trace}) => trace.ranks.map((rank) => [...rank.resident.values])"
MARK = ".zeroscope-mark-error"


def follow(links, cell, line):
    """Clicks the first link, and waits until that line of that cell is selected."""
    links.first.click()
    links.page.wait_for_function(
        """(wanted) => {
            const notebook = jupyterapp.shell.currentWidget.content, editor = notebook.activeCell.editor;
            const {start, end} = editor.getSelection();
            const chosen = `${notebook.activeCellIndex}: ${editor.getLine(start.line).trim()}`;
            return editor.hasFocus() && start.column !== end.column && chosen === wanted;
        }""",
        arg=f"{cell}: {line.strip()}",
        timeout=20_000,
    )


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
    told = on_store(app, SENTENCES)
    shared = zeroscope.Trace(*trace._shared())
    assert told == [shared.events.tell(event) for event in shared.events]

    resident = on_store(app, RESIDENT)
    assert resident == [list(line.y[:-1]) for line in trace.charts.resident().data[:-1]]
    app.get_by_role("tab", name="Charts").click()
    expect(app.locator(".chart")).to_contain_text("unsharded size")

    *lines, unsharded = trace.charts.resident().data
    passes = max(max(line.y) for line in lines) > unsharded.y[0]
    expect(app.get_by_text("more than the unsharded size")).to_have_count(int(passes))

    def plotted(name):
        app.get_by_role("button", name=name).click()
        expect(app.get_by_role("button", name=name)).to_have_attribute("aria-pressed", "true")
        expect(app.locator(".chart .main-svg").first).to_be_attached()
        series = app.locator(".chart").evaluate(
            "(chart) => chart.data.map(({x, y}) => x.map((one, at) => [one, y[at]]))"
        )
        return [sorted(map(tuple, points)) for points in series]

    for name, figure in (("Gathered by", trace.charts.gathered()), ("Waiting for", trace.charts.waiting())):
        assert plotted(name) == [sorted(zip(series.x, series.y, strict=True)) for series in figure.data]


def test_a_magic_cells_finding_lands_in_view_and_marks_its_line_in_an_earlier_cell(page, lab):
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
    page.set_viewport_size({"width": 1366, "height": 700})
    lab.notebook(page, ["%load_ext zeroscope", model, cell.replace("import deepspeed", "import deepspeed" + "\n" * 45)])
    for index in range(2):
        lab.run(page, index)
    page.locator(".cm-content").last.click()
    page.keyboard.press("Shift+Enter")
    app = viewer_in(page)
    expect(app.get_by_role("treeitem", selected=True)).to_have_attribute("data-name", "embedding.weight")
    # The report stays where it landed after JupyterLab has done its own scrolling.
    page.wait_for_timeout(1500)
    for part in (".title", ".excerpt", ".advice", ".label.picked", ".item[aria-selected=true]"):
        expect(app.locator(part).first).to_be_in_viewport(ratio=0.99)
    follow(app.locator(".excerpt .link"), 1, model.splitlines()[-1])
    expect(page.locator(MARK)).to_have_text("self.embedding.weight**2")
    page.locator(MARK).hover()
    expect(page.locator(".zeroscope-hover")).to_contain_text("embedding.weight was used while partitioned")
    follow(app.locator(".story .link"), 2, cell.splitlines()[-2])


@pytest.mark.slow
def test_a_finding_leads_to_its_line_though_that_is_filtered_edited_or_copied(page, lab):
    line = f'raise KeyError(dict(password="fake-planted-value", path="{Path.home()}/weights.pt"))'
    page.set_default_timeout(150_000)
    lab.notebook(page, ["%load_ext zeroscope", f"%%zeroscope -n 1\nsize = 1\n{line}\nsize = 2"])
    app = viewer_in([lab.run(page, index) for index in range(2)][-1])
    expect(app.locator(".excerpt")).to_contain_text('password="<secret>"')
    expect(app.locator(".excerpt")).not_to_contain_text(f"{Path.home()}/")
    follow(app.locator(".excerpt .link"), 1, line)
    expect(page.locator(MARK)).to_have_count(1)

    for command in ("copy-cell", "paste-cell-above"):
        lab.command(page, f"notebook:{command}")
    for index in (0, 1):
        follow(viewer_in(page, index).locator(".excerpt .link"), index + 1, line)
    page.keyboard.insert_text("more = 3\nraise KeyError(size)")
    expect(page.locator(".jp-Cell").nth(2).locator(MARK)).to_have_count(0)
    expect(page.locator(".jp-Cell").nth(1).locator(MARK)).to_have_count(1)
    follow(viewer_in(page, 1).locator(".excerpt .link"), 2, "raise KeyError(size)")


def test_a_weight_that_is_cut_twice_has_true_numbers(page, tmp_path):
    def program():
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = torch.nn.Sequential(torch.nn.Linear(32, 96, bias=False), torch.nn.Linear(96, 32, bias=False))
        parallelize_module(model, mesh["tp"], {"1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])(torch.ones(2, 32))

    trace = zeroscope.run(program, 4, quiet=True, timeout=120)
    told = [trace.events.tell(event) for event in trace.events]
    assert any(one.startswith("rank 0 gathers `1.weight`, 6.14 kB from 2 shards") for one in told)
    assert "rank 0 cuts `1.weight` into 2 shards and keeps one, in `parallelize_module`" in told
    (path := tmp_path / "page.html").write_text(trace.report("html"), "utf-8")
    page.goto(path.as_uri())
    app = viewer_in(page)
    assert on_store(app, SENTENCES) == told
    assert on_store(app, RESIDENT) == [list(line.y[:-1]) for line in trace.charts.resident().data[:-1]]
    expect(app.locator(".seen")).to_contain_text("[32, 48] on this rank once gathered")
    expect(app.locator(".weight")).to_contain_text("keeps [16, 48], and has [32, 48] once gathered")
    expect(app.locator(".weight .joined")).to_have_text("rank 2")
    expect(app.locator(".weight .shards span").last).to_have_attribute(
        "title", "rank 3: [16, 48], along dimension 0, 16 to 31; along dimension 1, 48 to 95"
    )
