"""The plotly figures."""

from dataclasses import replace

import numpy as np

from tests.support.synthetic import shortened, synthetic
from zeroscope.analysis.state import resident_bytes
from zeroscope.report.charts import Charts
from zeroscope.trace.events import Kind


def test_a_long_series_is_thinned_and_keeps_its_extremes():
    run, _ = synthetic(blocks=10, steps=30)
    sizes = resident_bytes(run, run.ranks[0])[1]
    first, _, whole = Charts(run).resident().data
    assert len(first.y) <= 2002 < len(sizes)
    assert (min(first.y), max(first.y), first.y[-1]) == (sizes.min(), sizes.max(), sizes[-1])
    assert whole.y[0] == sum(weight.nbytes for weight in run.catalog.parameters)


def test_gathers_add_up_by_module_and_labels_stay_text():
    (bars,) = Charts(synthetic(blocks=1, steps=3, text="<b>")[0]).gathered(rank=1).data
    assert dict(zip(bars.y, bars.x, strict=True)) == {
        "blocks.0.up&lt;b&gt;": 6 * 4 * (256 * 64 + 256),
        "blocks.0.down": 6 * 4 * (256 * 64 + 64),
    }


def test_only_waits_for_gathers_count():
    run, _ = synthetic(blocks=1, steps=2)
    for rank in run.ranks:
        rank.rows["time"] = (rank.rows["kind"] == Kind.DONE).cumsum() * 1000
    assert [(bars.x, bars.y) for bars in Charts(run).waiting().data] == [((0, 1), (4.0, 4.0))] * 2


def test_the_set_up_counts_as_no_step():
    run, _ = synthetic(blocks=1, steps=3)
    for rank in run.ranks:
        rank.rows = np.delete(rank.rows, rank.positions(Kind.PHASE)[:4])  # What step 0 did is now set-up.
        rank.rows["time"] = (rank.rows["kind"] == Kind.DONE).cumsum() * 1000
    charts = Charts(replace(run, ranks=[replace(rank) for rank in run.ranks]))
    assert [(bars.x, bars.y) for bars in charts.waiting().data] == [((1, 2), (4.0, 4.0))] * 2
    assert max(charts.gathered().data[0].x) == 4 * 4 * (256 * 64 + 256)


def test_steps_that_were_left_out_are_covered():
    run, _ = shortened()
    (cover,) = Charts(run).resident().layout.shapes
    times = run.ranks[0].rows["time"] / 1e6
    assert cover.label.text == "steps 5 to 53 left out"
    assert cover.x1 - cover.x0 == np.diff(times).max()
