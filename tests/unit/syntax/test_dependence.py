"""Whether a value can reach a later statement, by the source alone."""

import pytest

from zeroscope.syntax.dependence import may_flow

CASES = {
    "total = size()  # from\nsend(total)  # to": True,
    "total = size()  # from\nsend(loss)  # to": False,
    "total = size()  # from\nboxed = box(total)\nsend(boxed)  # to": True,
    "for p in ps:\n    sizes.append(size(p))  # from\nsend(sum(sizes))  # to": True,
    "stats['n'] += size()  # from\nfor value in stats.values():\n    send(value)  # to": True,
    "print(size())  # from\nsend(print)  # to": False,
    "total = sum(size(p) for p in ps)  # from\nsend([p for p in others])  # to": False,
    "send(  # to\n    size()  # from\n)": True,
    "def f():\n    total = size()  # from\n    send(loss)  # to\nloss = total": False,
}


@pytest.mark.parametrize("text", CASES)
def test_a_value_flows_through_the_names_that_take_it(tmp_path, text):
    (path := tmp_path / "program.py").write_text(text)
    code = compile(text, str(path), "exec")
    source, sink = (
        ((code, next(number for number, line in enumerate(text.splitlines(), 1) if mark in line)),)
        for mark in ("# from", "# to")
    )
    assert may_flow(source, sink) is CASES[text]


def test_without_the_source_a_value_may_flow():
    code = compile("a = 1\nb = 2", "<nowhere>", "exec")
    assert may_flow(((code, 1),), ((code, 2),))
