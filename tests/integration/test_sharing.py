"""Real runs with marked secrets planted in every place. No format, once decoded, and no saved notebook holds one."""

import json
import os
import re
import subprocess
import sys
import textwrap

import nbformat
import pytest
from nbclient import NotebookClient

import zeroscope
from tests.support.decoding import decoded
from zeroscope.report import privacy

FORMATS = ("text", "json", "markdown", "html", "svg", "perfetto", "trace")
MARK = re.compile(r"PLANTED[a-z]+|0\.7319\d*|10\.9\.8\.7")
"""Every secret holds PLANTED and its place, and every array value starts with 0.7319."""
KEY_BODY = "PLANTEDkeybody" + "Fake0" * 10
DOTENV = {
    "ACME_TOKEN": "PLANTEDdotenv",
    "ACME_PASSWORD": "PLANTEDfirstline\nPLANTEDsecondline",
    "ACME_SECRET": "PLANTEDescaped'\"\\é",
    "BRIEF_API_KEY": "PLANTEDbrief",
}
PROGRAM = f'''\
import json, os, sys
import deepspeed, numpy, torch
WANDB_KEY = "PLANTEDconstant"
api_key: str | None = "PLANTEDannotated"
password = """
PLANTEDtriple
"""
db_password = os.getenv("PASSWORD") or "PLANTEDfallback"
PEM = """-----BEGIN PRIVATE KEY-----
{KEY_BODY}
-----END PRIVATE KEY-----"""
URLS = "https://PLANTEDurltoken@example.org/a.git", "postgres://svc:a/PLANTEDslash@db/x", "redis://u:a@PLANTEDat@db"
# by PLANTEDgerman@uni-beispiel.de and PLANTEDbritish@example.co.uk, on MASTER_ADDR=10.9.8.7
loaded = json.load(open("variables.json"))
os.environ.update(loaded)
del os.environ["BRIEF_API_KEY"]
values = numpy.arange(40).reshape(2, 20) / 1e6 + 7319 / 1e4
deepspeed.init_distributed()
model = torch.nn.Sequential(torch.nn.Linear(8, 2))
zero = {{"stage": 3, "stage3_param_persistence_threshold": 0}}
config = {{"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **json.load(open("settings.json"))}}
engine, *_ = deepspeed.initialize(model=model, config=config)
print("loss 2.5", WANDB_KEY, api_key, password, db_password, *URLS, *sys.argv[2:], config["wandb_key"])
print(PEM, os.environ["INHERITED_TOKEN"], "MASTER_ADDR=10.9.8.7", sep="\\n")
for value in loaded.values():
    print(value, repr(value), json.dumps(value), file=sys.stderr)
print(values, repr(values), torch.tensor(values), sep="\\n")
torch.save(model[0].weight.sum().item(), "HOME/total.pt")
raise ValueError(f"refused {{loaded['BRIEF_API_KEY']}} for {{values[0, :3]}} {{values[1, :3].tolist()}} {{values}}")
'''
IN_ANY_RUN = {
    *re.findall("PLANTED[a-z]+", PROGRAM + json.dumps(DOTENV)),
    "PLANTEDconfig",
    "PLANTEDinherited",
    "10.9.8.7",
}


def marks(text):
    return set(MARK.findall(text))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The working folder, and the home folder too."""
    folder = tmp_path_factory.mktemp("PLANTEDhome")
    (folder / "variables.json").write_text(json.dumps(DOTENV))
    (folder / "settings.json").write_text(json.dumps({"wandb_key": "PLANTEDconfig"}))
    (folder / "train.py").write_text(PROGRAM.replace("HOME", str(folder)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HOME", str(folder))
        patch.setenv("INHERITED_TOKEN", "PLANTEDinherited")
        yield folder


@pytest.fixture(scope="module")
def trace(folder):
    return zeroscope.run(folder / "train.py", 2, args=["--wandb_key", "PLANTEDflag"], quiet=True)


def shared(trace, format, folder, redact=False):
    if format == "trace":
        return decoded(trace.save(folder / "run.zeroscope.json.gz", redact).read_bytes())
    return decoded(trace.report(format, redact))


def test_the_user_has_the_output_whole(trace):
    printed = marks("\n".join(line.text for line in trace.run.output))
    assert printed >= IN_ANY_RUN - {"PLANTEDgerman", "PLANTEDbritish"} | {"PLANTEDflag", "0.7319"}


@pytest.mark.parametrize("format", ["html", "trace"])
def test_without_the_filter_the_search_finds_every_mark(trace, folder, format, monkeypatch):
    monkeypatch.setattr(privacy, "scrub", lambda run, verdict, redact=False: (run, verdict))
    assert marks(shared(trace, format, folder)) >= IN_ANY_RUN | {"PLANTEDflag", "PLANTEDhome", "0.7319"}


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_no_format_holds_a_mark(trace, folder, format, redact):
    text = shared(trace, format, folder, redact)
    assert "0.weight" in text and marks(text) == set()
    if format in ("markdown", "html", "trace"):
        assert ("refused <secret>" in text) is not redact and ("loss 2.5" in text) is not redact


def test_the_widget_and_a_comparison_hold_no_mark(trace):
    assert marks(decoded(trace.widget()._trace) + str(trace.compare(trace))) == set()


def test_suggested_code_writes_where_the_program_did_once_the_home_folder_is_put_back(trace, folder):
    loaded = zeroscope.load(trace.save(folder / "run.zeroscope.json.gz"))
    findings = json.loads(loaded.report("json"))["findings"]
    snippet = next(finding["code"] for finding in findings[0]["advice"] if "total.pt" in finding["code"])
    assert snippet.startswith("# Put back what was hidden here: ~ (your home folder)\n") and str(folder) not in snippet
    snippet = snippet.replace("~/", f"{folder}/")
    program = (folder / "train.py").read_text()
    (folder / "fixed.py").write_text(program[: program.index("torch.save")] + snippet)
    (folder / "total.pt").unlink()
    assert zeroscope.run(folder / "fixed.py", 2, quiet=True).verdict.failed is False
    assert (folder / "total.pt").exists()


def test_a_recorded_stream_holds_no_secret_that_the_rank_put_in_its_environment(folder):
    (folder / "brief.py").write_text(
        "import json, os\nloaded = json.load(open('variables.json'))\nos.environ.update(loaded)\n"
        "del os.environ['BRIEF_API_KEY']\nraise ValueError('refused ' + repr(list(loaded.values())))"
    )
    command = [sys.executable, "-m", "zeroscope", "record", "-o", "streams", "brief.py"]
    assert "PLANTEDbrief" in subprocess.run(command, capture_output=True, text=True, env=os.environ).stderr
    (stream,) = (folder / "streams").rglob("*.zeroscope-stream")
    rows = stream.read_bytes()
    text = b"".join(rows[at : at + 20] for at in range(0, len(rows), 24)).decode(errors="replace")
    assert "refused ['<secret>'" in text and marks(text) <= {"PLANTEDhome"}


def test_a_saved_notebook_holds_no_mark_outside_the_code_of_its_cells(folder):
    paused = """\
        %%zeroscope -n 1 --as live
        import json
        hub_token = json.load(open("settings.json"))["wandb_key"]
        client_secret = "PLANTEDpaused"
        breakpoint()"""
    cells = [
        '%load_ext zeroscope\nHUB_TOKEN = "PLANTEDearliercell"',
        "%%zeroscope -n 2\nprint(HUB_TOKEN)\n" + (folder / "train.py").read_text(),
        textwrap.dedent(paused),
        "live.stop();",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=200).execute(cwd=str(folder))
    for cell in notebook.cells:
        cell.source = ""
    text = decoded(nbformat.writes(notebook))
    assert "loss 2.5" in notebook.cells[1].outputs[0].data["text/plain"]
    assert "ValueError: refused <secret> for [...]" in notebook.cells[1].outputs[0].data["text/plain"]
    assert "hub_token" in json.dumps(notebook.metadata.widgets)
    assert marks(text) == set()


def test_secrets_of_files_that_are_on_no_stack_are_known_too(folder):
    (folder / "keys.py").write_text("ACME_API_KEY = 'PLANTEDimported'\nHUB = {'password': 'PLANTEDindict'}")
    (folder / "plain.py").write_text(
        "import keys\ndef main():\n    password = 'PLANTEDlocal'\n"
        "    print(password, keys.ACME_API_KEY, *keys.HUB.values())\nmain()"
    )
    trace = zeroscope.run(folder / "plain.py", 1, quiet=True)
    assert trace.run.catalog.sources == {} and len(marks(trace.run.output[-1].text)) == 3
    assert marks(shared(trace, "trace", folder)) == set()
