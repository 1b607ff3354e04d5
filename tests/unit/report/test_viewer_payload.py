"""The built extension: a browser that has cached one release's scripts must fetch the next one's."""

import hashlib
import json
from importlib.resources import files

from zeroscope.report.viewer_payload import asset

EXTENSION = files("zeroscope") / "labextension"
SCRIPTS = {file.name: file.read_bytes() for file in (EXTENSION / "static").iterdir() if file.name.endswith(".js")}


def test_each_scripts_name_holds_the_hash_of_its_content():
    assert sorted(name.split(".")[0] for name in SCRIPTS) == ["plotly", "remoteEntry", "viewer"]
    for name, content in SCRIPTS.items():
        assert name.split(".")[1] == hashlib.sha256(content).hexdigest()[:16]


def test_the_manifest_leads_to_the_entry_and_the_entry_to_the_other_scripts():
    load = json.loads((EXTENSION / "package.json").read_text())["jupyterlab"]["_build"]["load"]
    entry = SCRIPTS[load.removeprefix("static/")].decode()
    for stem in ("viewer", "plotly"):
        name = next(name for name in SCRIPTS if name.startswith(stem))
        assert name in entry and asset(f"{stem}.js") == SCRIPTS[name].decode()
