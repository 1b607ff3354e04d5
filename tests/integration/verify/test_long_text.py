"""Text that a rank shortens has been filtered first."""

from types import SimpleNamespace

from zeroscope.launch.debug.queries import _Summary

TOKEN = "hf_" + "Ab3dE9xQ" * 4


def test_a_long_message_and_a_long_line(run_program, tmp_path):
    """Each cut falls inside a token, whose start alone has no telling shape."""
    message = f"'x' * 3985 + ' ' + {TOKEN[:9]!r} + {TOKEN[9:]!r}.swapcase()"
    line = f"raise ValueError({message})  # ".ljust(1985, "y") + f" {TOKEN}"
    saved = run_program(line, 1).trace.save(tmp_path / "run.zeroscope.json").read_text()
    assert "xxx <secret>" in saved and "yyy <secret>" in saved
    assert TOKEN[:12] not in saved and TOKEN[:9] + TOKEN[9:12].swapcase() not in saved


def test_a_variable_in_the_panel():
    summary = _Summary(SimpleNamespace(weights=list), 120)
    for length in range(40, 130, 5):
        text = f"{'x' * length} {TOKEN} {'y' * (170 - length)}"
        assert "E9xQ" not in summary.text(text) + summary.text(SimpleNamespace(note=text))
