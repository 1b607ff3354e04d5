"""What is shared holds no secret, tensor value, home folder, user or host name, and is otherwise untouched."""

import json

import pytest
from msgspec import structs

from tests.support.handmade import FINDING, SOURCE, VERDICT, make_run
from zeroscope.analysis.analyze import analyze
from zeroscope.privacy.host_identity import Identity
from zeroscope.report.masking.mask import Mask
from zeroscope.report.privacy import REDACTED, scrub
from zeroscope.trace import file
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Blind, Kind, Raised
from zeroscope.trace.run import Exit, Line

MACHINE = Identity("mkowalski", "gpu-node-17.lab.example", "/nfs/people/mkowalski")
TOKEN = "hf_" + "aB3d" * 9


def shared_text(run, verdict=VERDICT, redact=False) -> str:
    return file.encode(*scrub(run, verdict, redact, [MACHINE])).decode()


@pytest.mark.parametrize(
    ("text", "private"),
    [
        (f"login(token='{TOKEN}')", TOKEN),
        (f"# was {TOKEN}", TOKEN),
        ('os.environ["WANDB_API_KEY"] = "0f3a9c1d"', "0f3a9c1d"),
        ('password: str = "correct-horse"', "correct-horse"),
        ("{'client_secret': 'tiger tiger'}", "tiger tiger"),
        ('wandb.login(key="77aa88bb99")', "77aa88bb99"),
        ("train.py --hub-token swordfish --steps 3", "swordfish"),
        ("MY_API_KEY=abc123xyz", "abc123xyz"),
        ("postgres://svc:p4ss-w0rd@db/runs", "p4ss-w0rd"),
        ("Authorization: Bearer abcdef123456ghijkl", "abcdef123456"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIEowIBAAKC\n-----END RSA PRIVATE KEY-----", "MIIEow"),
        ("it was from-the-environment", "from-the-environment"),
        ("/nfs/people/mkowalski/data", "nfs/people"),
        ("/scratch/mkowalski/data", "mkowalski"),
        ('File "/projects/falcon/env/lib/python3.11/site-packages/torch/a.py"', "falcon"),
        ("run_mkowalski_3", "mkowalski"),
        ("/home/someone/data and /Users/someone/data", "someone"),
        ("timed out on gpu-node-17:29500", "gpu-node-17"),
        ("Connection closed by peer [10.2.3.4]:5151", "10.2.3.4"),
        ("author someone@example.org", "someone"),
    ],
)
def test_private_text_is_removed_wherever_it_stands(monkeypatch, text, private):
    monkeypatch.setenv("CLUSTER_TOKEN", "from-the-environment")
    run = make_run(config=json.dumps({"note": text}))
    run.about = structs.replace(run.about, command=text, remarks=(text,))
    run.catalog.sources["notes.py"] = text
    run.catalog.frames.append(Frame("notes.py", 1, "f", True, text))
    run.catalog.details.append(Raised("OSError", text))
    run.output, run.ranks[0].exit = (Line((0,), text),), Exit(1, last_words=text)
    verdict = structs.replace(VERDICT, findings=(structs.replace(FINDING, why=text),))
    assert private in file.encode(run, verdict).decode()
    assert private not in shared_text(run, verdict)


def test_a_secret_that_the_source_or_configuration_names_is_hidden_in_the_output_too():
    run = make_run(config='{"comet": {"api_key": "zzyzx-road"}}')
    run.catalog.sources["keys.py"] = 'PASSWORD = "hunter-two"'
    run.output = (Line((0,), "using hunter-two and zzyzx-road"),)
    assert scrub(run, VERDICT)[0].output[0].text == "using <secret> and <secret>"


def test_ordinary_code_is_left_alone():
    code = (
        'tokenizer.pad_token = "<|endoftext|>"\nmax_tokens = 100000\ntoken = next_token\ntoken=logits2.argmax()\n'
        'login(token=os.environ["HF_TOKEN"])\nkey = "attention.weight"\nx = torch.tensor([1.0, 2.0]) @ w.T\n'
        'MASTER_ADDR = "127.0.0.1"\nos.environ.get("HF_TOKEN", "")\nroot = max(sizes)\n'
    )
    run = make_run()
    run.catalog.sources["more.py"] = code
    shared, verdict = scrub(run, VERDICT, others=[Identity("max", "embedding", "/")])
    assert shared.catalog.sources == {"train.py": SOURCE, "more.py": code}
    assert verdict.findings[0].title == FINDING.title


def test_a_name_that_is_also_a_word_is_hidden_in_paths_and_addresses():
    mask = Mask((), [Identity("max", "node", "")])
    assert mask("max(x) in /scratch/max/run by max@node") == "max(x) in /scratch/<user>/run by <user>@<host>"


def test_printed_tensors_lose_their_values():
    run = make_run()
    printed = ["w: tensor([[0.1234, -0.5],", "        [0.777, 1.0]], requires_grad=True)", "3 steps", "tensor(4.25)"]
    run.output = tuple(Line((0, 1), text) for text in [*printed, "tensor([])"])
    assert [line.text for line in scrub(run, VERDICT)[0].output] == [
        "w: tensor(...",
        "..., requires_grad=True)",
        "3 steps",
        "tensor(...)",
        "tensor([])",
    ]


def test_paths_keep_their_base_name_and_carets_their_expression():
    text = f'load("{TOKEN}", model.weight.sum())'
    start = text.index("model")
    run = make_run()
    run.catalog.frames[0] = Frame("/nfs/people/mkowalski/job/mkowalski.py", 1, "f", True, text, start, start + 12)
    run.catalog.sources = {run.catalog.frames[0].file: text}
    catalog = scrub(run, VERDICT, others=[MACHINE])[0].catalog
    frame = catalog.frames[0]
    assert (frame.file, frame.text[frame.column : frame.end_column]) == ("~/job/mkowalski.py", "model.weight")
    assert catalog.sources == {frame.file: frame.text}
    assert catalog.frames[2].file == "site-packages/torch/_tensor.py"


def test_redaction_drops_source_and_output_and_keeps_the_finding():
    run = make_run()
    run.ranks[0].exit = Exit(1, last_words="    distance = 1")
    text = shared_text(run, redact=True)
    assert not any(piece in text for piece in ("distance", "loss 4.9", "self.embedding"))
    shared, verdict = scrub(run, VERDICT, redact=True)
    assert verdict.findings[0].site == Frame("train.py", 3, "nearest", True) and REDACTED in shared.about.remarks


def test_redaction_keeps_no_free_text_however_harmless_it_looks():
    word = "nightjar"
    config = {
        word: 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "note": word}},
        "zero_optimization": {"stage": 3},
    }
    facts = [
        Blind("a child process", True, f"{word}.py"),
        Blind(f"a hook, after TypeError: {word}"),
        Raised("OSError", word),
    ]
    run = make_run(1, config=json.dumps(config), extra=lambda step: [(Kind.FACT, -1, fact, 1) for fact in facts])
    run.about = structs.replace(run.about, run_id=word, command=f"train.py --name {word}", remarks=(word,))
    run.catalog.frames[0] = Frame(f"/projects/{word}/setup.py", 6, "<module>", True, word)
    run.output, run.ranks[0].exit = (Line((0,), word),), Exit(1, last_words=word)
    verdict = analyze(run)
    unknown = structs.replace(FINDING, kind="lost-write", title=word, label=word, why=word)
    verdict = structs.replace(verdict, findings=(*verdict.findings, unknown), watched=(word,))
    assert shared_text(run, verdict).count(word) > 10 and word not in shared_text(run, verdict, redact=True)

    shared, told = scrub(run, verdict, redact=True)
    assert [(finding.kind, finding.severity, finding.ranks) for finding in told.findings] == [
        (finding.kind, finding.severity, finding.ranks) for finding in verdict.findings
    ]
    assert told.findings[0].title == verdict.findings[0].title and told.failed
    assert "Not seen: a hook, after TypeError." in told.unseen
    assert json.loads(shared.catalog.details[1].config)["optimizer"] == {
        "type": "AdamW",
        "params": {"lr": 0.5, "note": "<removed>"},
    }
    assert shared_text(shared, told, redact=True) == shared_text(run, verdict, redact=True)


def test_a_frame_inside_a_secret_of_many_lines_shows_none_of_it():
    source = 'connect(password="""fake\nplanted""", size=model.weight.sum())\n'
    line = source.split("\n")[1]
    run = make_run()
    run.catalog.sources["db.py"] = source
    run.catalog.frames[0] = Frame("db.py", 2, "f", True, line, line.index("model"), line.index(".sum"))
    frame = scrub(run, VERDICT)[0].catalog.frames[0]
    assert (frame.text, frame.text[frame.column : frame.end_column]) == (
        '""", size=model.weight.sum())',
        "model.weight",
    )


def test_scrubbing_twice_changes_nothing_more_and_leaves_the_original():
    run = make_run()
    run.output = (Line((0,), f"token={TOKEN} mkowalski@gpu-node-17 tensor([1.5])"),)
    once = scrub(run, VERDICT, others=[MACHINE])
    assert shared_text(*once) == file.encode(*once).decode() and TOKEN in run.output[0].text
