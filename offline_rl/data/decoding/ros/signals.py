"""The values that one field of a topic takes over time."""

import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core.batch import object_column
from offline_rl.core.errors import DataError, suggestion
from offline_rl.data.decoding.ros import fields


class Series(NamedTuple):
    """Entries that always come in one message."""

    times: np.ndarray
    values: np.ndarray
    """`[messages, entries]`, or a text for each. Pictures stay in the bag, and have no entries here."""


class Signal:
    """Takes a topic's messages in order. Each entry goes by its name, whichever publisher sends it, in any order."""

    def __init__(self, path: str, topics: Iterable[str]) -> None:
        self.path, parts = path, path.strip("/").split("/")
        by_parts = {tuple(topic.strip("/").split("/")): topic for topic in topics}
        sizes = [size for size in range(len(parts)) if tuple(parts[: size + 1]) in by_parts]
        if not sizes:
            hint = suggestion(path, by_parts.values()) or suggestion(path.rpartition("/")[0], by_parts.values())
            raise DataError(f"no topic with messages holds {path}.{hint} Leave out --map to list the topics")
        self.topic, self.field = by_parts[tuple(parts[: sizes[-1] + 1])], parts[sizes[-1] + 1 :]
        self.is_picture, self.dtype = False, np.dtype(bool)
        self._texts: list[str] = []
        self._groups: dict[tuple[tuple[str, int], ...], tuple[array.array, array.array]] = {}
        """By the names and sizes of a message's entries: times and values."""

    def add(self, time: int, message: Any) -> None:
        value, names = fields.at(message, self.field)
        value = value.data if getattr(value, "__msgtype__", None) == "std_msgs/msg/String" else value
        found = list(fields.numbers(value, names))
        if isinstance(value, str):
            self._texts.append(value)
        elif fields.is_image(value):
            self.is_picture = True
        elif not found:
            return
        key = tuple((name, len(x) if isinstance(x, np.ndarray) else 1) for name, x in found)
        if key not in self._groups:
            self._groups[key] = array.array("q"), array.array("d")
            self.dtype = np.result_type(self.dtype, *(np.asarray(x).dtype for _, x in found))
        times, values = self._groups[key]
        times.append(time)
        for _, x in found:
            values.extend(x.tolist() if isinstance(x, np.ndarray) else (x,))

    def series(self) -> tuple[list[Series], list[int], Sequence[str]]:
        """One for each publisher; the order of their entries once they stand side by side; and those entries' names."""
        if not self._groups:
            raise DataError(f"no message has a value for {self.path}. Leave out --map to list the fields")
        groups = {key: _series(*arrays) for key, arrays in self._groups.items()}
        if () in groups:
            return [Series(groups[()].times, object_column(self._texts)) if self._texts else groups[()]], [], ()
        entries = {key: [(name, i) for name, size in key for i in range(size)] for key in groups}
        every = list(dict.fromkeys(entry for own in entries.values() for entry in own))
        if len({pair for key in groups for pair in key}) > len({name for name, _ in every}) or (
            len(groups) > 1 and any(not name or name.partition("/")[0].isdigit() for name, _ in every)
        ):
            sizes = " and ".join(map(str, sorted({len(own) for own in entries.values()})[:5]))
            raise DataError(f"{self.path} has {sizes} entries without names. Choose some, as in {self.path}/0")
        places = {key: {entry: i for i, entry in enumerate(own)} for key, own in entries.items()}
        together: dict[tuple, list[tuple[str, int]]] = {}
        for entry in every:
            together.setdefault(tuple(key for key in groups if entry in places[key]), []).append(entry)
        series = []
        for keys, own in together.items():
            times = np.concatenate([groups[key].times for key in keys])
            values = np.concatenate([groups[key].values[:, [places[key][x] for x in own]] for key in keys])
            order = np.argsort(times, kind="stable")
            series.append(Series(times[order], values[order].astype(self.dtype, copy=False)))
        position = {entry: i for i, entry in enumerate(entry for own in together.values() for entry in own)}
        names = [name for name, _ in every]
        return series, [position[entry] for entry in every], names if len(set(names)) == len(names) > 1 else ()


def _series(times: array.array, values: array.array) -> Series:
    return Series(np.frombuffer(times, np.int64), np.asarray(values).reshape(len(times), len(values) // len(times)))
