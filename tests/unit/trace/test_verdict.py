"""Findings, as a notebook or a prompt shows them."""

from msgspec import structs

from tests.support.synthetic import synthetic


def test_a_finding_prints_as_one_line():
    finding = synthetic()[1].findings[0]
    told = "<Finding error[unguarded-read]: `blocks.5.up.weight` was used while partitioned"
    assert repr(finding) == f"{told}; train.py, line 5>"
    assert repr(structs.replace(finding, site=None)) == f"{told}>"
