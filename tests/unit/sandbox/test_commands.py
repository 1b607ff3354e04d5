import shlex

import pytest

from zeroscope.launch.sandbox.gate import only_downloads


@pytest.mark.parametrize(
    "line",
    [
        "curl -fsSL https://example.org/a -o a",
        "/usr/bin/curl --location --output a -H 'Authorization: x' example.org",
        "curl -o - example.org",
        "wget -q -O a example.org",
        "wget --no-check-certificate -P data example.org",
        "git clone --depth 1 example.org/a",
        "git -C a lfs pull",
    ],
)
def test_a_command_that_only_downloads(line):
    assert only_downloads(shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        "curl -d a example.org",
        "curl -sda example.org",
        "curl -X DELETE example.org",
        "curl -T model.pt example.org",
        "curl --json {} example.org",
        "curl -K settings",
        "wget --post-data=a example.org",
        "wget --method=DELETE example.org",
        "git push origin fetch",
        "rsync a host:b",
        "",
    ],
)
def test_a_command_that_may_send(line):
    assert not only_downloads(shlex.split(line))
