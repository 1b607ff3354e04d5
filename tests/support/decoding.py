"""All the text that a shared file holds, however it is packed."""

import base64
import contextlib
import gzip
import html
import re

_PACKED = re.compile(r"(H4sI[A-Za-z0-9+/]{20,}=*)|(?<=;base64,)([A-Za-z0-9+/]{20,}=*)")


def decoded(content: bytes | str) -> str:
    """The text itself, then what each piece of gzip or base64 in it holds, to any depth."""
    if isinstance(content, bytes):
        content = (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).decode(errors="replace")
    layers = [html.unescape(content)]
    for found in _PACKED.finditer(content):
        with contextlib.suppress(ValueError):
            layers.append(decoded(base64.b64decode(found[0])))
    return "\n".join(layers)
