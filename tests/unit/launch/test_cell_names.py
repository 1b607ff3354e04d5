import ast
import textwrap
import threading

import pytest

from zeroscope.errors import LaunchError
from zeroscope.launch.program.cell_names import Names, make_cell
from zeroscope.launch.program.pickled import unpack


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        ("model = Net(width)\nmodel.train()", {"Net", "width"}),
        ("model = wrap(model)", {"wrap", "model"}),
        ("if big:\n    lr = 1\nuse(lr)", {"big", "lr", "use"}),
        ("with init() as x:\n    model = x\nmodel", {"init"}),
        ("for i in steps:\n    loss = i\n    if loss: break", {"steps"}),
        ("def step():\n    return engine(batch)\nengine = 1", {"batch"}),
        ("count += 1", {"count"}),
        ("[x * scale for x in xs]", {"scale", "xs"}),
        ("try:\n    import a\nexcept Oops as e:\n    say(e)", {"Oops", "say"}),
    ],
)
def test_the_names_that_a_cell_needs(text, needed):
    assert set(Names(ast.parse(text)).needed) == needed


def notebook(text):
    namespace = {"__name__": "__main__"}
    exec(compile(textwrap.dedent(text), "earlier", "exec"), namespace)
    return namespace


def on_a_rank(text, namespace):
    cell, _, _ = make_cell("<cell 2>", text, namespace, {"earlier": "<cell 1>"}.get)
    ranks_own = {"__name__": "__main__"}
    ranks_own.update(unpack(cell.pickled.data, ranks_own))
    exec(text, ranks_own)
    return ranks_own


def test_earlier_functions_share_the_cells_namespace_and_keep_their_cell():
    namespace = notebook("rate = 2\nitems = alias = []\ndef scaled(): return engine * rate")
    rank = on_a_rank("engine = 21\nanswer = scaled()\nsame = items is alias", namespace)
    assert (rank["answer"], rank["same"]) == (42, True)
    assert rank["scaled"].__code__.co_filename == "<cell 1>"


def test_the_class_of_a_value_comes_under_its_own_name():
    rank = on_a_rank("kind = type(settings)", notebook("class Settings: pass\nsettings = Settings()"))
    assert rank["Settings"] is rank["kind"]


def test_a_name_that_cannot_be_sent_is_named_through_the_function_that_uses_it():
    namespace = notebook("def inner(): return lock\nclass Net:\n    def forward(self): return inner()")
    namespace["lock"] = threading.Lock()
    with pytest.raises(LaunchError, match=r"`lock` \(a lock\), which `inner` uses, cannot be sent"):
        on_a_rank("Net()", namespace)
    with pytest.raises(LaunchError, match=r"`lock` \(a lock\) cannot be sent"):
        on_a_rank("lock.acquire()", namespace)
    assert on_a_rank("lock = 7\nseen = inner()", namespace)["seen"] == 7


def test_a_magic_in_the_body_is_explained():
    with pytest.raises(LaunchError, match=r"cell 2, line 2: .* without magics"):
        on_a_rank("x = 1\n%time x", {})
