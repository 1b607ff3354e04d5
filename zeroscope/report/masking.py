"""Finds secrets, names and tensor values in free text, and puts markers in their place."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Final

from zeroscope.trace.host_identity import HIDDEN, Identity, hide, names_a_secret

_TOKEN: Final = re.compile(
    r"""\b(?:hf_[A-Za-z0-9]{20,} | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,} | glpat-[\w-]{16,}
    | sk-[\w-]{20,} | xox[abeprs]-[\w-]{10,} | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | wandb_v1_\w{20,}
    | pypi-[\w-]{40,} | dapi[0-9a-f]{32} | (?<!-)eyJ[\w-]{8,2000}\.[\w-]{8,8000}\.[\w-]{8,})
    | -----BEGIN[A-Z ]{0,30}PRIVATE\ KEY-----[^-]*""",
    re.VERBOSE,
)
_CARRIED: Final = re.compile(
    r"""(://[^\s/:@]{0,200}:(?=[^\s/@]{1,500}@) | \b(?:Bearer|Basic)\ (?=[\w.~+/=-]{0,200}\d)(?=[\w.~+/=-]{12})
    | [?&](?:sig|signature|X-Amz-Signature|X-Amz-Credential|key)= | \blogin\((?:key=)?["'])[^\s@"'&]+""",
    re.VERBOSE,
)
_QUOTED: Final = re.compile(
    r"""(?<![\w-])([\w-]{3,80}) (?:["']\]?\ *[=:,] | (?::\ ?str)?\ *[=:]) \ *(?:default=)?
    [rbf]?(["'])(?=([^"'\n]{4,4000})\2)""",
    re.VERBOSE,
)
_BARE: Final = re.compile(r"""(?<![\w-])([\w-]{3,80})(=|:\ |\ )(?=([\w.~+/@!#%^*-]{6,4000}={0,2})(?![^\s"'&,;]))""")
_HOME: Final = re.compile(r"""(?:(?<![\w.~>-])/(?:home|Users)/|\b[A-Z]:\\{1,2}Users\\{1,2})[^\s/\\"':,;)]+""")
_INSTALLED: Final = re.compile(r"""(?<![^\s"'(])/[^\s"']{0,300}/(?=(?:site|dist)-packages/)""")
_ADDRESS: Final = re.compile(r"(?<![\w.=])(?!127\.|0\.0\.0\.0)(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)")
_MAIL: Final = re.compile(
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,4}\.(?:com|org|net|edu|gov|io|ai)\b"
)
_VALUES: Final = re.compile(r"\b(tensor|array)\((?=\[*\s*(?:[-+\d]|nan|inf|True|False))")
_VALUES_END: Final = re.compile(r"\)|,?\s*\b(?:device|dtype|grad_fn|requires_grad|size|shape)=")
_MORE_VALUES: Final = re.compile(r"\s*(?:[-+\[\d]|\.\.\.|nan|inf|True|False|$)")
_COMMON: Final = frozenset(
    {*keyword.kwlist, *dir(builtins)}
    | {"root", "user", "admin", "test", "dev", "app", "main", "master", "worker", "node", "host", "server", "runner"}
    | {"localhost", "model", "train", "data", "torch", "cuda", "gpu", "cpu", "rank", "python", "deepspeed"}
)
"""An account or machine of such a name is hidden only in paths and addresses, or code would be unreadable."""


def assigned_secrets(text: str, code: bool = False) -> Iterator[str]:
    """The values in `password = "..."`, `API_KEY=...` and `--token ...`. In code, a bare value is a variable."""
    for name, _, value in _QUOTED.findall(text):
        if names_a_secret(name) and not names_a_secret(value) and not re.fullmatch(r"[<\[{].*[>\]}]|.*\s.*\s.*", value):
            yield value
    for name, sign, value in _BARE.findall(text):
        flag, looks_random = name.startswith("--"), bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))
        certain = flag or (not code and sign == "=")
        if names_a_secret(name) and not value.startswith("-") and (certain or (sign != " " and looks_random)):
            yield value


def hide_values(line: str, continued: bool = False) -> tuple[str, bool]:
    """A line without the numbers of printed tensors, and whether they go on in the next line."""
    kept, at = [], 0
    inside = continued and bool(_MORE_VALUES.match(line))
    while True:
        if inside:
            end = _VALUES_END.search(line, at)
            kept.append("...")
            if end is None:
                return "".join(kept), True
            at = end.start()
        start = _VALUES.search(line, at)
        if start is None:
            return "".join(kept) + line[at:], False
        kept.append(line[at : start.end()])
        at, inside = start.end(), True


class Mask:
    """Hides a known set of secrets and names, and anything that looks like a token, home folder or address."""

    def __init__(self, secrets: Iterable[str], identities: Iterable[Identity], words: Collection[str] = ()) -> None:
        self._secrets = set(secrets)
        self._known: dict[str, str] = {}
        self._markers: dict[str, str] = {}
        homes = set()
        for one in identities:
            homes.add(one.home.rstrip("/"))
            self._markers |= {one.host: "<host>", one.host.partition(".")[0]: "<host>", one.user: "<user>"}
        names = sorted((name for name in self._markers if name and not name.isdigit()), key=len, reverse=True)
        plain = [name for name in names if len(name) < 3 or name in _COMMON or name in words]
        self._homes = self._any_of(r"(?<![\w.~>-])(?:{0})(?![\w.-])", sorted(homes - {"", "~"}, key=len, reverse=True))
        self._names = self._any_of(r"(?<![^\W_])(?<!<)(?:{0})(?![^\W_])", [x for x in names if x not in plain])
        self._plain = self._any_of(r"(?<![\w.<])(?:{0})(?=@\w)|(?<=\w@)(?:{0})\b(?![.(\[])", plain)
        self._folders = self._any_of(
            r"(?<=/)(?:{0})(?=/)", [x for x in plain if x not in _COMMON or x in dir(builtins)]
        )

    @staticmethod
    def _any_of(template: str, names: list[str]) -> re.Pattern[str] | None:
        return re.compile(template.format("|".join(map(re.escape, names)))) if names else None

    def __call__(self, text: str) -> str:
        if text not in self._known:
            self._known[text] = self._clean(text)
        return self._known[text]

    def _clean(self, text: str) -> str:
        # Line numbers must keep their meaning, so a key of many lines leaves as many.
        text = _TOKEN.sub(lambda found: HIDDEN + "\n" * found[0].count("\n"), text)
        text = _CARRIED.sub(rf"\1{HIDDEN}", hide(text, self._secrets))
        text = _INSTALLED.sub("", text)
        text = _HOME.sub("~", self._homes.sub("~", text) if self._homes else text)
        text = _ADDRESS.sub("<address>", _MAIL.sub("<address>", text))
        for pattern in (self._names, self._plain, self._folders):
            if pattern:
                text = pattern.sub(lambda found: self._markers[found[0]], text)
        return text
