"""A trial may download, and sends nothing else to any service."""

import json
import shutil
import socket

import pytest

from tests.support.servers import COMMIT, certificate, http_server
from tests.support.zero_program import alarms

CLIENTS = """
import asyncio, http.client, socket, ssl, subprocess, sys, urllib.request
import aiohttp, requests

url, authority = sys.argv[1:]
context = ssl.create_default_context(cafile=authority)


async def with_aiohttp(method):
    async with aiohttp.ClientSession() as session:
        async with session.request(method, url + "/aiohttp", ssl=context, data=method[3:] or None) as answer:
            return await answer.text()


def with_urllib(method):
    request = urllib.request.Request(url + "/urllib", b"x" * 10**6 if method != "GET" else None, method=method)
    return urllib.request.urlopen(request, context=context).read().decode()


def with_a_child(method):
    code = f"import requests; print(requests.request('{method}', '{url}/child', verify='{authority}').text, end='')"
    return subprocess.check_output([sys.executable, "-c", code], text=True)


session = requests.Session()
clients = {
    "urllib": with_urllib,
    "requests": lambda method: session.request(method, url + "/requests", verify=authority).text,
    "child": with_a_child,
    "aiohttp": lambda method: asyncio.run(with_aiohttp(method)),
}
for name, client in clients.items():
    answers = []
    for method in ("GET", "POST", "DELETE", "GET"):
        try:
            answers.append(client(method))
        except (OSError, aiohttp.ClientError):
            answers.append("refused")
    print(name, *answers)
"""


def held(ran):
    return {(held.effect.value, held.target) for held in ran.trace.run.about.held_back if held.effect != "write"}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_python_downloads_and_sends_nothing_else(trial, tmp_path, scheme):
    pem = certificate(tmp_path)
    with http_server(certificate=pem if scheme == "https" else None) as server:
        ran = trial(CLIENTS, args=(server.url, pem))
    assert ran.printed(0) == [
        *(f"{name} hello {{}} {{}} hello" for name in ("urllib", "requests", "child")),
        "aiohttp hello refused refused hello",
    ], ran.output
    assert {method for method, _, _ in server.requests} == {"GET"}
    assert held(ran) == {("request", f"{method} {server.address}") for method in ("POST", "DELETE")}


@pytest.mark.skipif(not shutil.which("curl"), reason="it runs curl")
@pytest.mark.parametrize("guard", ["overlay", "landlock"])
def test_another_program_connects_only_to_download(trial, guard):
    with http_server() as server:
        ran = trial(
            f"""
            import os
            os.system("curl -fsSL {server.url}/get; echo")
            print(os.system("curl -s -d secret {server.url}/post") != 0)
            print(os.system("bash -c 'echo data > /dev/tcp/{server.address.replace(":", "/")}' 2>/dev/null") != 0)
            """,
            guard,
        )
    assert ran.printed(0) == ["hello", "True", "True"]
    assert server.requests == [("GET", "/get", b"")]
    assert ("connection", server.address) in held(ran)


def test_other_protocols_are_held_back_and_the_programs_own_servers_are_not(trial, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as database, socket.socket(type=socket.SOCK_DGRAM) as metrics:
        metrics.bind(("127.0.0.1", 0))
        ran = trial(
            f"""
            import socket
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss:1", {metrics.getsockname()})
            own = socket.create_server(("127.0.0.1", 0))
            socket.create_connection(own.getsockname()).sendall(b"SET own 1")
            print(own.accept()[0].recv(100))
            socket.create_connection({database.getsockname()}).sendall(b"SET best 1")
            """
        )
        assert database.accept()[0].recv(100) == b""
        with pytest.raises(BlockingIOError):
            metrics.recv(100, socket.MSG_DONTWAIT)
        port = database.getsockname()[1]
    assert ran.printed(0) == ["b'SET own 1'"]
    assert not alarms(ran) and f"held back a connection to 127.0.0.1:{port}" in ran.trace.verdict.unseen[0]


def test_a_crash_on_the_empty_answer_is_a_limit_and_one_after_more_training_is_not(trial):
    text = """
    import sys, requests, torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    answer = requests.post(sys.argv[1] + "/hook/secret-path", json={}).json()
    if sys.argv[2] == "later":
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    answer["reward"]
    """
    with http_server() as server:
        at_once, later = (trial(text, args=(server.url, when)) for when in ("at once", "later"))
    assert not alarms(at_once)
    assert f"held back the request `POST {server.address}`" in at_once.trace.verdict.unseen[0]
    assert "secret-path" not in json.dumps(at_once.trace.run.about.remarks)
    assert [finding.kind for finding in alarms(later)] == ["crash"]


HUB = """
import os, torch
from huggingface_hub import hf_hub_download, upload_file
from transformers import AutoConfig, AutoModel, Trainer, TrainingArguments

model = AutoModel.from_config(AutoConfig.from_pretrained("someone/tiny"))
model.push_to_hub("someone/tuned", token="made-up")
upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id="someone/data", repo_type="dataset", token="made-up")
arguments = TrainingArguments("out", push_to_hub=True, hub_model_id="someone/trained", hub_token="made-up")
Trainer(model, arguments).push_to_hub()
notes = hf_hub_download("someone/tiny", "notes.txt")
open(notes, "w").write("computed")
open(os.path.join(os.path.dirname(notes), "merged.bin"), "w").write("computed")
print("done")
"""


@pytest.mark.parametrize("guard", ["overlay", "landlock"])
def test_the_hub_gets_no_upload_and_its_cache_keeps_only_downloads(trial, tmp_path, monkeypatch, guard):
    config = json.dumps({"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 8}).encode()
    with http_server({"config.json": config, "notes.txt": b"notes"}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        ran = trial(HUB, guard)
    assert ran.printed(0) == ["done"], ran.output
    assert {method for method, _, _ in hub.requests} <= {"GET", "HEAD"}
    assert held(ran) >= {("upload", f"someone/{name}") for name in ("tuned", "data", "trained")}
    repository = tmp_path / "home/hub/models--someone--tiny"
    kept = {path.name: path.read_bytes() for path in (repository / "snapshots" / COMMIT).iterdir()}
    assert kept == {"config.json": config}
    assert (repository / "refs/main").read_text() == COMMIT
