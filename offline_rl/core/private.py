"""What stays on this machine when a run, a recording or a report is handed on: secrets, and absolute paths."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

WITHHELD = "<withheld>"
_HIDDEN_PATH = re.compile(r"<withheld ([0-9a-f]{12})>/.*", re.DOTALL)
_KEY_KINDS = "api|access|private|secret|licen[cs]e|account|client|ssh|subscription|encryption|signing|app|master|auth"
_SECRET_NAME = re.compile(
    r"(passw(or)?ds?|passphrase|passcode|secrets?|token|credentials?|authorization|cookies?|signature"
    rf"|({_KEY_KINDS})_?keys?(_id)?|(^|_)(pass|pwd?|pin|auth|creds|jwt|bearer|sig)|^key)(_?\d+)?$"
)
# A user's part in an address, with or without a scheme, and the value of an Authorization header.
_CREDENTIALS = re.compile(r"://[^/\s]*@|(^|://)[^\s/:]*:(?!//)\S*@|^(bearer|basic) \S{8,}$", re.IGNORECASE)


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy with `WITHHELD` for each secret, which its key gives away, or its form. `name` is the value's own key."""
    is_small = isinstance(value, int | float) and abs(value) < 1000  # a switch, a count or a pin of a board
    if _is_secret_name(name) and not is_small and value is not None and not (isinstance(value, str) and not value):
        return WITHHELD
    if isinstance(value, Mapping):
        return {key: without_secrets(member, str(key)) for key, member in value.items()}
    if isinstance(value, list | tuple):  # in pairs and command lines, a name comes before its value
        names = ["", *(x if isinstance(x, str) and (x[:1] == "-" or len(value) == 2) else "" for x in value)]
        return [without_secrets(member, before) for member, before in zip(value, names)]
    if isinstance(value, str) and (
        _CREDENTIALS.search(value) or any(map(_is_secret_name, re.findall(r"([\w-]+)[\"']?\s*[=:]", value)))
    ):
        return WITHHELD
    return value


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")))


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
