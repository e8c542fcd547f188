"""Every format: the built-in ones, and those that a call or an installed package adds."""

import functools
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from offline_rl.core import files
from offline_rl.core.errors import DataError, summary, warn
from offline_rl.core.frames import loaded
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import (
    csv_files,
    hdf5,
    journal,
    json_files,
    lerobot,
    minari,
    npz,
    parquet,
    ros_bags,
    tensordicts,
    workbooks,
    zarr_stores,
)
from offline_rl.data.formats.base import Format

ENTRY_POINTS = "offline_rl.formats"
# In the order in which they are tried: any text passes for CSV, and any zip file for NPZ.
_FOLDERS = (minari, lerobot, tensordicts, zarr_stores, ros_bags)
_MODULES = (parquet, hdf5, workbooks, npz, journal, *_FOLDERS, json_files, csv_files)
_BUILT_IN = [module.FORMAT for module in _MODULES]
_CODECS = {"": None, ".gz": "gzip", ".zst": "zstd"}
_added: dict[str, Format] = {}


def register(new: Format) -> Format:
    """Add a format for the rest of this process. Added formats are tried before the built-in ones.

    For the command line to know a format, list it under the entry point `offline_rl.formats` of your package instead.

    Args:
        new: The format. It replaces one that was added under the same name. A built-in name is refused.

    Returns:
        The same format.

    Example:
        ```python
        import json

        from offline_rl.data.formats import Format, register


        def read(source, reading):
            yield from json.loads(source.read(reading.limits))["trials"]


        register(Format("trials", read, suffixes=(".trials",)))
        ```
    """
    if any(new.name == each.name for each in _BUILT_IN):
        raise DataError(f"'{new.name}' is a built-in format. Give yours another name.")
    for suffixes in (new.suffixes, new.read_suffixes):
        if not isinstance(suffixes, tuple) or not all(x.startswith(".") and x == x.lower() for x in suffixes):
            raise DataError(f"Give the suffixes of '{new.name}' as a tuple in lower case, such as ('.log',).")
    _added[new.name] = new
    return new


def formats() -> list[Format]:
    """List the known formats.

    Returns:
        The registered and installed formats, and then the built-in ones, in the order in which they are tried.

    Example:
        ```python
        from offline_rl.data.formats import formats

        print([each.name for each in formats()])
        ```
    """
    _register_installed()
    return [*_added.values(), *_BUILT_IN]


@functools.cache
def _register_installed() -> None:
    from importlib.metadata import entry_points  # slow to import

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            if (installed := entry.load()).name not in _added:
                register(installed)
        except Exception as error:  # another's package must not stop the other formats
            warn(f"The format {entry.value} is left out, since it cannot be loaded ({summary(error)}).")


class Output(NamedTuple):
    """A format as it is to be written."""

    format: Format
    suffix: str
    codec: str | None = None

    def write(self, datasets: Iterable[EpisodeSet], path: Path) -> None:
        assert self.format.write
        if not self.format.takes_frames:
            datasets = (type(x)(loaded(x.batch), x.offsets, x.header) for x in datasets)
        if self.codec and self.format.write_compressed:
            self.format.write_compressed(datasets, path, self.codec)
        elif self.codec:
            with files.replacing(path) as packed:
                self._replace(codec=None).write(datasets, path)
                with path.open("rb") as plain, pa.output_stream(packed, self.codec) as stream:
                    shutil.copyfileobj(plain, stream)
        else:
            self.format.write(datasets, path)
            if not (path.is_dir() or (path.exists() and path.stat().st_size)):
                raise DataError(f"The format '{self.format.name}' wrote nothing to the path that it was given.")


def outputs() -> dict[str, Output]:
    """By the words that `--format` takes and that an output's name may end in. A built-in format keeps its own."""
    table = {}
    for each in (each for each in formats() if each.write):
        suffixes = each.suffixes or (f".{each.name}",)
        for word, suffix in ({each.name: suffixes[0]} | {suffix[1:]: suffix for suffix in suffixes}).items():
            for ending, codec in {"": None}.items() if each.written_files else _CODECS.items():
                table[word + ending] = Output(each, suffix + ending, codec)
    return table


def output_for(name: str, requested: str | None = None) -> Output | None:
    """The one requested, or else the one that a file's name ends in."""
    table = outputs()
    if requested is not None and requested not in table:
        choices = ", ".join(word for word, output in table.items() if not output.codec)
        raise DataError(f"Unknown format '{requested}'. Choose from {choices}. A file's may end in .gz or .zst.")
    endings = (word for word in table if name.lower().endswith(f".{word}"))
    return table.get(requested or max(endings, key=len, default=""))
