"""Finding a field in a message by its path, such as `pose/pose/position` or `position/elbow`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.core.errors import DataError, suggestion
from offline_rl.data.decoding.ros import images

_BOOKKEEPING = ("std_msgs/msg/Header", "std_msgs/msg/MultiArrayLayout")


class Named(dict[str, Any]):
    """An array whose entries have names. The next message may have others, or another order."""


def is_image(value: Any) -> bool:
    return getattr(value, "__msgtype__", None) in images.TYPES


def members(value: Any, names: Sequence[str] = ()) -> tuple[dict[str, Any], Sequence[str]]:
    """Of a message or an array, and the names of the joints that it or a message around it lists."""
    if isinstance(value, Named):
        return value, ()
    if isinstance(value, list | np.ndarray):
        return {str(i): member for i, member in enumerate(value)}, names
    fields = {key: member for key, member in getattr(value, "__dict__", {}).items() if key != "__msgtype__"}
    for listed in map(fields.get, ("name", "joint_names")):
        names = listed if isinstance(listed, list) and listed and isinstance(listed[0], str) else names
    return {key: _with_names(key, member, names) for key, member in fields.items() if member is not names}, names


def _with_names(field: str, value: Any, names: Sequence[str]) -> Any:
    if not isinstance(value, list | np.ndarray) or not len(value):
        return value
    if hasattr(value[0], "child_frame_id"):  # the transforms on /tf
        return Named((each.child_frame_id.strip("/"), each) for each in value)
    is_per_joint = len(value) == len(names) == len(set(names)) and field != "points"  # those are moments
    return Named(zip(names, value)) if is_per_joint else value


def at(message: Any, path: Sequence[str]) -> tuple[Any, Sequence[str]]:
    """The value, or None if this message lacks that entry of an array; and the names that apply within it."""
    names: Sequence[str] = ()
    value, rest = message, "/".join(path)
    while rest and not (is_image(value) and rest == "data"):
        inside, names = members(value, names)
        key = rest if rest in inside else next((key for key in inside if rest.startswith(f"{key}/")), None)
        if key is None and isinstance(value, Named | list | np.ndarray):
            return None, ()
        if key is None:
            missing, known = rest.partition("/")[0], f" There are {', '.join(inside)}" if inside else ""
            raise DataError(f"there is no field '{missing}'.{suggestion(missing, inside)}{known}")
        value, rest = inside[key], rest[len(key) + 1 :]
    return value, names


def numbers(value: Any, names: Sequence[str] = (), path: str = "") -> Iterator[tuple[str, Any]]:
    """Every number within a value, or array of numbers without names, with its path from there."""
    if isinstance(value, int | float | np.generic) or (isinstance(value, np.ndarray) and len(value)):
        yield path, value
    elif not is_image(value):
        inside, names = members(value, names)
        for key, member in inside.items():
            if getattr(member, "__msgtype__", None) not in _BOOKKEEPING:
                yield from numbers(member, names, f"{path}/{key}" if path else key)


def outline(value: Any, names: Sequence[str] = (), path: str = "") -> Iterator[tuple[str, str]]:
    """The paths that a user may choose, each with what it holds."""
    if is_image(value):
        yield path, f"pictures, {value.format}" if hasattr(value, "format") else f"pictures, {value.encoding}"
    elif isinstance(value, int | float | np.generic | str):
        yield path, "text" if isinstance(value, str) else "1 number"
    elif isinstance(value, np.ndarray):
        yield from [(path, f"{len(value)} number{'s' * (len(value) > 1)}")] if len(value) else ()
    else:
        inside, names = members(value[:1] if isinstance(value, list) else value, names)
        if len(inside) > 1 and all(isinstance(member, int | float | np.generic) for member in inside.values()):
            yield path, ", ".join(inside)
            return
        for key, member in inside.items():
            if getattr(member, "__msgtype__", None) not in _BOOKKEEPING:
                yield from outline(member, names, f"{path}/{key}" if path else key)
