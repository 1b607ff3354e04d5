import functools
import threading

import pytest

import zeroscope


def fail_with(message):
    import sys

    raise ValueError(f"{message} {sys.argv[1:]}")


def test_a_function_keeps_its_file_and_lines_and_gets_its_arguments():
    trace = zeroscope.run(functools.partial(fail_with, "bad"), ranks=2, args=["--lr", 3], quiet=True)
    site = trace.findings[0].site
    assert site.file.endswith("test_run.py") and site.text.strip().startswith("raise ValueError(")
    assert trace.run.output[-1].text == "ValueError: bad ['--lr', '3']"


@pytest.mark.parametrize(
    ("target", "keywords", "error", "message"),
    [
        (42, {}, zeroscope.LaunchError, "not int"),
        ("absent.py", {}, zeroscope.LaunchError, "cannot read absent.py"),
        (print, {"args": "a b"}, zeroscope.LaunchError, "a list of words"),
        (print, {"time_out": 1}, TypeError, "unknown option 'time_out'"),
        (threading.Lock().acquire, {}, zeroscope.LaunchError, "`acquire` .* cannot be sent"),
    ],
)
def test_wrong_arguments_are_named(target, keywords, error, message):
    with pytest.raises(error, match=message):
        zeroscope.run(target, **keywords)
