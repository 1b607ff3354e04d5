"""No cut, wherever it falls, leaves a part of a secret that the filter would have hidden whole."""

import pytest

from zeroscope.analysis.root_cause import headline
from zeroscope.launch.supervisor import output
from zeroscope.launch.supervisor.output import Output
from zeroscope.privacy import host_identity
from zeroscope.privacy.array_values import without_values
from zeroscope.privacy.shortening import shorten
from zeroscope.report import privacy
from zeroscope.report.masking.mask import secrets_in_output, secrets_in_text
from zeroscope.trace.events import Raised
from zeroscope.trace.output_values import OutputValues

KEY, PHRASE = "0f1e2d3c4b5a6978" * 2, "Zq8x horse Wv7k staple Jp3m"
PRIVATE = {
    "by its name": (f"'api_key': '{KEY}'", KEY),
    "of several words": (f"password = '{PHRASE}'", PHRASE),
    "by its shape": ("hf_" + "Ab3dE9xQ" * 4, "Ab3dE9xQ" * 4),
    "in a URL": (f"https://me:{KEY}@example.com/x", KEY),
    "after a scheme": (f"Bearer {KEY}", KEY),
    "named elsewhere": (f"token={KEY} and so on and so on, {KEY}", KEY),
    "an e-mail address": ("grace.hopper@navy.example", "grace.hopper@navy"),
    "an array": ("tensor([1.23451, 6.78902, 3.45673, 8.90124])", "1.23451 6.78902 3.45673 8.90124"),
}


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(host_identity, "_remembered", set())


def shared(text, *learnt_later):
    return privacy.make_mask([*secrets_in_text(text), *learnt_later], [])(without_values(text))


def leaks(text, secret):
    return [word[at : at + 4] for word in secret.split() for at in range(len(word) - 3) if word[at : at + 4] in text]


@pytest.mark.parametrize("name", PRIVATE)
def test_any_window(name):
    private, secret = PRIVATE[name]
    text = f"{'go on ' * 20}{private}{' go on' * 20}"
    for start in range(0, len(text), 3):
        assert not leaks(shared(shorten(text, 100, start)), secret), start


def test_a_secret_that_the_filter_learns_of_later_is_not_split():
    text = f"{'go on ' * 20}{KEY}{' go on' * 20}"
    for start in range(len(text)):
        assert not leaks(shared(shorten(text, 60, start), KEY), KEY), start


def test_text_that_fits_is_left_alone_and_other_text_is_marked():
    assert shorten(f"api_key={KEY}", 100) == f"api_key={KEY}"
    assert shorten("one two three four five", 9) == "one two ..."
    assert shorten("one two three four five", 10, 6) == "... three four ..."
    assert shorten("one two three four five", 10, 99) == "... four five"
    assert shorten("x" * 100_000, 5) == "xxxxx..."


def test_the_headline_of_an_exception():
    token = "hf_" + "Ab3dE9xQ" * 4
    for length in range(200, 240):
        assert not leaks(shared(headline(Raised("ValueError", f"{'x' * length} {token} is wrong"))), token[3:])


def test_the_last_words_of_a_rank():
    for length in range(1950, 2000, 5):
        ranks = Output(1)
        ranks.feed(0, True, f"api_key: {KEY} {'x' * length}\n".encode(), 0)
        assert not leaks(shared(ranks.last_words(0)), KEY)
    ranks.feed(0, True, ("tensor([[0.5],\n" + "        [1.23451],\n" * 30 + "        [0.5]])\nthe end\n").encode(), 0)
    assert "1.23451" not in shared(ranks.last_words(0)) and ranks.last_words(0).endswith("the end")


def saved_output(ranks):
    lines = list(OutputValues().hide(ranks.lines()))
    return "\n".join(line.text for line in privacy.make_mask(secrets_in_output(lines), []).output(lines))


@pytest.mark.parametrize("before", [5, 12, 25])
def test_a_line_that_is_too_long_to_wait_for(before):
    ranks, text = Output(1), f"{'x' * (output._LONGEST - before)} api_key: {KEY} {'y' * 30_000}"
    for start in range(0, len(text), 100_001):
        ranks.feed(0, False, text[start : start + 100_001].encode(), 0)
    ranks.flush(0)
    assert "".join(line.text for line in ranks.lines()) == text and len(ranks.lines()) == 2
    assert not leaks(saved_output(ranks), KEY)


def test_lines_that_are_left_out(monkeypatch):
    monkeypatch.setattr(output, "_FIRST_KEPT", 1)
    monkeypatch.setattr(output, "_LAST_KEPT", 3)
    ranks = Output(1)
    ranks.feed(0, False, f"start\napi_key: {KEY}\ntensor([0.5,\n 1.23451,\n 6.78902])\nsent {KEY}\n".encode(), 0)
    assert saved_output(ranks).endswith("sent <secret>") and not leaks(saved_output(ranks), "1.23451 6.78902")
