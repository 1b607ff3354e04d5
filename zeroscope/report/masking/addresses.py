"""E-mail and IP addresses, told apart from matrix products, slices and version numbers."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterator
from typing import Final

from zeroscope.privacy.edits import Edit

ADDRESS: Final = "<address>"
_MAIL: Final = re.compile(r"(?<![\w.+%-])([\w.+%-]{1,64}+)@((?:[\w-]{1,63}+\.){1,6})([A-Za-z]{2,24}+)(?![\w(\[]|\.\w)")
_TOP_LEVEL_DOMAINS: Final = """
    com org net edu gov mil int info biz name pro dev app tech cloud xyz online site email science eus cat example
    test invalid local internal corp lan ac ad ae af ag ai al am ao aq ar as at au aw ax az ba bb bd be bf bg bh bi
    bj bm bn bo br bs bt bw by bz ca cc cd cf cg ch ci ck cl cm cn co cr cu cv cw cx cy cz de dj dk dm do dz ec ee
    eg er es et eu fi fj fk fm fo fr ga gd ge gf gg gh gi gl gm gn gp gq gr gs gt gu gw gy hk hm hn hr ht hu id ie
    il im in io iq ir is it je jm jo jp ke kg kh ki km kn kp kr kw ky kz la lb lc li lk lr ls lt lu lv ly ma mc md
    me mg mh mk ml mm mn mo mp mq mr ms mt mu mv mw mx my mz na nc ne nf ng ni nl no np nr nu nz om pa pe pf pg ph
    pk pl pm pn pr ps pt pw py qa re ro rs ru rw sa sb sc sd se sg sh si sk sl sm sn so sr ss st su sv sx sy sz tc
    td tf tg th tj tk tl tm tn to tr tt tv tw tz ua ug uk us uy uz va vc ve vg vi vn vu wf ws ye yt za zm zw
"""
_ENDINGS: Final = frozenset(_TOP_LEVEL_DOMAINS.split())
_OPERANDS: Final = frozenset({"self", "torch", "np", "model", "module", "layer", "ctx"})
_IPV4: Final = re.compile(r"(?<![A-Za-z0-9.])(?:\d{1,3}\.){3}\d{1,3}(?![A-Za-z0-9]|\.\d)")
_IPV6: Final = re.compile(r"(?<![\w:])[23fF][0-9a-fA-F]{3}:[0-9a-fA-F:]{2,34}+(?!\w)")
_NETWORK: Final = re.compile(r"addr|host|(?<![a-z])ip|peer|server|endpoint|node|proxy|connect|ssh|://|@", re.IGNORECASE)
_BEFORE_A_VERSION: Final = re.compile(
    r"(?:version|cu(?:da|dnn|blas|rand|solver|sparse|fft|\d\d)|nccl|driver|opencv|tensorrt)"
    r"""[\w-]{0,20}[ :=<>!"'(]{0,6}$"""
    r"|\w[=~<>!]=$",
    re.IGNORECASE,
)
_DASHED: Final = re.compile(r"(?<![\w-])(?:ip|ec2)-\d{1,3}(?:-\d{1,3}){3}(?!\w)")
"""A cloud machine's name, which spells its address."""
_MASTER: Final = re.compile(
    r"""(?:master[_-]addr(?:ess)?|main[_-]process[_-]ip|rdzv[_-]endpoint)
    (?:(?:["']\]?\ ?[=:,]|\ ?[=:])\ ?["']|=|\ (?=[\w-]{1,63}\.\w))
    ([A-Za-z][\w-]{0,62}+(?:\.[\w-]{1,63}+){0,8}+)(?![(\[])""",
    re.VERBOSE | re.IGNORECASE,
)


def mail_addresses(text: str) -> Iterator[Edit]:
    if "@" not in text:
        return
    for found in _MAIL.finditer(text):
        user, domain, ending = found.groups()
        before = text[max(found.start() - 12, 0) : found.start()]
        announced = before.endswith("<") or "mail" in before.lower()
        known = (ending.lower() if user.isupper() and domain.isupper() else ending) in _ENDINGS
        product = len(ending) == 2 and (len(user + domain) <= 4 or domain[:-1].partition(".")[0] in _OPERANDS)
        # In `user:password@host` and `git@host`, what stands before the host is no mailbox.
        if (announced or (known and not product)) and user != "git" and not re.search(r"//$|//.*:$", before):
            yield Edit(*found.span(), ADDRESS)


def _is_version(text: str, found: re.Match[str]) -> bool:
    numbers = [int(part) for part in found[0].split(".")]
    if numbers[0] > 40 or re.match(r"\]?:\d|/\d", text[found.end() : found.end() + 3]):
        return False
    before = text[max(found.start() - 40, 0) : found.start()].rpartition("\n")[2]
    if _BEFORE_A_VERSION.search(before):
        return True
    return numbers[0] < 10 and max(numbers[1:3]) <= 30 and not _NETWORK.search(before)


def network_addresses(text: str) -> Iterator[Edit]:
    for found in (*_IPV4.finditer(text), *_IPV6.finditer(text)):
        written = found[0] if found[0].endswith("::") else found[0].rstrip(":")
        try:
            address = ipaddress.ip_address(written)
        except ValueError:
            continue
        if address.version == 4:
            harmless = address.is_loopback or written.startswith(("0.", "255.")) or _is_version(text, found)
        else:
            harmless = bool(re.fullmatch(r"\d+::\d*", written))
        if not harmless:
            yield Edit(found.start(), found.start() + len(written), ADDRESS)
    if "ip-" in text or "ec2-" in text:
        yield from (Edit(*found.span(), ADDRESS) for found in _DASHED.finditer(text))
    lower = text.lower()
    if not any(word in lower for word in ("master", "process", "rdzv")):
        return
    for found in _MASTER.finditer(text):
        # A bare name can be a variable, and one with a digit, a hyphen or a domain is a machine.
        if re.search(r"[\d-]|\..*\.", found[1]) or (text[found.start(1) - 1] in "\"'" and found[1] != "localhost"):
            yield Edit(*found.span(1), ADDRESS)
