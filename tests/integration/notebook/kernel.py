"""A real kernel with the extension loaded, and what its cells show."""

import textwrap
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager


@dataclass
class Outputs:
    number: int = 0
    displays: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    """Every text that an output has had."""
    whole: str = ""
    """The HTML that JupyterLab shows in place of filtered output."""
    streams: str = ""
    value: str = ""
    status: str = ""
    """With `error`, a front end's queued cells are cancelled."""

    @property
    def text(self):
        return "\n".join([*(data["text/plain"] for data in self.displays.values()), self.streams])


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.run("%load_ext zeroscope")

    def run(self, code, on_text=lambda text: None, cell=None):
        """`cell` is the id that JupyterLab would send."""
        outputs = Outputs()
        self.client.session.metadata = {"cellId": cell} if cell else {}

        def take(message):
            kind, content = message["msg_type"], message["content"]
            assert kind != "error", "\n".join(content["traceback"])
            if kind == "execute_input":
                outputs.number = content["execution_count"]
            elif kind == "stream":
                outputs.streams += content["text"]
            elif kind == "execute_result":
                outputs.value = content["data"]["text/plain"]
            elif kind in ("display_data", "update_display_data"):
                outputs.displays[content["transient"].get("display_id", len(outputs.displays))] = content["data"]
                outputs.whole = content["transient"].get("zeroscope", {}).get("html", outputs.whole)
                outputs.history.append(content["data"]["text/plain"])
                on_text(outputs.history[-1])

        code = textwrap.dedent(code).strip()
        reply = self.client.execute_interactive(code, output_hook=take, timeout=120, stop_on_error=False)
        outputs.status = reply["content"]["status"]
        return outputs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
