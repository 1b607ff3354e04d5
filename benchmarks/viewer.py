"""The viewer's sizes, and its speed on a made-up run of a million events, 8 ranks and 1,000 weights.

python benchmarks/viewer.py
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, Page
from rows import Row

sys.path.insert(0, str(Path(__file__).parents[1]))

import zeroscope
from tests.browser.chromium import launch, on_store, viewer_in
from tests.support.synthetic import synthetic
from zeroscope.report import html
from zeroscope.report.mimebundle import mimebundle
from zeroscope.report.viewer_payload import count_events

DRY_PROGRAM = Path(__file__).with_name("dry_program.py")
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


def load(browser: Browser, path: Path) -> tuple[Page, Callable[[], float]]:
    """A painted page, and a clock of the milliseconds that its main thread has computed for."""
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.add_init_script(WATCH_FIRST_PAINT)
    page.goto(path.as_uri())
    page.wait_for_function("window.firstPaint")

    def computed() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return 1000 * next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    return page, computed


def row(measure: str, value: float, unit: str, computed: float | None = None) -> None:
    thread = "" if computed is None else f"{computed:,.0f} ms"
    print(f"| {measure} | {value:,.0f} {unit} | {thread} |", flush=True)


def speed(browser: Browser, path: Path, name: str) -> None:
    paints, costs = [], []
    for _ in range(LOADS):
        page, computed = load(browser, path)
        paints.append(page.evaluate("window.firstPaint"))
        costs.append(computed())
        page.close()
    row(f"First paint, {name}", statistics.median(paints), "ms", statistics.median(costs))
    page, computed = load(browser, path)
    app, frames, costs = viewer_in(page), [], []
    for prepare in ("() => {}", OPEN_EVERYTHING):
        on_store(app, prepare)
        for gesture in ("zoom", "pan"):
            on_store(app, "(store) => { store.fit(); store.zoom(0.8); }")
            before = computed()
            times = app.evaluate(TIME_FRAMES, [gesture, FRAMES])
            costs.append((computed() - before) / FRAMES)
            if len(times) < 0.8 * FRAMES:
                sys.exit(f"only {len(times)} of {FRAMES} frames were painted while they were timed")
            frames.append(statistics.quantiles(times, n=20)[-1])
    row(f"Pan or zoom frame, {name}", max(frames), "ms", max(costs))
    page.close()


def dry_page() -> Row:
    """Loads of the two pages take turns."""
    large = zeroscope.run(DRY_PROGRAM, 1024, dry=True, gpu_memory="80GB", quiet=True)
    paints: dict[str, list[float]] = {"small": [], "large": []}
    with tempfile.TemporaryDirectory() as folder, launch() as browser:
        Path(folder, "small.html").write_text(html.render(*synthetic()), "utf-8")
        Path(folder, "large.html").write_text(large.report("html"), "utf-8")
        for name in [*paints] * LOADS:
            page, _ = load(browser, Path(folder, f"{name}.html"))
            paints[name].append(page.evaluate("window.firstPaint"))
            page.close()
    small, dry = map(statistics.median, paints.values())
    return Row("The page of a 70B dry run, to first paint", f"{dry / small:.1f} times a small run's ({dry:.0f} ms)")


def main() -> None:
    small = synthetic()
    alike, unlike = (synthetic(8, 250, 11, odd=odd) for odd in ((), tuple(range(8))))
    print(f"Small: {count_events(small[0]):,} events. Large: {count_events(alike[0]):,} events.")
    print(f"First paint is the median of {LOADS} loads. A frame is the 95th percentile of {FRAMES}, for the slowest of")
    print("panning and zooming, with the tree as it opens and with all of it open.")
    print("Main thread is processor time (for a frame, the mean), which other programs hardly change.\n")
    print("| Measure | Result | Main thread |\n|---|---|---|")
    row("Standalone page, small run", len(html.render(*small).encode()) / 1000, "kB")
    for name, made in (("small", small), ("large", alike)):
        row(f"Added to a notebook, {name} run", len(json.dumps(mimebundle(*made), indent=1)) / 1000, "kB")
    with tempfile.TemporaryDirectory() as folder, launch() as browser:
        for name, made in (("8 ranks alike", alike), ("8 ranks that all differ", unlike)):
            (path := Path(folder) / "page.html").write_text(html.render(*made), "utf-8")
            speed(browser, path, name)


if __name__ == "__main__":
    main()
