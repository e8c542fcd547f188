"""Pictures for the columns of observations that name a picture file on each row."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.pictures import encoded_pictures
from offline_rl.data.decoding.source import Source
from offline_rl.data.read_state import Reading
from offline_rl.data.schema import column_names


def loaded(fragment: Fragment, reading: Reading) -> Iterator[Fragment]:
    """In parts that fit the memory limit."""
    names = [name for name, column in fragment.batch.items() if _names_pictures(column)]
    roles = column_names.roles(fragment.batch, reading.options.columns) if names else {}
    if not (names := [name for name in names if roles.get(name) in ("obs", "new_obs")]):
        yield fragment
        return

    def pictures(part: Fragment) -> Fragment:
        files = {name: [_read(part, name, row, reading) for row in range(part.batch.count)] for name in names}
        decoded = {name: encoded_pictures.stacked(files[name], reading.limits, name) for name in names}
        return dataclasses.replace(part, batch=Batch(part.batch | decoded))

    first = pictures(fragment.rows(np.arange(1))).batch
    yield from map(pictures, fragment.parts(reading.part_bytes // sum(first[name].nbytes for name in names)))


def _names_pictures(column: Tree) -> bool:
    is_text = isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1
    return is_text and any(map(values.names_picture, column[:20]))


def _read(fragment: Fragment, name: str, row: int, reading: Reading) -> bytes:
    """A table from elsewhere must not make us open what lies outside its own folder, by a path or by a link."""
    cell, folder = fragment.batch[name][row], Path(fragment.place.file).parent.resolve()
    if not values.names_picture(cell):
        problem = "is not the name of a picture file. Correct it, or remove the row"
    elif not folder.is_dir():
        problem = "names a picture file, which is read only beside a table on disk. Unpack or download both"
    elif not (path := (folder / cell.strip().replace("\\", "/")).resolve()).is_relative_to(folder):
        problem = "names a picture outside the table's folder. Move it there, and give its path from the table"
    elif not path.is_file():
        problem = "names a picture that is missing. Give its path from the table's folder"
    else:
        return Source.of(path, False).read(reading.limits)
    raise DataError(f"{fragment.place_of(row)}: {name} holds {cell!r}, which {problem}.")
