"""How long a small run and an import take, each beside its peers. Rounds are interleaved, and medians reported.

    python benchmarks/start.py [runs] [imports] [--rounds 5] [--script train.py] [--no-peers]

The program trains a two-layer GPT-2 for three steps on two ZeRO-3 ranks. Every launcher must print the
same result. The peers are spared DeepSpeed's shared-memory op, which zeroscope skips and they would compile.
The ipyparallel row needs `pip install ipyparallel`.
"""

import argparse
import compileall
import importlib.util
import math
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jupyter_client.manager import KernelManager
from rows import TORCHRUN, Row

import zeroscope

PROGRAM = """\
import deepspeed
import torch
from transformers import AutoModelForCausalLM, GPT2Config
from transformers.integrations import HfDeepSpeedConfig

settings = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
deepspeed.init_distributed()
torch.manual_seed(0)
keep_alive = HfDeepSpeedConfig(settings)
gpt2 = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=128, n_positions=32, n_embd=32, n_layer=2, n_head=2))
engine, *_ = deepspeed.initialize(model=gpt2, optimizer=torch.optim.AdamW(gpt2.parameters()), config=settings)
for _ in range(3):
    text = torch.randint(128, (2, 16), device=engine.device)
    loss = engine(input_ids=text, labels=text).loss
    engine.backward(loss)
    engine.step()
if engine.global_rank == 0:
    print(f"result: {loss.item():.6f}")
"""
NO_BUILD = "import deepspeed; deepspeed.ops.__compatible_ops__ = {}\n"
NOTEBOOK_LAUNCHER = """
def train():
    exec(open("train.py").read(), {{"__name__": "__main__"}})
notebook_launcher(train, num_processes=2, use_port="{port}")
"""
IPYPARALLEL = """
def train(rank):
    import os
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}")
    exec(open("train.py").read(), {{"__name__": "__main__"}})
with ipyparallel.Cluster(n=2, log_level=40) as client:
    answers = [client[rank].apply_async(train, rank) for rank in range(2)]
    [answer.get() for answer in answers]
    client.wait(answers)
    print(answers[0].stdout)
"""
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SETTLE_SECONDS = 1.0
AGAIN = "`%%zeroscope`, run again"
RUN_ALL = "`%%zeroscope`, straight after another"
FIRST = "`%%zeroscope`, the first of a kernel"
COMMAND, COLD = "`zeroscope run`", "`zeroscope run --cold`"
LAUNCHER, ENGINES = "accelerate's `notebook_launcher`", "ipyparallel with fresh engines"
TYPING_SECONDS = 10
QUICK_SAMPLES = 7
"""A run of under a second meets one moment's noise, so a round takes several: about as long as torchrun's one."""


@contextmanager
def kernel(folder, name, setup):
    """Yields a function that runs a cell, and returns all the text that it showed."""
    manager = KernelManager(transport="ipc", ip=str(folder / name))
    manager.start_kernel(cwd=str(folder), env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels()

    def run(code):
        shown = []
        client.execute_interactive(code, output_hook=lambda message: shown.append(message["content"]), timeout=600)
        texts = [one.get("text") or one.get("data", {}).get("text/plain") or one.get("evalue") for one in shown]
        return "\n".join(filter(None, texts))

    try:
        client.wait_for_ready(60)
        run(setup)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def python(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    return done.stdout + done.stderr


def measure(rows, rounds, check=lambda name, text: None, settle=0.0):
    """Each row's seconds in each round, after one round that fills the caches. A row may give its own seconds."""
    seconds = {name: [] for name in rows}
    for _ in range(rounds + 1):
        for name, action in rows.items():
            samples = []
            if name in (FIRST, COMMAND, COLD) and not seconds[name]:  # They have nothing of their own to fill.
                seconds[name].append(math.nan)
                continue
            if name == RUN_ALL:
                action()
            for _ in range(QUICK_SAMPLES if name in (AGAIN, RUN_ALL) and seconds[name] else 1):
                began = time.perf_counter()
                text = action()
                text, taken = text if isinstance(text, tuple) else (text, time.perf_counter() - began)
                samples.append(taken)
                check(name, text)
                time.sleep(0 if name == RUN_ALL else settle)
            time.sleep(settle if name == RUN_ALL else 0)
            seconds[name].append(statistics.median(samples))
            if settle:
                print(f"{name}: {', '.join(f'{one:.2f}' for one in samples)} s", file=sys.stderr, flush=True)
    return {name: times[1:] for name, times in seconds.items()}


def first_cell(folder, cell):
    with kernel(folder, "first", "%load_ext zeroscope") as run:
        time.sleep(TYPING_SECONDS)
        began = time.perf_counter()
        return run(cell), time.perf_counter() - began


def runs(rounds, script, peers=True):
    compileall.compile_dir(Path(zeroscope.__file__).parent, quiet=1)  # as pip does for an install that is not editable
    program, results = script.read_text() if script else PROGRAM, {}

    def check(name, text):
        if not (found := re.findall(r"result: (\S+)", text)) or results.setdefault("result", found[0]) != found[0]:
            sys.exit(f"{name} did not print the result {results.get('result', '')}:\n{text[-3000:]}")

    with tempfile.TemporaryDirectory() as name, ExitStack() as kernels:
        folder = Path(name)
        (folder / "train.py").write_text(NO_BUILD + program)
        ours = kernels.enter_context(kernel(folder, "a", "%load_ext zeroscope"))
        cell = f"%%zeroscope -n 2\n{program}"
        rows = {
            AGAIN: lambda: ours(cell),
            "torchrun": lambda: python(folder, *TORCHRUN, "train.py"),
            RUN_ALL: lambda: ours(cell),
            FIRST: lambda: first_cell(folder, cell),
            COMMAND: lambda: python(folder, "-m", "zeroscope", "run", "-n", "2", "train.py"),
        }
        if peers:
            # As in a real notebook, the kernel that accelerate forks has made the program's imports.
            imports = "\n".join(line for line in program.splitlines() if line.startswith(("import ", "from ")))
            theirs = kernels.enter_context(kernel(folder, "b", f"{imports}\nfrom accelerate import notebook_launcher"))
            rows[LAUNCHER] = lambda: theirs(NOTEBOOK_LAUNCHER.format(port=free_port()))
            rows[COLD] = lambda: python(folder, "-m", "zeroscope", "run", "-n", "2", "--cold", "train.py")
        if peers and importlib.util.find_spec("ipyparallel"):
            engines = kernels.enter_context(kernel(folder, "c", "import ipyparallel"))
            rows[ENGINES] = lambda: engines(IPYPARALLEL.format(port=free_port()))
        seconds = measure(rows, rounds, check, SETTLE_SECONDS)
    print("| Launcher | Seconds, median (range) | As fast as torchrun |\n|---|---|---|")
    for row, times in seconds.items():
        ratio = statistics.median(seconds["torchrun"]) / statistics.median(times)
        spread = f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"
        print(f"| {row} | {spread} | {ratio:.2f} times |")
    median = {row: statistics.median(times) for row, times in seconds.items()}
    base = median["torchrun"]
    others = "; ".join(f"{row} {median[row]:.1f} s" for row in ("torchrun", LAUNCHER, ENGINES) if row in median)
    cold = f"; with `--cold` {median[COLD] / base:.2f}" if peers else ""

    def faster(row):
        return f"{median[row]:.2f} s, {base / median[row]:.1f} times as fast as torchrun"

    return [
        Row("Running a cell again, until the report shows", faster(AGAIN), others),
        Row("The same with no pause between cells, as in Run All", faster(RUN_ALL)),
        Row(f"The first cell, {TYPING_SECONDS} s after `%load_ext`", faster(FIRST)),
        Row("`zeroscope run` from nothing", f"{median[COMMAND] / base:.2f} of torchrun's time{cold}"),
    ]


def imports(rounds):
    shell = "import IPython, time; shell = IPython.InteractiveShell.instance(); began = time.perf_counter()"
    extension = f"{shell}; shell.run_line_magic('load_ext', 'zeroscope'); print(time.perf_counter() - began)"
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            "`python -c 'import IPython'`": lambda: python(folder, "-c", "import IPython"),
            "`python -c 'import zeroscope'`": lambda: python(folder, "-c", "import zeroscope"),
            "`zeroscope --help`": lambda: python(folder, "-m", "zeroscope", "--help"),
        }
        seconds = measure(rows, rounds * 3)
        seconds["`%load_ext zeroscope` adds"] = [float(python(folder, "-c", extension)) for _ in range(rounds)]
    base = statistics.median(next(iter(seconds.values())))
    print("| Command | Milliseconds, median | Of `import IPython` |\n|---|---|---|")
    for row, times in seconds.items():
        print(f"| {row} | {1000 * statistics.median(times):.0f} | {statistics.median(times) / base:.2f} |")
    *_, helping, loading = (statistics.median(times) / base for times in seconds.values())
    result = f"{loading:.2f} and {helping:.2f} of `import IPython`"
    return [Row("`%load_ext zeroscope` and `zeroscope --help`", result)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["runs", "imports"], metavar="runs|imports")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--script", type=Path, help="another program that prints `result: VALUE`")
    parser.add_argument("--no-peers", action="store_true", help="compare with torchrun alone")
    options = parser.parse_args()
    if unknown := set(options.tables) - {"runs", "imports"}:
        parser.error(f"there is no table {min(unknown)}")
    if "runs" in options.tables:
        print(*runs(options.rounds, options.script, not options.no_peers), sep="\n")
    if "imports" in options.tables:
        imports(options.rounds)


if __name__ == "__main__":
    main()
