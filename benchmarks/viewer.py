"""The viewer's sizes, and its speed on a made-up run of a million events, 8 ranks and 1,000 weights.

python benchmarks/viewer.py
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, Page

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.browser.chromium import launch, on_store, viewer_in
from tests.browser.synthetic import synthetic
from zeroscope.report import html
from zeroscope.report.bundle import mimebundle
from zeroscope.report.envelope import count_events

LOADS, FRAMES = 5, 90
WATCH_FIRST_PAINT = """(function look() {
    const painted = document.querySelector("[data-zeroscope]")?.shadowRoot?.querySelector("canvas[data-painted]");
    if (painted) window.firstPaint = performance.now();
    else requestAnimationFrame(look);
})()"""
# A frame runs from the gesture until its pixels exist: reading one back makes Chromium finish drawing. The wait
# for the screen's next refresh is left out.
TIME_FRAMES = """async (app, [gesture, count]) => {
    const store = app.getRootNode().host.zeroscope.store.value;
    const pen = app.querySelector(".plot canvas").getContext("2d");
    const times = [];
    let painted = 0;
    // Each painting sets the transform once.
    pen.setTransform = (...matrix) => {
        painted = performance.now();
        Object.getPrototypeOf(pen).setTransform.apply(pen, matrix);
    };
    for (let frame = 0; frame < count; frame++) {
        const way = Math.floor(frame / 15) % 2 ? 1 : -1;
        let start, end;
        requestAnimationFrame(() => (start = performance.now()));
        const before = performance.now();
        if (gesture === "zoom") store.zoom(1.4 ** way);
        else store.pan(0.005 * way);
        await Promise.resolve();
        const updating = performance.now() - before;
        await new Promise((done) => requestAnimationFrame(() => {
            pen.getImageData(0, 0, 1, 1);
            app.getBoundingClientRect();
            end = performance.now();
            setTimeout(done);
        }));
        if (painted >= start && painted <= end) times.push(updating + end - start);
    }
    return times;
}"""
OPEN_EVERYTHING = """(store) => {
    const keys = new Set(store.trace.tree.byKey.keys());
    [store.open.value, store.shown.value] = [keys, keys];
    if (store.lanes.value.length > 1) store.flip("0 weights");
}"""


def load(browser: Browser, path: Path) -> tuple[Page, float]:
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    page.add_init_script(WATCH_FIRST_PAINT)
    page.goto(path.as_uri())
    return page, page.wait_for_function("window.firstPaint").json_value()


def row(measure: str, value: float, target: float, unit: str) -> None:
    print(f"| {measure} | {value:,.0f} {unit} | {target:,} {unit} | {value / target:.2f} |", flush=True)


def speed(browser: Browser, path: Path, name: str) -> None:
    paints = []
    for _ in range(LOADS):
        page, milliseconds = load(browser, path)
        paints.append(milliseconds)
        page.close()
    row(f"First paint, {name}", statistics.median(paints), 2000, "ms")
    page, _ = load(browser, path)
    app, worst = viewer_in(page), 0.0
    for prepare in ("() => {}", OPEN_EVERYTHING):
        on_store(app, prepare)
        for gesture in ("zoom", "pan"):
            on_store(app, "(store) => { store.fit(); store.zoom(0.8); }")
            times = app.evaluate(TIME_FRAMES, [gesture, FRAMES])
            if len(times) < 0.9 * FRAMES:
                sys.exit(f"only {len(times)} of {FRAMES} frames were painted while they were timed")
            worst = max(worst, statistics.quantiles(times, n=20)[-1])
    row(f"Pan or zoom frame, {name}", worst, 33, "ms")
    page.close()


def main() -> None:
    small = synthetic()
    alike, unlike = (synthetic(8, 250, 11, odd=odd) for odd in ((), tuple(range(8))))
    print(f"Small: {count_events(small[0]):,} events. Large: {count_events(alike[0]):,} events.")
    print(f"First paint is the median of {LOADS} loads. A frame is the 95th percentile of {FRAMES}, for the slowest of")
    print("panning and zooming, with the tree as it opens and with all of it open.\n")
    print("| Measure | Result | Target | Ratio |\n|---|---|---|---|")
    row("Standalone page, small run", len(html.render(*small).encode()) / 1000, 2000, "kB")
    for name, made, target in (("small", small, 300), ("large", alike, 5000)):
        row(f"Added to a notebook, {name} run", len(json.dumps(mimebundle(*made), indent=1)) / 1000, target, "kB")
    with tempfile.TemporaryDirectory() as folder, launch() as browser:
        for name, made in (("8 ranks alike", alike), ("8 ranks that all differ", unlike)):
            (path := Path(folder) / "page.html").write_text(html.render(*made), "utf-8")
            speed(browser, path, name)


if __name__ == "__main__":
    main()
