"""What stays on this machine when a run, a recording or a report is handed on: secrets, and absolute paths."""

import contextlib
import hashlib
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

WITHHELD = "<withheld>"
_HIDDEN_PATH = re.compile(r"<withheld ([0-9a-f]{12})>/.*", re.DOTALL)
_KEY_KINDS = "api|access|private|secret|licen[cs]e|account|client|ssh|subscription|encryption|signing|app|master|auth"
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|passcode|credential"
    r"|(secrets?|token|authorization|cookies?|signature|webhook(_url)?"
    rf"|({_KEY_KINDS}|wandb|openai|aws)_?keys?|(^|_)(pass|pwd?|pin|auth|login|creds|jwt|bearer|sig)|^key)"
    r"(_?(\d+|value|string|hash))?$|key_id$"
)
_TERM_OF_ART = re.compile(r"(^|_)((low|high|band|first)_pass|(bos|eos|pad|cls|sep|mask|max)_token)$")
# A user's part in an address, with or without a scheme; the value of an Authorization header; and a PEM file.
_CREDENTIALS = re.compile(
    r"://[^/\s]*@|(^|:/)[^\s/:]*:(?!//)\S*@|://[^\s/:]*:\S*@|^(?i:bearer \S{8,}|basic (?=\S*(?-i:[\dA-Z]))\S{8,})$"
    r"|PRIVATE KEY-----"
)
# One or two short words that can be pronounced, which random letters seldom can.
_PLAIN_WORDS = re.compile(r"(?!.*[^aeiouy_ ]{4})(?=.{1,14}$)[A-Za-z][a-z]{0,10}([_ ][a-z]+)?")
_NAME_IN_TEXT = re.compile(r"(?<![\w-])(?:[\w-]+(?=[\"']?\s*[=:])|--[\w-]+(?=\s+[^\s-]))")


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy with `WITHHELD` for each secret, which its key gives away, or its form. `name` is the value's own key."""
    if _is_secret_name(name) and not _is_harmless(value, name):
        return WITHHELD
    if isinstance(value, Mapping):
        return {key: without_secrets(member, str(key)) for key, member in value.items()}
    if isinstance(value, list | tuple):  # in pairs and command lines, a name comes before its value
        names = ["", *(x if isinstance(x, str) and (x[:1] == "-" or len(value) == 2) else "" for x in value)]
        return [without_secrets(member, before) for member, before in zip(value, names)]
    text = str(value) if isinstance(value, str | Path) else ""
    for form in {text, urllib.parse.unquote(text)}:
        if _CREDENTIALS.search(form) or any(map(_is_secret_name, _NAME_IN_TEXT.findall(form))):
            return WITHHELD
    return value


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    return bool(_SECRET_NAME.search(words) and not _TERM_OF_ART.search(words))


def _is_harmless(value: Any, name: str) -> bool:
    """Nothing, or a switch, a count, a measure, a pin of a board or a word as a bare `key`, or a few of those."""
    if isinstance(value, list | tuple):
        return len(value) < 4 and all(_is_harmless(member, name) for member in value)
    if name == "key" and isinstance(value, str) and _PLAIN_WORDS.fullmatch(value):
        return not _is_secret_name(value)
    return abs(value) < 1000 if isinstance(value, int | float) else isinstance(value, str | None) and not value


def without_paths(value: Any) -> Any:
    """A copy in which absolute paths keep only their last part. This user's `with_paths` can bring them back."""

    def hidden(text: str) -> str:
        path = Path(text.removeprefix("file://"))
        # Topics and the names of devices begin with a slash too.
        top = path.parents[-2] if path.is_absolute() and len(path.parts) > 2 else None
        if top is None or top.name == "dev" or top not in top.parent.iterdir():
            return text
        return f"<withheld {remember('paths', os.fsencode(text))[:12]}>/{path.name}"

    return _each_text(hidden, value)


def with_paths(value: Any) -> Any:
    def restored(text: str) -> str:
        if found := _HIDDEN_PATH.fullmatch(text):
            with contextlib.suppress(OSError, StopIteration):
                return os.fsdecode(next(_folder("paths").glob(f"{found[1]}*")).read_bytes())
        return text

    return _each_text(restored, value)


def is_withheld(value: Any) -> bool:
    """Whether any part of it is."""
    if isinstance(value, Mapping | list):
        return any(map(is_withheld, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and (value == WITHHELD or bool(_HIDDEN_PATH.fullmatch(value)))


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_text(change, member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(change, member) for member in value]
    return change(os.fspath(value)) if isinstance(value, str | Path) else value


def remember(kind: str, content: bytes) -> str:
    """Keep `content` in the user's data directory, under its digest. Where that fails, they are asked again later."""
    digest = hashlib.sha256(content).hexdigest()
    with contextlib.suppress(OSError):
        if not is_remembered(kind, content):
            _folder(kind).mkdir(0o700, parents=True, exist_ok=True)
            (_folder(kind) / digest).write_bytes(content)
    return digest


def is_remembered(kind: str, content: bytes) -> bool:
    with contextlib.suppress(OSError):
        return (_folder(kind) / hashlib.sha256(content).hexdigest()).read_bytes() == content
    return False


def _folder(kind: str) -> Path:
    return platformdirs.user_data_path("offline-rl") / kind
