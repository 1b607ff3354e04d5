"""Private text goes, whichever way it is spelled; ordinary code and output stay; hostile text takes linear time."""

import ast
import json
import os
import shlex
import subprocess
import sys
import time
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroscope.privacy.array_values import without_values
from zeroscope.privacy.host_identity import Identity
from zeroscope.report.masking.mask import Mask
from zeroscope.report.privacy import make_mask
from zeroscope.trace.output_values import OutputValues
from zeroscope.trace.run import Line

FAKE = "fake-planted-value"
RANDOM = "Fak3Fak3Fak3Fak3x9"
BODY = "FAKEfake0" * 7 + "A"
MACHINE = Identity("mkowalski", "gpu-node-17.lab.example", "/nfs/people/mkowalski")
MASK = Mask((), [MACHINE])


def in_code(code):
    return make_mask((), [code]).code(code).text


@pytest.mark.parametrize(
    "code",
    [
        'WANDB_KEY = "$"',
        'acme_key = "$"',
        'api_key: str | None = "$"',
        'api_key: Annotated[Optional[str], "the key"] = "$"',
        'password = """$"""',
        "password = '''\n$\nand more\n'''",
        'password = (\n    "first"\n    "$"\n)',
        'password = "head" + "$"',
        'os.environ["WANDB_API_KEY"] = "$" * 2 + "tail"',
        'password = os.getenv("PASSWORD") or "$"',
        'x = os.getenv("DB_PASSWORD", "$")',
        'x = os.environ.get("HF_TOKEN", default="$")',
        'os.environ.setdefault("OPENAI_KEY", "$")',
        'os.environ.update({"COMET_API_KEY": "$"})',
        'os.environ.update(HF_TOKEN="$")',
        'secret = "$" if production else None',
        'user, password = "me", "$"',
        'self.clientSecret = b"$"',
        'config["hub"]["access-token"] = r"$"',
        'é = "é"; PASSWORD_STAGING = "$"',
        'def connect(host, passwd="$", *, port=1): pass',
        'def connect(*, token="$"): pass',
        'def get_password():\n    return "$"',
        'parser.add_argument("--wandb_key", type=str, default="$")',
        'subprocess.run(["python", "a.py", "--hub-token", "$"])',
        'requests.get(url, auth=("me", "$"))',
        'login("$")',
        'cfg.wandb.key = "$"',
        'cfg = {"wandb": {"key": "$"}}',
        'mine = "$"\nwandb.login(key=mine)',
        'API_KEYS = ["$", "other"]',
        'password = SecretStr("$".strip())',
        'if password == "$":\n    pass',
        'if (token := "$"):\n    pass',
        'headers = {"X-Api-Key": f"$"}',
        'headers = {"Authorization": f"Bearer ${suffix}"}',
        '# password: $',
        'YAML = """\nwandb:\n  api_key: $\n"""',
        "os.system('HF_TOKEN=$ python a.py')",
        "text = '{\"wandb_key\": \"$\"}'",
        'url = "https://$@example.org/repo.git"',
    ],
)  # fmt: skip
def test_a_secret_in_code_goes_and_the_code_still_compiles_on_the_same_lines(code):
    code = code.replace("$", FAKE)
    masked = in_code(code)
    assert "planted" not in masked and "<secret>" in masked and masked.count("\n") == code.count("\n")
    ast.parse(masked)
    assert in_code(masked) == masked


def test_a_file_that_does_not_parse_is_read_line_by_line():
    masked = in_code(
        f'%env HF_TOKEN={FAKE}1\ndef broken(:\n    api_key: str | None = x or "{FAKE}2"\n    password="abc",'
    )
    assert "planted" not in masked and "abc" not in masked


@pytest.mark.parametrize(
    "code",
    [
        'tokenizer = AutoTokenizer.from_pretrained("meta-llama/Llama-3.1-8B", token=token, revision="0e9e39f249a1")',
        "generate(max_tokens=5, max_new_tokens=100000, num_tokens=123456)",
        'key = "weight"\nkey = "model.layers.0.self_attn.q_proj.weight"',
        'pad_token = "<pad>"\neos_token = "</s>"\nunk_token = "unknown-word"\ntoken = "hello"\ntoken = "▁tokenization"',
        'text_key, sort_key, cache_key = "question-text", "length", "v2-512"\nIMAGE_KEY = "pixel_values"',
        'commit = "8fdad46c0ffee8fdad46c0ffee8fdad46c0ffee1"',
        "y = model.weight@x.T + hidden@attn.to(device) + x@self.fc + h@block.ln",
        'assert torch.__version__ >= "2.6.0.1" and cudnn == "9.1.0.70"',
        'os.environ["MASTER_ADDR"] = "127.0.0.1"\nos.environ["MASTER_ADDR"] = "localhost"\nmaster_addr = args.addr',
        'password = getpass("Your password: ")\napi_key = os.environ["OPENAI_API_KEY"]\ntoken = os.getenv("HF_TOKEN")',
        'token_file, password_env, credentials = "a-b-c.txt", "DB_PASSWORD", "keys/service-account.json"',
        'print("token:", token, "password=" + password + "!", f"api_key={api_key}")',
        'names = ["query", "key", "value", "password", "token_type_ids"]\nforward_pass = "fused-kernel"',
        'x = y[2000::2] + torch.tensor([1.0, 2.0, 3.0, 4.0])\nbetas = [0.9, 0.999]',
        'url = "git+https://github.com/org/repo@main"\nremote = "git@github.com:org/repo"',
        'if "-----BEGIN PRIVATE KEY-----" in text:\n    raise Refused("-----END PRIVATE KEY-----")',
        'from transformers import Qwen2ForCausalLM\nname = "sk-learn-compatible-estimator"',
    ],
)  # fmt: skip
def test_ordinary_code_stays(code):
    assert in_code(code) == code


@pytest.mark.parametrize(
    ("text", "private"),
    [
        (f"Namespace(lr=0.1, wandb_key='{FAKE}')", "planted"),
        (f'{{"wandb_key": "{FAKE}"}}', "planted"),
        (json.dumps(json.dumps({"password": FAKE})), "planted"),
        (f"  api_key: {FAKE}", "planted"),
        (f"API key: {FAKE}", "planted"),
        (f"using token {RANDOM}", RANDOM),
        ("PGPASSWORD=a=b:planted", "planted"),
        (f"Server=db;Pwd={FAKE};Port=1", "planted"),
        (f"train.py --wandb_key {FAKE} --lr 3", "planted"),
        (f"['train.py', '--wandb-key', '{FAKE}']", "planted"),
        (f'    password = os.getenv("PASSWORD", "{FAKE}")', "planted"),
        (f"https://{FAKE}@example.org/a.git", "planted"),
        (f"https://{FAKE}:x-oauth-basic@example.org/a.git", "planted"),
        ("postgres://svc:pla/nted@db/runs", "nted"),
        ("postgres://svc:pla@nted@db.example.org:5432/runs", "nted"),
        ("redis://:p@l/a#n?ted@db/0", "ted"),
        (f"https://example.org/a?x=1&access_token={FAKE}&y=2", "planted"),
        (f"Authorization: Basic {RANDOM}==", RANDOM),
        (f"-----BEGIN OPENSSH PRIVATE KEY-----\n{BODY}\nenDs==\n-----END OPENSSH PRIVATE KEY-----", "enDs"),
        (f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n{BODY[:30]}", "fake0"),
        (repr(f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END PRIVATE KEY-----\n"), "fake0"),
        (BODY, "fake0"),
        ("AKIA" + "FAKE" * 4, "FAKE"),
        ("id=SG." + "Fake0" * 4 + "ab." + "Fake0" * 8 + "abc", "Fake0"),
        ("gldt-" + "Fake0" * 5, "Fake0"),
        ("sk-proj-" + "Fake0" * 9, "Fake0"),
        ("hf_" + "a" * 34, "aaaa"),
        ("MASTER_ADDR=10.9.8.7", "10.9"),
        ("NCCL INFO Bootstrap : Using eth0:10.9.8.7<0> for cuda:0 10.9.8.7 on ip-10-9-8-7", "9"),
        ("wandb_key planted1, token=planted123", "planted"),
        ("curl -s -u me:planted https://example.org -H 'X: Bearer fakeplantedvalue'", "planted"),
        ("MASTER_ADDR=head-node.corp.example", "corp"),
        ("connecting to 3.15.22.9", "3.15"),
        ("tcp://[2001:db8::17]:29500 and fe80::1ff:fe23", "db8"),
        ("someone@uni-beispiel.de, some.one+x@cs.example.ac.uk.", "some"),
        ("Some One <someone@example.museum>", "someone"),
    ],
)
def test_private_text_goes(text, private):
    assert private in text and private not in MASK(text) and MASK(MASK(text)) == MASK(text)


@pytest.mark.parametrize(
    "text",
    [
        "step 10 loss 0.5312 lr 3e-4 tokens=123456 max_tokens=5 tokens/s: 10432.5",
        "{'loss': 2.3411, 'grad_norm': 1.25, 'num_tokens': 1048576.0, 'mean_token_accuracy': 0.512345}",
        "pad_token='<pad>', eos_token='<|im_end|>', pad_token_id=151643, next token: Washington",
        "Missing key(s) in state_dict: \"embed_tokens.weight\". KeyError: 'lm_head.weight' key: layers.0.bias",
        "Invalid token: expected a string. Wrong password: please try again",
        "commit 8fdad46c0ffee8fdad46c0ffee8fdad46c0ffee1, sha256 " + "0a1b2c3d" * 8,
        "torch 2.13.0+cpu nvidia-curand-cu12==10.3.2.106 cudnn 9.1.0.70 version 12.4.5.8 pkg 1.2.3.4",
        "listening on 127.0.0.1:29500, 0.0.0.0 and [::1]; MASTER_ADDR=localhost",
        "    scores = model.weight@x.T + query@self.fc + x@w.to(device)",
        "    login(token=hf_token, password=args.password, api_key=os.environ['KEY'])",
        "https://example.org:8080/models/a@main hf://datasets/org/name@v1 ssh://git@example.org/a",
        "c10d::allreduce_ at [2025-01-01 12:00:00,123] [INFO] forward pass: completed",
        "Token indices sequence length is longer than 512. Basic tokenizer-related setup",
        "shape [512, 64] torch.Size([0]) lr [0.001] losses [0.53, 0.41, 0.39] [1/10] tensor([]) np.float32(0.5)",
    ],
)
def test_ordinary_output_stays(text):
    assert MASK.output(list(OutputValues().hide([Line((0,), text)])))[0].text == text


@pytest.mark.parametrize("write", [str, repr, ascii, json.dumps, shlex.quote, quote, lambda x: repr(json.dumps([x]))])
def test_a_known_secret_goes_however_it_is_printed(write):
    secret = 'planted\'one\\é\n"planted two"\tend'
    assert "planted" not in Mask([secret], ())(f"saw {write(secret)} here")
    assert "planted" not in Mask([secret], ())(f"saw {secret.splitlines()[1]}")


def test_a_known_secret_goes_where_a_message_was_cut_inside_it():
    assert Mask([FAKE], ())(f"refused {FAKE[:12]}…, but fake-plans stay") == "refused <secret>…, but fake-plans stay"


def test_a_short_password_is_not_sought_inside_a_longer_word_or_number():
    mask = Mask(["123456", "dragon"], ())
    assert mask("123456 dragon, loss 0.123456 of dragonfly") == "<secret> <secret>, loss 0.123456 of dragonfly"


def test_each_of_thousands_of_secrets_goes():
    secrets = [f"{number * 7919:x}-planted" for number in range(5000)]
    assert "planted" not in Mask(secrets, ())(" ".join(secrets))


@pytest.mark.parametrize(
    ("printed", "shared"),
    [
        ("w [0.125 0.25  0.5  ] done", "w [...] done"),
        ("[[1 2]\n [3 4]] and 5", "[...]\n... and 5"),
        ("[[[0.125]]\n\n [[0.25 ]]]\n7 steps", "[...]\n\n...\n7 steps"),
        ("[ 1.e-03 -2.e+00 ...  nan\n  4.e+00]", "[...]\n..."),
        ("array([[ True, False],\n       [False, True]], dtype=bool)", "array(...\n..., dtype=bool)"),
        ("got [0.125, 0.25, 0.5] for shape [3, 1]", "got [...] for shape [3, 1]"),
        ("[1.+2.j 3.-1.j] tensor(0.5, grad_fn=<Sum>)", "[...] tensor(..., grad_fn=<Sum>)"),
    ],
)
def test_the_values_of_arrays_go(printed, shared):
    assert without_values(printed) == shared == without_values(shared)


def test_arrays_and_keys_are_followed_through_the_lines_of_other_ranks():
    texts = [(0, "[[0.125 0.25]"), (1, "-----BEGIN PRIVATE KEY-----"), (0, " [0.375 0.5]]"), (1, BODY[:20]), (0, "12")]
    lines = MASK.output(list(OutputValues().hide(Line((rank,), text) for rank, text in texts)))
    assert [line.text for line in lines] == ["[...]", texts[1][1], "...", "<secret>", "12"]


@pytest.mark.parametrize(
    ("path", "shown", "hidden"),
    [
        (f"{MACHINE.home}/runs", "~/runs", "~ (your home folder)"),
        (f"file://{MACHINE.home}/runs", "file://~/runs", "~ (your home folder)"),
        (f"/scratch/{MACHINE.user}/runs", "/scratch/<user>/runs", "<user>"),
    ],
)
def test_a_snippet_says_which_part_of_a_path_was_hidden(path, shown, hidden):
    snippet = MASK.snippet(f'path = "{path}"')
    assert snippet == f'# Put back what was hidden here: {hidden}\npath = "{shown}"'
    assert MASK.snippet(snippet) == MASK.snippet(f'path = "{shown}"') == snippet


@pytest.mark.parametrize("code", ['path = os.path.expanduser("~/runs")', "kept = x[~mask]"])
def test_a_snippet_that_runs_as_it_is_gets_no_comment(code):
    assert MASK.snippet(code) == code


def test_a_snippet_says_what_must_be_put_back():
    snippet = MASK.snippet(f'model.push_to_hub("name", token="{FAKE}")')
    assert snippet == '# Put back what was hidden here: <secret>\nmodel.push_to_hub("name", token="<secret>")'
    assert MASK.snippet(snippet) == snippet


def test_a_shell_reads_a_command_as_the_same_words():
    home = MACHINE.home
    words = [
        f"{home}/a.py",
        f"--out={home}/runs",
        f"{home}/my runs",
        "--wandb_key",
        "fake planted",
        "hub.token=a-b-c-d-e",
    ]
    command = MASK.command(shlex.join(words))
    assert "mkowalski" not in command and MASK.command(command) == command
    read = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command}"], env=os.environ | {"HOME": home})
    assert read.decode().splitlines() == [*words[:4], "<secret>", "hub.token=<secret>"]


def test_settings_go_by_their_keys():
    given = {"wandb_key": "plain", "credentials": {"prod": FAKE, "type": "basic"}, "master_addr": "3.1.2.9"}
    assert MASK.settings({"wandb": {"key": "plain"}}) == {"wandb": {"key": "<secret>"}}
    kept = {"key": "weight", "pad_token": "<pad>", "max_tokens": 100000, "version": "12.4.5.8", "stage": 3}
    hidden = {"wandb_key": "<secret>", "credentials": {"prod": "<secret>", "type": "basic"}, "master_addr": "<address>"}
    assert MASK.settings(given | kept) == hidden | kept


PIECES = [
    "a", "1", "aB3", " ", "-", "key=", "key:", "token ", "password=", 'password="', "password='\\", "--token ", "'",
    '"""', "://", "://a:", "a://a:b/@", "@", "a@b.", "1.", "1.2.3.4 ", "2001:", "/", " /", "/home/", " /a-packages/",
    "eyJ", "eyJaaaaaaaaa.", "sk-", "sk-aB3", "xoxb-1-", "hf_", "Bearer ", "-----BEGIN PRIVATE KEY-----", "\\", "\\n",
    "\n", "[", "[1 ", "[1.5, ", "[[1]", "tensor(", "tensor(['", "(", "fake-p", "'é',", "x = 'a'\n", "master_addr=",
]  # fmt: skip


@pytest.mark.parametrize("piece", PIECES)
def test_hostile_text_takes_linear_time(piece):
    def seconds(size):
        text = piece * (size // len(piece))
        mask, began = Mask([FAKE, "a" * 3000 + "b"], [MACHINE]), time.process_time()
        for variant in (text, f"-----BEGIN PRIVATE KEY-----key {text}"):
            mask(without_values(variant))
            mask.snippet(variant)
        return time.process_time() - began

    short = seconds(10_000)
    assert seconds(80_000) < 24 * short + 0.3


@given(st.lists(st.sampled_from([*PIECES, FAKE, MACHINE.home, "\r", "\0", "\ud800"]), max_size=12).map("".join))
@settings(deadline=None)  # The first example that looks like a token imports detect-secrets.
def test_any_text_keeps_its_lines(text):
    mask = Mask([FAKE], [MACHINE])
    for masked in (mask(text), mask.code(text).text):
        assert masked.count("\n") == text.count("\n") and FAKE not in masked
    assert FAKE not in mask.command(text) + mask.snippet(text)


def test_the_library_is_imported_only_for_a_word_that_could_be_a_token_and_leaves_warnings_alone():
    program = f"""
import sys, warnings
from zeroscope.report.masking.mask import Mask
show = warnings.showwarning
Mask((), ())("stage3_param_persistence_threshold of DistributedDataParallel and Qwen2ForCausalLM")
assert "detect_secrets" not in sys.modules
assert Mask((), ())("{"AKIA" + "FAK3" * 4}") == "<secret>"
assert "detect_secrets" in sys.modules and warnings.showwarning is show
"""
    subprocess.run([sys.executable, "-c", program], check=True)
