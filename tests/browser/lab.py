"""A real JupyterLab on the loopback interface, with the extension of this checkout, and ways to drive it."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import nbformat
from playwright.sync_api import Locator, Page

REPOSITORY = Path(__file__).parents[2]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise the cells that are out of sight are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass
class Lab:
    url: str
    token: str
    root: Path
    """The folder that it serves, in which kernels start."""

    def visit(self, page: Page, name: str = "") -> None:
        """Opens a file in a new, empty workspace; with no name, only the file browser."""
        page.goto(f"{self.url}lab/workspaces/{secrets.token_hex(4)}{name and f'/tree/{name}'}?token={self.token}")
        page.wait_for_function("window.jupyterapp !== undefined")
        page.evaluate("jupyterapp.restored.then(() => null)")

    def notebook(self, page: Page, cells: list, name: str = "") -> Path:
        """Writes a notebook from code strings or nbformat cells, and opens it with its kernel ready."""
        path = self.root / (name or f"{secrets.token_hex(4)}.ipynb")
        made = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": kernel}), path)
        self.visit(page, path.name)
        page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
        return path

    def command(self, page: Page, name: str, **arguments: object) -> None:
        """Such as `docmanager:save` or `notebook:interrupt-kernel`."""
        page.evaluate("([name, given]) => jupyterapp.commands.execute(name, given).then(() => null)", [name, arguments])

    def run(self, page: Page, index: int, wait: bool = True) -> Locator:
        """Runs a cell, and gives its output area."""
        page.evaluate(
            """([index, wait]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.deselectAll();
                notebook.activeCellIndex = index;
                const done = jupyterapp.commands.execute("notebook:run-cell").then(() => null);
                return wait ? done : null;
            }""",
            [index, wait],
        )
        return page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea").first

    def end_kernels(self, page: Page) -> None:
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


@contextmanager
def serve(folder: Path, extension: bool = True) -> Iterator[Lab]:
    """Everything that the server reads and writes is under `folder`. Kernels can import `tests`."""
    root, runtime, config = folder / "root", folder / "runtime", folder / "config"
    root.mkdir(parents=True)
    shutil.copytree(str(files("zeroscope") / "labextension"), folder / "data" / "labextensions" / "zeroscope")
    settings = {f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings": one for name, one in _SETTINGS.items()}
    settings["labconfig/page_config.json"] = {"disabledExtensions": {"zeroscope": not extension}}
    for name, values in settings.items():
        (config / name).parent.mkdir(parents=True, exist_ok=True)
        (config / name).write_text(json.dumps(values))
    token = secrets.token_hex(16)
    environment = {
        **os.environ,
        "JUPYTER_PATH": str(folder / "data"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_CONFIG_DIR": str(config),
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_TOKEN": token,
        "IPYTHONDIR": str(folder / "ipython"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
    }
    command = [
        sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0",
        "--expose-app-in-browser", "--LabApp.news_url=", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=root, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 120
        while not list(runtime.glob("jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline, (
                f"JupyterLab did not start:\n{log.read_text()}"
            )
            time.sleep(0.1)
        yield Lab(json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"], token, root)
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
