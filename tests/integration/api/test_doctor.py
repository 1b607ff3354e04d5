"""`zeroscope doctor`."""

import re

from zeroscope.api import doctor
from zeroscope.cli import main


def test_a_sound_installation_passes_with_a_real_gather(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert re.search(r"^ok +gather +2 ranks on \w+ gathered a ZeRO-3 weight", report, re.MULTILINE)
    assert all(re.search(rf"^ok +{name} ", report, re.MULTILINE) for name in ("python", "devices", "extension"))


def test_a_broken_library_is_named_with_its_cure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_GATHER", "import a_missing_dependency\n")
    assert main(["doctor"]) == 1
    assert re.search(
        r"error +gather .*ModuleNotFoundError.*\n +to mend: install what is missing", capsys.readouterr().out
    )


def test_missing_and_untested_releases_say_what_to_install(monkeypatch):
    monkeypatch.setattr(doctor, "_installed", {"torch": "2.1.0"}.get)
    assert doctor.check_library("torch")[1:3] == ("warning", "2.1.0; zeroscope is tested with 2.8 to 2.16")
    assert doctor.check_library("deepspeed")[1:] == ("error", "not installed", "`pip install 'deepspeed==0.20.*'`")


def test_releases_are_compared_as_numbers(monkeypatch):
    monkeypatch.setattr(doctor, "_installed", {"torch": "2.10.0+cu128", "deepspeed": "0.21.0"}.get)
    assert [doctor.check_library(name).status for name in ("torch", "deepspeed")] == ["ok", "warning"]


def test_a_stale_or_disabled_extension_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    (tmp_path / "labextensions" / "zeroscope").mkdir(parents=True)
    (tmp_path / "labextensions" / "zeroscope" / "package.json").write_text('{"version": "0.0.1"}')
    assert doctor.check_extension().found.startswith("version 0.0.1 in")
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(tmp_path))
    (tmp_path / "labconfig").mkdir()
    (tmp_path / "labconfig" / "page_config.json").write_text('{"disabledExtensions": {"zeroscope": true}}')
    assert doctor.check_extension().cure == "`jupyter labextension enable zeroscope`"
