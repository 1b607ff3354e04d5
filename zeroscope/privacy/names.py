"""Judges, from a name and the value that it is given, whether that value is a secret."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import lru_cache
from typing import Final


class Hint(IntEnum):
    """How strongly a name says that its value is a secret."""

    NONE = 0
    FAINT = 1
    """A name such as `key`: the value is a secret only if it looks random."""
    LIKELY = 2
    """A name such as `token` or `acme_key`: the value is a secret unless it reads as a word or an identifier."""
    CERTAIN = 3
    """A name such as `password` or `wandb_key`."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD: Final = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CERTAIN: Final = re.compile(
    r"(?:passw(?:or)?ds?|passphrase|passcode|secrets?|credentials?|authorization|webhook"
    r"|(?:api|access|secret|private|auth|wandb|hf|hub|github)(?:key|token))$|^(?:creds|dsn|pwd|pw|jwt|bearer)$"
)
_AMBIGUOUS: Final = _words("key token pass pat auth cookie")
_OWNERS: Final = _words(
    "api access secret private auth oauth bearer refresh session account license licence signing encryption client "
    "app service subscription admin root user login deploy bot ssh gpg security sas jwt personal db database sql "
    "mysql pg postgres redis mongo smtp mail email ftp proxy registry wandb hf hub huggingface face openai anthropic "
    "claude gemini cohere mistral groq together replicate comet neptune mlflow clearml kaggle aws azure gcp google "
    "github gh gitlab git slack discord telegram stripe twilio sendgrid databricks docker pypi npm vault ngc"
)
"""Before `key`, `token` or `pass`, these make it a credential."""
_DATA: Final = _words(
    "pad padding bos eos eot eod eom unk sep cls mask masked image img video audio vision start end stop next prev "
    "last first new special added sentinel placeholder prefix suffix blank delimiter boi eoi per max min num top "
    "target label input output text prompt answer think tool query value sort sorting group cache state dict metric "
    "loss column col field feature data dataset batch param parameter weight layer module model config lookup "
    "index primary foreign partition shard object public rng prng random forward backward "
    "run job task experiment exp split event step checkpoint ckpt adapter attn attention"
)
"""Before `key`, `token` or `pass`, these make it a piece of a vocabulary, a table or a model."""
_FILLERS: Final = _words("value val str string b raw default")
_DESCRIPTORS: Final = _words(
    "file files path dir folder name names env var variable id ids idx index type types len length size count "
    "prompt pattern regex field header mode method format url uri endpoint prefix suffix expiry ttl"
)
"""A name that ends with one of these describes a secret, and does not hold it."""
_PLACEHOLDER: Final = re.compile(
    r"<[^<>]*>|\[[A-Z_ ]*\]|\$?\{+[\w.:!\[\] ]*\}+|\$[A-Z_]+|%(?:\(\w+\))?s|\W*"
    r"|(?i:none|null|true|false|yes|no|on|off|auto|0|1|(?:bearer|basic|token)(?: <secret>| \{\w*\})?)"
)
_WORDLIKE: Final = re.compile(
    r"(?:[A-Z]{0,6}+[a-z]{2,16}+\d{0,2}+|[A-Z]{2,16}+\d{0,2}+(?![a-z])){0,8}+[A-Za-z]?\d{0,2}"
)
_CONSONANTS: Final = re.compile(r"[b-df-hj-np-tv-xz]{6}|[B-DF-HJ-NP-TV-XZ]{7}")
_RUN: Final = re.compile(r"[A-Za-z0-9]{10,}")
_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PATH: Final = re.compile(r"(?:~|\.{1,2})?/[\w./ -]*|[\w./~-]+\.(?:json|pem|key|txt|ya?ml|env|toml|ini|crt)")


def _hint(words: list[str]) -> Hint:
    while words and words[-1] in _FILLERS:
        words = words[:-1]
    if words[-3:] == ["access", "key", "id"] or words[-2:] == ["webhook", "url"]:
        return Hint.CERTAIN
    if not words or words[-1] in _DESCRIPTORS:
        return Hint.NONE
    *before, last = words
    if _CERTAIN.search(last):
        return Hint.CERTAIN
    if last in ("keys", "tokens"):
        return Hint.CERTAIN if before[-1:] and before[-1] in _OWNERS - {"user", "session"} else Hint.NONE
    if last in _AMBIGUOUS:
        if not before:
            return Hint.FAINT if last in ("key", "pat") else Hint.LIKELY
        if before[-1] in _DATA:
            return Hint.NONE
        if _OWNERS.intersection(before):
            return Hint.CERTAIN
        return Hint.FAINT if _DATA.intersection(before) else Hint.LIKELY
    if last in _OWNERS and _AMBIGUOUS.intersection(before[-1:]):
        return Hint.CERTAIN
    # As in PASSWORD_STAGING, where more follows the telling word.
    earlier = _hint(before)
    return Hint.LIKELY if earlier is Hint.CERTAIN else min(earlier, Hint.FAINT)


@lru_cache(4096)
def hint(name: str) -> Hint:
    """For a variable, a key, a flag or a header, in any case and with any separators."""
    if name in ("TOKEN", "--token", "PASS", "--pass", "PAT"):
        return Hint.CERTAIN
    if name in ("KEY", "--key"):
        return Hint.LIKELY
    return _hint([word.lower() for word in _WORD.findall(name[-80:])])


def hint_within(outer: str, name: str) -> Hint:
    """For `wandb.key`, or `key` in a section called `wandb`."""
    return Hint.CERTAIN if hint(name) and hint(f"{outer}_{name}") is Hint.CERTAIN else hint(name)


def _is_wordlike(run: str) -> bool:
    """Words are longer than the pieces into which case and digits cut random text, and have few numbers between."""
    if not _WORDLIKE.fullmatch(run) or _CONSONANTS.search(run):
        return False
    return len(run) < 10 or (len(re.findall(r"\d+", run)) <= 2 and len(run) >= 3 * len(_WORD.findall(run)))


def looks_random(text: str) -> bool:
    """It holds a long run of letters and digits that is neither a number nor words such as `Qwen2ForCausalLM`."""
    runs = (found[0] for found in _RUN.finditer(text))
    return any(not run.isdigit() and not _is_wordlike(run) for run in runs) or bool(_UUID.search(text))


def _reads_as_words(value: str) -> bool:
    if re.search(r"secret|passw", value, re.IGNORECASE) or looks_random(value):
        return False
    if len(value) < 8 or not value.isascii() or re.search(r"[\s\\]", value):
        return True
    if re.fullmatch(r"[A-Za-z]+\d+|[a-z]{14,}", value):
        return False
    return all(_WORDLIKE.fullmatch(part) for part in re.split(r"[_./]", value.strip("#@")))


def is_secret(strength: Hint, value: str) -> bool:
    value = value.strip()
    if not strength or _PLACEHOLDER.fullmatch(value):
        return False
    if len(value) < 300 and _PATH.fullmatch(value) and not looks_random(value):
        return False
    if strength is Hint.FAINT:
        return looks_random(value) and not re.search(r"\s", value)
    return strength is Hint.CERTAIN or not _reads_as_words(value)
