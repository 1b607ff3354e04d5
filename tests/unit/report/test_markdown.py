"""The Markdown report, as a CommonMark parser with GitHub's tables reads it."""

import re

from markdown_it import MarkdownIt
from msgspec import structs

from tests.support.handmade import FINDING, VERDICT, make_run
from zeroscope.report.markdown import render
from zeroscope.trace.catalog import Frame
from zeroscope.trace.run import Line
from zeroscope.trace.verdict import Advice, Place, Severity, Side, Verdict


def as_html(markdown: str) -> str:
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def filled_with(text: str, findings: int):
    frame = Frame(text, 1, text, True, text)
    finding = structs.replace(
        FINDING,
        kind=text,
        title=text,
        model=text,
        parameters=(text + "!",),
        site=frame,
        stack=(frame,) * 99,
        label=text,
        why=text,
        places=(Place(text, text, frame),) * 20,
        sides=(Side((0,), text, (frame,)),) * 20,
        advice=(Advice(text, text),) * 9,
    )
    run = make_run()
    run.about = structs.replace(run.about, command=text, device=text, remarks=(text,) * 50, versions=((text, text),))
    run.output = (Line((0,), text),) * 500
    notes = (structs.replace(finding, severity=Severity.NOTE),) * 50
    return run, Verdict("0.1.0", (finding,) * findings + notes, watched=(text,), unseen=(text,) * 20)


def test_it_holds_what_a_maintainer_asks_for():
    page = as_html(render(make_run(), VERDICT))
    assert "<h3>Error <code>unguarded-read</code>: <code>embedding.weight</code> was used while partitioned" in page
    assert "3          distance = (self.embedding.weight ** 2).sum(dim=1)\n#" + " " * 22 + "^" * 26 + " saw" in page
    assert '<code class="language-sh">zeroscope run -n 2 train.py' in page and "deepspeed 0.20.3" in page
    assert re.search(r"<details><summary>Configuration</summary>.*&quot;stage&quot;: 3.*?</details>", page, re.DOTALL)


def test_a_traces_text_stays_text():
    evil = "</details><img src=x> ``` [a](b) ![c](d) @octocat #12 https://example.com a|b \\| **e** ~~f~~ `<i>`\n# g"
    for text in (evil, evil + "`", "`" + evil):
        page = as_html(render(*filled_with(text, 1)))
        tags = set(re.findall(r"<(\w+)", page))
        assert tags <= {
            "h2",
            "h3",
            "p",
            "pre",
            "code",
            "ul",
            "li",
            "strong",
            "blockquote",
            "details",
            "summary",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        assert page.count("<details>") == page.count("</details>")
        assert not re.search(r"@octocat|#12|https:", re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL))


def test_it_fits_an_issue_however_large_the_run():
    report = render(*filled_with("語`<" * 5000, 300))
    assert len(report.encode()) < 65_536 and "more findings** did not fit" in report
    many = render(make_run(), structs.replace(VERDICT, findings=(FINDING,) * 2000))
    assert 40_000 < len(many) < 65_536 and "<h3>To reproduce</h3>" in as_html(many)
