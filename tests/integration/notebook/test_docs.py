"""The examples in the manual's pages on running, live debugging, the API and recipes."""

import pytest

from tests.integration.notebook.kernel import Kernel
from tests.support.manual import examples


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("k")) as started:
        yield started


@pytest.mark.parametrize("page", ["api.md", "live.md", "running.md"])
def test_a_pages_examples_run_as_a_notebook(kernel, page):
    """The kernel's fixture fails on any exception, so the examples' own assertions count."""
    assert any("assert " in code for code in examples(page))
    for code in examples(page):
        assert "UsageError" not in kernel.run(code).streams


@pytest.mark.parametrize("index", range(3), ids=["Trainer", "accelerate", "Lightning"])
@pytest.mark.slow
def test_a_recipe_trains_a_partitioned_model_with_no_finding(run_program, index):
    ran = run_program(examples("recipes.md")[index])
    assert not ran.trace.verdict.failed, ran.output
    assert [finding.title for finding in ran.trace.findings if finding.severity != "note"] == []
    assert {(weight.system, weight.shards) for weight in ran.trace.run.catalog.parameters} == {("zero3", 2)}
    assert ran.trace.state_at(1).step == 2
