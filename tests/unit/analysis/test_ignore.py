"""`--ignore KIND[:PATTERN]`."""

import pytest

from tests.support.builder import line
from zeroscope.analysis.ignore import check, is_ignored
from zeroscope.trace.verdict import Finding, Severity

FINDING = Finding("lost-write", Severity.ERROR, "", (0,), "Net", site=line(12, file="src/train.py"))


def matching(patterns, weights):
    return [pattern for pattern in patterns if is_ignored(FINDING, weights, [f"lost-write:{pattern}"])]


def test_a_kind_alone_covers_every_finding_of_that_kind_only():
    assert is_ignored(FINDING, [], ["crash", "lost-write"])
    assert not is_ignored(FINDING, [], ["crash", "crash:train.py"])


def test_a_pattern_names_the_file_the_line_or_the_model():
    right = ["src/train.py", "train.py", "train.py:12", "src/*", "Net"]
    assert matching([*right, "rain.py", "train.py:1", "src", "net", "*.weight"], []) == right


def test_a_pattern_names_a_weight_by_the_end_of_any_of_its_names():
    right = ["model.head.weight", "head.weight", "embedding.*"]
    assert matching([*right, "ead.weight", "model.head"], [("model.head.weight", "embedding.weight")]) == right


def test_the_patterns_together_must_name_every_weight():
    weights = [("body.weight",), ("head.weight",)]
    assert not is_ignored(FINDING, weights, ["lost-write:head.weight"])
    assert is_ignored(FINDING, weights, ["lost-write:head.weight", "lost-write:body.weight"])


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [("lost-writes:x", "did you mean lost-write"), ("zzz", "the kinds are unguarded-read"), ("crash:", "no pattern")],
)
def test_a_bad_spec_is_refused_with_a_hint(spec, complaint):
    with pytest.raises(ValueError, match=complaint):
        check(spec)
