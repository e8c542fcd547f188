"""NPZ files and folders of `.npy` files: flat arrays, and the layouts of Stable Baselines 2 and imitation."""

import collections
import contextlib
import dataclasses
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from offline_rl.core.batch import Batch, as_column
from offline_rl.core.errors import DataError
from offline_rl.data.checks import layouts
from offline_rl.data.decoding.array_columns import PLAIN_KINDS, Column
from offline_rl.data.decoding.arrays import flat
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.source import ZIP, Source, guarded
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import limited
from offline_rl.data.formats.base import Contents, Format
from offline_rl.data.formats.late_columns import LateColumns
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names


def read(source: Source, reading: Reading) -> Contents:
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(file.open()) for name, file in source.files.items()}
        if not files:
            archive = zipfile.ZipFile(stack.enter_context(source.open_seekable(reading.limits)))
            if "[Content_Types].xml" in archive.namelist():
                raise DataError("it is a workbook or another office document. Save the sheet as CSV")
            members = [info for info in archive.infolist() if not info.is_dir()]
            files = {x.filename: guarded(archive.open(x), x.compress_size, reading.limits) for x in members}
        columns = {name.removesuffix(".npy"): Column.of_npy(file, reading.limits) for name, file in files.items()}
        arrays = _plain(columns, Place(source.name), reading)
        if stated := arrays.pop(limited.NAMES_KEY, None):
            yield limited.facts(json.loads(stated.whole()[0]))
        is_imitation = {"obs", "acts", "indices"} <= arrays.keys()
        yield from _imitation(arrays, source.name) if is_imitation else flat.read(arrays, source.name, reading)


def _find_folders(found: list[Source], reading: Reading) -> Iterator[Source]:
    """Those in which observations, actions and the rest are `.npy` files, as in an unpacked NPZ file."""
    by_folder: dict[str, dict[str, Source]] = collections.defaultdict(dict)
    for source in (source for source in found if source.name.endswith(".npy")):
        by_folder[source.name[: -len(source.path.name) - 1] or "."][source.path.name] = source
    for folder, files in by_folder.items():
        if column_names.known([x.path.stem for x in files.values()], reading.options.columns) >= {"obs", "actions"}:
            yield dataclasses.replace(next(iter(files.values())), name=folder, files=files)


def _plain(columns: dict[str, Column], place: Place, reading: Reading) -> dict[str, Column]:
    if skipped := [key for key, column in columns.items() if column.dtype.kind not in PLAIN_KINDS]:
        role = column_names.roles(columns, {})
        for key in (key for key in skipped if role[key] in column_names.ALIASES and role[key] != "infos"):
            reading.refuse(layouts.PICKLED, place, column=key)
        message = f"{', '.join(skipped)} holds pickled objects, which could run code, and is left out"
        reading.note(place, "left out", message)
    return {key: column for key, column in columns.items() if key not in skipped}


def _imitation(arrays: dict[str, Column], name: str) -> Iterator[Fragment]:
    """`indices` are the starts of all episodes but the first, and each has one more observation than steps."""
    lengths = np.diff(arrays["indices"].whole(), prepend=0, append=arrays["acts"].shape[0]).tolist()
    if min(lengths) < 0 or arrays["obs"].shape[0] != sum(lengths) + len(lengths):
        raise DataError("its indices do not match the numbers of observations and actions")
    terminal = arrays["terminal"].whole() if "terminal" in arrays else np.zeros(len(lengths), bool)
    others = [key for key in arrays if key not in ("obs", "indices", "terminal")]
    per_step = [key for key in others if arrays[key].shape[:1] == (sum(lengths),)]
    for episode, length in enumerate(lengths):
        obs = as_column(arrays["obs"].episode(length + 1))
        batch = Batch(as_column({key: arrays[key].read(length) for key in per_step}), obs=obs[:-1], new_obs=obs[1:])
        batch["dones"] = (np.arange(length) == length - 1) & bool(terminal[episode])  # true at time limits too
        yield Fragment(batch, Place(name, "episode", episode), is_episode=True)


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    """An array's header states its length, so each is gathered in a temporary file first."""
    known, datasets = limited.header_of(datasets)
    with contextlib.ExitStack() as stack:
        spools, empties, steps, late = {}, {}, 0, LateColumns()
        for arrays in limited.flat_arrays(late.taken_from(datasets), "NPZ"):
            for name, array in arrays.items():
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                    empties[name] = array[:0].copy()
                spools[name].write(array.tobytes())
            steps += len(arrays["t"])
        with zipfile.ZipFile(path, "w") as archive:
            for name, spool in spools.items():
                header = np.lib.format.header_data_from_array_1_0(empties[name])
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header | {"shape": (steps, *empties[name].shape[1:])})
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)
            late.add_to_npz(archive)
            if stated := limited.stated(known):
                with archive.open(f"{limited.NAMES_KEY}.npy", "w") as member:
                    np.save(member, [json.dumps(stated)])


FORMAT = Format("npz", read, (".npz",), known_by=ZIP, find_folders=_find_folders, write=write, takes_frames=True)
