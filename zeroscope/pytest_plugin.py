"""The pytest plugin: `@pytest.mark.zeroscope(ranks=2)` runs a test on real ranks and fails it with the report.

pytest loads this for every suite, so all of the rest is imported only when a marked test runs.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from zeroscope.api.trace import Trace

_STARTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("zeroscope").addoption(
        "--zeroscope-traces", metavar="DIR", type=Path, help="save the trace of each failing zeroscope test in DIR"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "zeroscope(ranks=2, **options): run the test on that many ranks, and fail it on an error finding. "
        "The options are those of zeroscope.run.",
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Such tests are called by other code than `pytest_pyfunc_call`, and would pass unwatched."""
    if item.get_closest_marker("zeroscope") is not None:
        plain = isinstance(item, pytest.Function) and not hasattr(item.cls, "skipTest")
        if not plain or inspect.iscoroutinefunction(getattr(item, "obj", None)):
            pytest.fail("the zeroscope mark takes plain test functions and methods, not unittest or async ones", False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Another plugin or a conftest can run the test in our place, and it would pass with no rank started."""
    item.stash[_STARTED] = False
    yield
    if item.get_closest_marker("zeroscope") is not None and not item.stash[_STARTED]:
        pytest.fail(
            "zeroscope: nothing was checked, as another plugin or a conftest.py ran this test in its own hook. "
            "Have that hook return early where `item.get_closest_marker('zeroscope')` is not None.",
            pytrace=False,
        )


def _with_fixtures(item: pytest.Function) -> Any:
    call = functools.partial(item.obj, **{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
    # The name, module and code tell the launcher what to send by value and which imports to warm up.
    functools.update_wrapper(call, item.obj, ("__module__", "__name__", "__code__"), ())
    return call


def _conclude(item: pytest.Function, trace: Trace) -> None:
    from zeroscope.api.testing import only_exception, output_of, was_interrupted

    if was_interrupted(trace):
        raise KeyboardInterrupt
    item.add_report_section("call", "output of the ranks", output_of(trace))
    if not trace.verdict.failed:
        return
    name, message = only_exception(trace)
    if name in ("Skipped", "XFailed"):
        (pytest.skip if name == "Skipped" else pytest.xfail)(message)
    report = str(trace)
    if folder := item.config.getoption("--zeroscope-traces"):
        stem = re.sub(r"[^\w.-]+", "-", item.nodeid)[-180:]
        report += f"\nSaved {trace.save(item.config.invocation_params.dir / folder / f'{stem}.zeroscope.json.gz')}"
    pytest.fail(report, pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    mark = pyfuncitem.get_closest_marker("zeroscope")
    if mark is None:
        return None
    pyfuncitem.stash[_STARTED] = True
    from zeroscope.api.errors import LaunchError
    from zeroscope.api.run import run

    options = mark.kwargs if mark.args else {"ranks": 2, **mark.kwargs}
    try:
        trace = run(_with_fixtures(pyfuncitem), *mark.args, quiet=True, **options)
    except LaunchError as error:
        raise pytest.fail.Exception(f"zeroscope: {error}", pytrace=False) from None
    _conclude(pyfuncitem, trace)
    return True
