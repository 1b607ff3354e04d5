"""Secrets that their own shape gives away: services' tokens, private keys, and credentials in URLs and headers."""

from __future__ import annotations

import importlib
import logging
import re
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Final

from zeroscope.privacy.edits import Edit
from zeroscope.privacy.names import Hint, is_secret, looks_random

_DETECTORS: Final = (
    "artifactory.ArtifactoryDetector",
    "aws.AWSKeyDetector",
    "discord.DiscordBotTokenDetector",
    "github_token.GitHubTokenDetector",
    "gitlab_token.GitLabTokenDetector",
    "mailchimp.MailchimpDetector",
    "openai.OpenAIDetector",
    "pypi_token.PypiTokenDetector",
    "sendgrid.SendGridDetector",
    "slack.SlackDetector",
    "square_oauth.SquareOAuthDetector",
    "stripe.StripeDetector",
    "telegram_token.TelegramBotTokenDetector",
    "twilio.TwilioKeyDetector",
)
"""Those of detect-secrets that know a token by itself. The ones that go by entropy would take every hash for one."""
_CANDIDATE: Final = re.compile(r"(?<![\w.:/-])[\w.:/-]{15,}+", re.ASCII)
_PIECE: Final = 400
"""The library's patterns can take quadratic time, so a longer word is given to them in overlapping pieces."""
_REST: Final = re.compile(r"[\w-]*", re.ASCII)
_MORE_TOKENS: Final = re.compile(
    r"""(?<![A-Za-z0-9])(?:(?:hf|api_org|gh[pousr]|gsk|r8|npm|[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{20,}
    | (?:github_pat|wandb_v1|dckr_pat|lsv2_[ps][tk])_\w{20,} | (?:glpat|nvapi|xai|pplx|tvly|pypi)-[\w-]{16,}
    | sk-[\w-]{20,} | xox[abeprs]-[\w-]{10,} | AIza[\w-]{30,} | ya29\.[\w-]{20,} | dapi[0-9a-f]{32}
    | (?<![_-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)""",
    re.VERBOSE | re.ASCII,
)
"""Services that detect-secrets lacks, most of them for machine learning, and those whose tokens vary in length."""
_CARRIED: Final = re.compile(
    r"""(?:\b(?P<scheme>[Bb]earer|Basic|Token)\ (?![Aa]uth)(?=[\w.~+/=-]{12})
    | \b[Aa]uthorization["']?:\ ["']?[A-Za-z]{3,12}\ (?=[\w.~+/=-]{6})
    | [?&](?:sig|[Ss]ignature|X-(?:Amz|Goog)-(?:Signature|Credential)|key)=
    | \bcurl\ (?:\S{1,200}\ ){0,6}?(?:-u|--user)\ ["']?[\w.@-]{0,80}:
    | hooks\.slack\.com/services/ | discord(?:app)?\.com/api/webhooks/
    | \b(?:wandb|swanlab)\ login\ (?:--relogin\ )?(?!-)(?=[\w-]{16}))(?P<value>[\w.~+/=%-]++)""",
    re.VERBOSE,
)
_CARRIERS: Final = ("earer ", "Basic ", "Token ", "uthorization", "?", "&", "hooks", " login ", "curl ")
"""A search for plain text is many times quicker than the pattern."""
_URL: Final = re.compile(r"""://((?:(?!://)[^\s"'<>`])++)""")
_AT_HOST: Final = re.compile(r"@(?=([\w.-]{1,253}+|\[[\da-f:]{2,45}\]|\{[\w.]{1,80}\}|$)(?![^:/?#,;)\]\\]))")
_KEY_START: Final = re.compile(r"-{4,5} ?BEGIN[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)? ?-{4,5}")
_KEY_GAP: Final = (
    r"""(?:\\++[nr]?|\[rank\d{1,5}\]:|[bu](?=["'])|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]{0,99}|[\s"',#]"""
    r"|\+(?![A-Za-z0-9+/]))*+"
)
_KEY_LINE: Final = re.compile(rf"{_KEY_GAP}([A-Za-z0-9+/=]++)")
_KEY_END: Final = re.compile(rf"{_KEY_GAP}(?:=[A-Za-z0-9+/]{{4}}{_KEY_GAP})?-{{4,5}} ?END")
_LONE_KEY_LINE: Final = re.compile(
    r"""(?<![^\s"'])(?:(?:MII|b3BlbnNzaC1rZXk|LS0tLS1CRUdJT)[A-Za-z0-9+/=]{40,}+"""
    r"|(?:[A-Za-z0-9+/]{70}|[A-Za-z0-9+/]{64})$(?:\n[A-Za-z0-9+/=]{1,70}+(?=\n-----END))?)",
    re.MULTILINE,
)
"""A key's body without its first line, or a whole key in base64."""


@cache
def _library_patterns() -> tuple[re.Pattern[str], ...]:
    """Only the patterns are taken: a detector itself can ask the service whether a token is valid."""
    show = warnings.showwarning
    patterns: list[re.Pattern[str]] = []
    for detector in _DETECTORS:
        module, _, name = detector.partition(".")
        patterns += getattr(importlib.import_module(f"detect_secrets.plugins.{module}"), name).denylist
    if warnings.showwarning is not show:
        logging.captureWarnings(False)  # The import sends the warnings of the whole process to `logging`.
    return tuple(patterns)


def _secret(text: str, start: int, end: int) -> Edit:
    return Edit(start, end, secret=text[start:end])


def _tokens(text: str) -> Iterator[Edit]:
    for word in _CANDIDATE.finditer(text):
        if not word[0].strip("0123456789.e-"):
            continue
        for found in _MORE_TOKENS.finditer(text, *word.span()):
            if looks_random(found[0]) or not re.fullmatch(r"[a-z]+(?:[_-][a-z\d]{1,12})+", found[0]):
                yield _secret(text, *found.span())
        # Most runs print no such word, and never pay for the import.
        if len(word[0]) < 20 or not (looks_random(word[0]) or re.search(r"[A-Z]{20}", word[0])):
            continue
        end = 0
        for offset in range(word.start(), word.end(), _PIECE // 2):
            piece = text[offset : min(offset + _PIECE, word.end())]
            spans = sorted(found.span() for pattern in _library_patterns() for found in pattern.finditer(piece))
            for start, stop in ((offset + first, offset + last) for first, last in spans):
                if start >= end and stop - start >= 20 and not text[start - 1 : start].isalnum():
                    rest = _REST.match(text, stop)
                    end = rest.end() if rest else stop
                    yield _secret(text, start, end)


def _in_urls(text: str) -> Iterator[Edit]:
    if "://" not in text:
        return
    for url in _URL.finditer(text):
        rest, start = url[1], url.start(1)
        authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
        # Without an `@` of its own, `host:8080/repo@main` is an address, and `user:a/b@host` a password with a slash.
        if "@" not in rest or ("@" not in authority and not re.match(r"[^:\[]*:(?!\d{1,5}$)", authority)):
            continue
        hosts = list(_AT_HOST.finditer(rest, max(authority.rfind("@"), 0)))
        end = next((host.start() for host in hosts if "." in host[1]), hosts[-1].start() if hosts else rest.rfind("@"))
        user, colon, password = rest[:end].partition(":")
        if colon and is_secret(Hint.CERTAIN, password):
            yield _secret(text, start + len(user) + 1, start + end)
        alone = not password or password == "x-oauth-basic"
        strength = Hint.CERTAIN if alone and text.endswith(("http", "https"), 0, url.start()) else Hint.FAINT
        if is_secret(strength, user):
            yield Edit(start, start + len(user), secret=user * is_secret(Hint.LIKELY, user))


def _private_keys(text: str) -> Iterator[Edit]:
    """Only the body's own characters go, so that the quotes around its lines in code stay."""
    for start in _KEY_START.finditer(text):
        at = start.end()
        while (line := _KEY_LINE.match(text, at)) and (len(line[1]) >= 16 or _KEY_END.match(text, line.end())):
            yield _secret(text, *line.span(1))
            at = line.end()
    for line in _LONE_KEY_LINE.finditer(text):
        if line[0] not in (line[0].lower(), line[0].upper()) and looks_random(line[0]):
            yield _secret(text, *line.span())


def _carried(text: str) -> Iterator[Edit]:
    if not any(sign in text for sign in _CARRIERS):
        return
    for found in _CARRIED.finditer(text):
        # "Basic tokenizer-related ..." and "Token type_ids" are prose.
        if not found["scheme"] or looks_random(found["value"]) or found["scheme"].lower() == "bearer":
            yield _secret(text, *found.span("value"))


def shaped_secrets(text: str) -> Iterator[Edit]:
    yield from _tokens(text)
    yield from _in_urls(text)
    yield from _private_keys(text)
    yield from _carried(text)
