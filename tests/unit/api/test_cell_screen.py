import re

from zeroscope.api.display.cell_screen import output_html
from zeroscope.trace.run import Line


def text_of(page):
    return re.sub(r"</?(span|div|pre)[^>]*>| style=\"[^\"]*\"", "", page)


def test_a_traceback_folds_into_its_last_line_and_text_stays_text():
    texts = ["<script>", "Traceback (most recent call last):", '  File "<cell 2>"', "KeyError: 1", "after"]
    assert text_of(output_html([Line((0, 1), text) for text in texts])) == (
        "[0-1] &lt;script&gt;\n<details><summary>[0-1] KeyError: 1</summary>[0-1] Traceback (most recent call last):"
        "<br>[0-1]   File &quot;&lt;cell 2&gt;&quot;<br>[0-1] KeyError: 1</details>[0-1] after\n"
    )


def test_chatter_is_folded_unless_it_is_asked_for():
    lines = [Line((0,), "noise", chatter=True)]
    assert text_of(output_html(lines)) == "<details><summary>1 line of library chatter</summary>[0] noise\n</details>"
    assert text_of(output_html(lines, chatter=True)) == "[0] noise\n"
