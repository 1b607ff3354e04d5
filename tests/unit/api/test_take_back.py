"""Taking a patch back in files."""

import base64
import json

import pytest

from zeroscope.api.fixing.take_back import are_written, take_back
from zeroscope.errors import LaunchError


@pytest.fixture
def patched(tmp_path):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_bytes("# é\r\nwith g:\r\n    f()\r\n".encode())
    sources = [{"file": str(path), "before": "# é\nf()\n", "after": "# é\nwith g:\n    f()\n"} for path in paths]
    return paths, base64.b64encode(json.dumps(sources).encode()).decode()


def test_every_file_gets_its_bytes_back(patched):
    paths, request = patched
    assert are_written(request) == "yes"
    take_back(request)
    assert [path.read_bytes() for path in paths] == ["# é\r\nf()\r\n".encode()] * 2
    assert are_written(request) == "no"


def test_no_file_is_touched_if_one_was_edited_since(patched):
    (first, second), request = patched
    second.write_text("mine()\n")
    with pytest.raises(LaunchError, match=r"b\.py has changed since the patch was written"):
        take_back(request)
    assert "with g" in first.read_text("utf-8") and second.read_text() == "mine()\n"
