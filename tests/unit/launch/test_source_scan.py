import textwrap

import pytest

from zeroscope.launch.forkserver.source_scan import scan_source
from zeroscope.launch.program.targets import Module, Script


@pytest.fixture
def needs_of(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.chdir(tmp_path)

    def read(text, program=Script("train.py"), **files):  # noqa: B008
        for name, content in {"train": text, **files}.items():
            path = tmp_path / f"{name.replace('__slash__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(content))
        return scan_source(program)

    return read


def test_imports_are_found_through_the_users_modules_but_never_include_them(needs_of):
    files = {"nets__slash____init__": "from .big import Net", "nets__slash__big": "from torch import nn"}
    assert needs_of("import os, numpy\nimport nets", **files).imports == ("numpy", "torch", "torch:nn")


def test_a_module_is_surveyed_too(needs_of):
    assert needs_of("import numpy", Module("train")).imports == ("numpy",)


def test_fixed_variables_before_the_imports_go_to_the_parent(needs_of):
    text = 'import os\nos.environ["A"] = "1"\nos.environ.setdefault("B", "2")\nos.environ.update(C="3")\nimport torch'
    needs = needs_of(text)
    assert (needs.settings, needs.later_settings) == ({"A": "1", "B": "2", "C": "3"}, {})


def test_other_variables_come_with_the_imports_before_them(needs_of):
    needs = needs_of("""
        import os
        if len(os.sys.argv) > 1:
            os.environ["MAYBE"] = "1"
        os.environ["COMPUTED"] = os.environ["RANK"]
        import numpy
        os.environ["LATE"] = "1"
        del os.environ["GONE"]
    """)
    assert needs.settings == {}
    assert needs.later_settings == {"MAYBE": set(), "COMPUTED": set(), "LATE": {"numpy"}, "GONE": {"numpy"}}


@pytest.mark.parametrize(
    "text",
    [
        "import os\nos.environ.update(read())\nimport torch",
        "from dotenv import load_dotenv\nload_dotenv()\nimport torch",
        "import sys\nsys.path.insert(0, fork())\nimport transformers",
    ],
)
def test_what_cannot_be_foreseen_is_an_obstacle(needs_of, text):
    assert "before its imports" in needs_of(text).obstacle


@pytest.mark.parametrize(
    ("text", "hashes"),
    [
        ("for name in set(names): pass", True),
        ("names = {a for a in b}\ntargets = list(names - other)", True),
        ("seed = hash('a')", True),
        ("for name in sorted(set(names)): pass", False),
        ("ok = name in {'a', 'b'} and len(set(x))", False),
    ],
)
def test_the_order_of_sets(needs_of, text, hashes):
    assert needs_of(text).hashes is hashes


def test_a_fixed_hash_seed_lets_ranks_be_forked(needs_of, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert not needs_of("list(set(names))").hashes


def test_a_program_that_does_not_parse_needs_nothing(needs_of):
    assert needs_of("import torch\ndef (").imports == ()


SETS = 'os.environ["CUDA_VISIBLE_DEVICES"] = ""'


@pytest.mark.parametrize("helper", [f"def pick(): {SETS}", f"class Worker:\n    def start(self): {SETS}"])
def test_a_helpers_assignment_may_run_as_soon_as_the_helper_is_imported(needs_of, helper):
    assert needs_of("import helper\nimport torch", helper=helper).later_settings == {"CUDA_VISIBLE_DEVICES": set()}
    assert needs_of("import torch\nimport helper").later_settings == {"CUDA_VISIBLE_DEVICES": {"torch"}}


def test_a_lazy_package_gives_its_imports(needs_of):
    files = {
        "kit__slash____init__": "if TYPE_CHECKING:\n    from .serve import Server",
        "kit__slash__serve": "import numpy",
        "kit__slash__tune": "def main():\n    import torch\nif __name__ == '__main__':\n    main()",
    }
    assert needs_of("", Module("kit.tune"), **files).imports == ("numpy", "torch")


def test_a_decorator_may_call_its_function(needs_of):
    assert "CUDA_VISIBLE_DEVICES" in needs_of(f"@run_now\ndef pick(): {SETS}").later_settings


def test_an_import_counts_as_made_for_the_rest_of_its_block_only(needs_of):
    text = """
        if wanted:
            import deepspeed
            os.environ["AFTER"] = "1"
        else:
            os.environ["BESIDE"] = "1"
        os.environ["BEHIND"] = "1"
    """
    assert needs_of(text).later_settings == {"AFTER": {"deepspeed", "torch"}, "BESIDE": set(), "BEHIND": set()}


@pytest.mark.parametrize(("package", "recorded"), [("kit", True), ("peft", False)], ids=["--target", "a checkout"])
def test_a_library_outside_site_packages_is_not_read_as_the_users(needs_of, tmp_path, monkeypatch, package, recorded):
    folder = tmp_path / "libraries"
    (folder / package).mkdir(parents=True)
    (folder / package / "__init__.py").write_text(f"{SETS}\nlist(set(names))")
    (folder / "mine.py").write_text("import numpy")
    if recorded:
        (folder / "kit-1.dist-info").mkdir()
        (folder / "kit-1.dist-info" / "RECORD").write_text("kit/__init__.py,,")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    needs = needs_of(f"import {package}, mine")
    assert (needs.imports, needs.settings, needs.later_settings, needs.hashes) == ((package, "numpy"), {}, {}, False)
