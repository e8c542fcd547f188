"""From the message definitions in a bag to functions that unpack its messages.

rosbags writes the names in a definition into Python source, which it runs. So only plain names get that far, and the
constants, whose values are free text, are left out.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional

_NAME = "[A-Za-z][A-Za-z0-9_]*"
_NUMBERS = "bool|byte|char|u?int(8|16|32|64)|float(32|64)"
_LONGEST_LIST = 10_000
"""Of the texts and messages in a type's arrays of fixed length, since each takes lines of that source."""

Fields = list[tuple[str, Any]]


@functools.lru_cache(256)
def unpacker(name: str, definition: str, language: str, is_ros1: bool) -> Callable[[bytes], Any]:
    """`language` is `MSG`, `IDL`, or `NONE` in a bag from before ROS 2 Iron, which holds no definitions."""
    typesys = optional("rosbags.typesys", "ros")
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    try:
        if language == "NONE":
            defined = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE).fielddefs
        elif language == "MSG":
            defined = typesys.get_types_from_msg(definition, _plain_type(name))
        else:
            files = re.split(r"(?m)^={80}\nIDL: .*\n", definition)
            defined = dict(item for text in files if text.strip() for item in typesys.get_types_from_idl(text).items())
        used: dict[str, Fields] = {}
        _collect(name, store.fielddefs | defined, used)
        store.register({each: ([], fields) for each, fields in used.items() if each not in store.fielddefs})
    except (typesys.TypesysError, SyntaxError):
        raise DataError(f"the definition of its type {name} cannot be read") from None
    return functools.partial(store.deserialize_ros1 if is_ros1 else store.deserialize_cdr, typename=name)


def _collect(name: str, defined: dict[str, tuple[Any, Fields]], used: dict[str, Fields]) -> None:
    """Puts a type into `used`, with those that it holds, once each of their names is known to be plain."""
    if _plain_type(name) in used:
        return
    if name not in defined:
        raise DataError(
            f"the bag does not define the type {name}. Where that is installed, `ros2 bag convert` to MCAP adds it"
        )
    used[name], listed = defined[name][1], 0
    for field, (kind, detail) in used[name]:
        length = int(detail[1]) if kind.name == "ARRAY" else 0
        kind, detail = detail[0] if kind.name in ("ARRAY", "SEQUENCE") else (kind, detail)
        if not re.fullmatch(_NAME, field) or (
            kind.name == "BASE" and not re.fullmatch(f"{_NUMBERS}|string", detail[0])
        ):
            raise DataError(f"the field {field!r} of the type {name} cannot be read")
        if (kind.name == "NAME" or detail[0] == "string") and (listed := listed + length) > _LONGEST_LIST:
            raise DataError(f"the type {name} has arrays of over {_LONGEST_LIST:,} texts or messages")
        if kind.name == "NAME":
            _collect(detail, defined, used)


def _plain_type(name: str) -> str:
    if not re.fullmatch(f"{_NAME}(/{_NAME})+", name):
        raise DataError(f"{name!r} is not the name of a ROS type")
    return name
