"""Starts the machine's own Chromium, and reads a viewer in it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, Page, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
PAINTED = "canvas[data-painted]"


def executable() -> str | None:
    return os.environ.get("ZEROSCOPE_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)


@contextmanager
def launch() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable(), args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


def viewer_in(parent: Page | Locator, index: int = 0) -> Locator:
    """A viewer, once it has painted."""
    app = parent.locator("section.app").nth(index)
    app.locator(PAINTED).wait_for(state="attached")
    return app


def on_store(app: Locator, function: str, argument: object = None):
    """Calls a JavaScript `function(store, argument)` on that viewer."""
    return app.evaluate(f"(app, given) => ({function})(app.getRootNode().host.zeroscope.store.value, given)", argument)


def cursor(app: Locator) -> tuple[int, int]:
    return tuple(on_store(app, "({cursor}) => [cursor.value.rank, cursor.value.position]"))
