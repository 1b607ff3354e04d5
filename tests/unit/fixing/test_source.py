"""Edits keep what they do not mean to change, and know which branches only some ranks take."""

import ast

import pytest

from zeroscope.fixing.edits import imports
from zeroscope.fixing.edits.program import edit
from zeroscope.fixing.edits.source import Source
from zeroscope.fixing.edits.variation import varies
from zeroscope.syntax.tree import parse


def source_of(text):
    return Source("train.py", text, parse(text))


def use_in(source):
    return source.tree.statement(source.tree.reads["use"][0])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('use("""a\nb""",  # why\n    1)\n', 'with g:\n    use("""a\nb""",  # why\n        1)\n'),
        ("if a:\n\tuse()\n", "if a:\n\twith g:\n\t\tuse()\n"),
        ("é = 1; use(); b = 2\n", "é = 1\nwith g:\n    use()\nb = 2\n"),
        ("for a in b: use()  # each\n", "for a in b:\n    with g:\n        use()  # each\n"),
    ],
)
def test_a_block_goes_around_a_statement(before, after):
    source = source_of(before)
    splice = source.rewrite([use_in(source)], source.nest("with g:", source.code([use_in(source)])))
    assert edit("", [splice]).texts == {"train.py": after}


def test_the_comment_of_a_statement_that_is_written_anew_is_kept():
    source = source_of("if a:\n    use('#')  # mine\n")
    assert edit("", [source.rewrite([use_in(source)], "b()\n")]).texts["train.py"] == "if a:\n    # mine\n    b()\n"


@pytest.mark.parametrize(
    ("head", "name", "new_head"),
    [
        ("import deepspeed as ds\n", "ds.zero.G", "import deepspeed as ds\n"),
        ("from deepspeed.zero import G\n", "G", "from deepspeed.zero import G\n"),
        ("import os\n\nimport torch\n", "deepspeed.zero.G", "import os\n\nimport deepspeed\nimport torch\n"),
        ('"""Doc."""\n', "deepspeed.zero.G", '"""Doc."""\nimport deepspeed\n\n'),
    ],
)
def test_a_name_is_spelled_as_the_file_imports_it(head, name, new_head):
    source = source_of(f"{head}use()\n")
    spelled, needed = imports.spell(source, use_in(source), "deepspeed.zero.G")
    assert (spelled, edit("", needed).texts.get("train.py", source.text)) == (name, f"{new_head}use()\n")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("if dist.get_rank() == 0: pass", True),
        ("chief = os.environ['RANK'] == '0'\nif chief: pass", True),
        ("def main(): return accelerator.is_main_process\nif main(): pass", True),
        ("engine.backward(loss)\nif loss < best: pass", True),
        ("if step % 10 == 0: pass", False),
        ("if args.lora_rank > 0: pass", False),
    ],
)
def test_a_branch_is_known_to_differ_between_ranks(code, expected):
    source = source_of(code)
    branch = source.tree.root.body[-1]
    assert isinstance(branch, ast.If) and varies(source, branch.test) is expected
