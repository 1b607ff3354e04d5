"""Whose file is this?"""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from zeroscope import origins
from zeroscope.origins import is_installed, is_ours, is_users, library_of, module_of


@pytest.fixture
def write(tmp_path):
    def write(name, text=""):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return str(file)

    return write


@pytest.fixture
def run(monkeypatch):
    return lambda script: monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=script))


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "env/site-packages")])


def install_editable(write, project, top_level=""):
    source = {"url": project.as_uri(), "dir_info": {"editable": True}}
    write("env/site-packages/kit-1.dist-info/direct_url.json", json.dumps(source))
    write("env/site-packages/kit-1.dist-info/top_level.txt", top_level)


def test_the_three_owners(write):
    assert is_users(write("train.py")) and is_users("<cell 3>")
    assert not is_users(json.__file__) and module_of(json.decoder.__file__) == "json.decoder"
    assert is_installed(pytest.__file__) and library_of(pytest.__file__) == "pytest"
    assert is_ours(origins.__file__) and not is_users(origins.__file__) and is_installed(origins.__file__)
    assert is_users(origins.__file__.replace("origins.py", "demos/hang.py"))


@pytest.mark.parametrize("name", ["numpy/random/mtrand.pyx", "/build/table.pxi", "kit/_fast.py", "<string>"])
def test_compiled_and_generated_frames_are_not_the_users(name):
    assert not is_users(name)


def test_a_script_that_was_run_by_a_relative_name_is_the_users(write, tmp_path, monkeypatch):
    write("by_run_path.py")
    monkeypatch.chdir(tmp_path)
    assert is_users("by_run_path.py")


def test_a_target_folder_holds_libraries_beside_the_users_files(write):
    write("kit-1.dist-info/RECORD", "kit/core.py,,\nsingle.py,,\n../../bin/kit,,\n")
    assert is_installed(core := write("kit/core.py")) and module_of(core) == "kit.core"
    assert is_installed(write("single.py"))
    assert not is_installed(write("model.py")) and not is_installed(write(".hidden/model.py"))


@pytest.mark.parametrize(("package", "top_level"), [("kit", "kit"), ("src/kit", ""), ("python/kit", "kit")])
def test_an_editable_install_is_a_library(write, run, tmp_path, site_packages, package, top_level):
    write(f"my kit/{package}/__init__.py")
    write("my kit/tests/__init__.py")
    install_editable(write, tmp_path / "my kit", top_level)
    run(write("work/train.py"))
    assert not is_users(core := write(f"my kit/{package}/core.py")) and module_of(core) == "kit.core"
    assert is_users(write("my kit/tests/test_core.py")) and is_users(write("my kit/examples/kit/helper.py"))


def test_the_editable_project_that_holds_the_program_is_the_users(write, run, tmp_path, site_packages, monkeypatch):
    core = write("kit/kit/__init__.py")
    install_editable(write, tmp_path / "kit")
    run(script := write("kit/tools/train.py"))
    assert is_users(core) and not is_installed(core, script) and is_installed(core)
    monkeypatch.chdir(tmp_path / "kit")
    assert not is_installed(core)


@pytest.mark.parametrize(("modules", "is_copy"), [(["load", "info", "new"], True), (["coco", "voc", "info"], False)])
def test_a_checkout_shares_more_than_a_name_with_the_installed_package(write, site_packages, modules, is_copy):
    for module in ("__init__", "load", "info"):
        write(f"env/site-packages/kit/{module}.py")
    files = [write(f"lib/kit/{module}.py") for module in ("__init__", *modules)]
    assert [is_installed(file) for file in files] == [is_copy] * 4


def test_a_framework_stays_a_library_for_its_own_example(write, run):
    core = write("transformers/src/transformers/__init__.py")
    run(example := write("transformers/examples/run_clm.py"))
    assert is_users(example) and not is_users(core) and module_of(core) == "transformers"


def test_a_users_subpackage_may_have_a_frameworks_name(write):
    write("project/__init__.py")
    assert not is_installed(write("project/deepspeed/__init__.py"))


@pytest.mark.parametrize(("package", "is_the_users"), [("kit", True), ("accelerate", False)])
def test_the_package_that_was_run_is_the_users_unless_it_is_a_framework(write, run, package, is_the_users):
    core = write(f"env/site-packages/{package}/core.py")
    assert not is_users(core)
    run(main := write(f"env/site-packages/{package}/cli/main.py"))
    assert is_users(main) and is_users(core) == is_the_users
    assert is_installed(core, main) and not is_users(write("env/site-packages/other/core.py"))


def test_asking_imports_no_torch():
    code = "import sys, zeroscope.origins as origins; origins.is_installed('a.py'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
