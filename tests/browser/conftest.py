"""A browser, a page that fails its test on any uncaught error of ours, and a JupyterLab."""

import os

import pytest
from playwright.sync_api import expect

from tests.browser import chromium
from tests.browser.lab import serve

PATIENCE_MS = 45_000


@pytest.fixture(scope="module")
def browser():
    """For one module only: playwright runs an event loop on this thread, and tests of kernels need their own."""
    if not chromium.executable():
        missing = "no Chromium on PATH; install one, or name it in ZEROSCOPE_CHROMIUM"
        pytest.fail(missing) if os.environ.get("CI") else pytest.skip(missing)
    expect.set_options(timeout=PATIENCE_MS / 3)
    with chromium.launch() as launched:
        yield launched


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1400, "height": 1000}, permissions=["clipboard-read"])
    context.set_default_timeout(PATIENCE_MS)
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(f"{error.message}\n{error.stack}"))
    yield page
    context.close()
    # JupyterLab's own code rejects promises when a test ends its kernels.
    assert not [error for error in errors if page.url.startswith("file:") or "zeroscope" in error]


@pytest.fixture(scope="session")
def lab_server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def lab(page, lab_server):
    """See `tests.browser.lab.Lab`. The kernels that a test started end with it."""
    yield lab_server
    if page.evaluate("window.jupyterapp !== undefined"):
        lab_server.end_kernels(page)
