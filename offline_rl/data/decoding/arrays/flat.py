"""Named arrays with a row per step, as in D4RL's HDF5 files, NPZ files and Zarr stores."""

import dataclasses
from collections.abc import Iterator

from offline_rl.core.batch import Batch, as_column
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.array_columns import Column, parts
from offline_rl.data.decoding.arrays import buffers
from offline_rl.data.decoding.arrays.grids import Grid
from offline_rl.data.decoding.fragments import Fragment, nested
from offline_rl.data.decoding.rows import offsets, records
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

_OPENED_GROUPS = {"next/": "next.", "collector/": "collector.", "meta/episode_": "episode_", "steps/": ""}


def read(columns: dict[str, Column], file: str, reading: Reading) -> Iterator[Fragment]:
    counters = buffers.counters(columns)
    columns = {
        _opened(name, reading): column
        for name, column in columns.items()
        if column.shape and name not in counters and not name.startswith("metadata/")
    }
    role = _roles(columns, reading)
    steps = next(column.shape[0] for name, column in columns.items() if role[name] == "actions")
    observations = next(column.shape[0] for name, column in columns.items() if role[name] == "obs")
    bounds = next((name for name in columns if name in offsets.NAMES and columns[name].shape[0] != steps), None)
    if bounds and "eps_id" not in role.values():
        lengths = offsets.lengths(bounds, columns.pop(bounds).whole(), steps)
        if observations == steps + len(lengths):
            yield from _with_final_observations(columns, lengths.tolist(), file, reading)
            return
        columns["eps_id"], role["eps_id"] = Column.of(offsets.episode_numbers(lengths)), "eps_id"

    columns = _per_step(columns, role, (steps, steps + (observations == steps + 1)), Place(file), reading)
    if counters and observations == steps:
        core = [name for name in columns if role[name] in ("obs", "actions")]
        columns = buffers.filled(columns, core, counters, Place(file), reading)
    if (grid := Grid(columns, role, file, reading)).exists():
        is_scaled = {"pos", "full"} <= counters.keys() and columns[grid.actions].dtype.kind == "f"
        for fragment in grid.fragments(is_ring="full" in counters):
            yield dataclasses.replace(fragment, from_stable_baselines=is_scaled)
    elif observations == steps + 1:  # one recording, with its final observation
        whole = nested({name: column.episode(column.shape[0]) for name, column in columns.items()})
        yield records.episode_fragment(whole, Place(file), reading, alone=True)
    else:
        for numbers, part in parts(columns, reading):
            yield Fragment(Batch(as_column(nested(part))), Place(file, "row", int(numbers[0])), numbers)


def _opened(name: str, reading: Reading) -> str:
    """The members of some groups are columns in their own right, as are those of a group that `--map` reaches into."""
    mapped = (theirs if isinstance(theirs, str) else ",".join(theirs) for theirs in reading.options.columns.values())
    paths = [column_names.simplified(path) for listed in mapped for path in listed.split(",")]
    paths += [sequel for path in paths for sequel in column_names.sequels(path) if sequel[:5] != "next."]
    if any(path.startswith(column_names.simplified(name.partition("/")[0]) + ".") for path in paths):
        return name.replace("/", ".")
    group = next((group for group in _OPENED_GROUPS if name.startswith(group)), "")
    return _OPENED_GROUPS.get(group, "") + name.removeprefix(group)


def _roles(columns: dict[str, Column], reading: Reading) -> dict[str, str]:
    roles = column_names.roles(column_names.reached(nested(columns), reading.options.columns), reading.options.columns)
    paths = {f"{path}/".replace(".", "/"): ours for path, ours in roles.items()}
    role = {name: paths[max(filter(f"{name}/".replace(".", "/").startswith, paths), key=len)] for name in columns}
    for needed in ("obs", "actions"):
        if needed not in role.values():
            raise DataError(
                f"no array holds {needed}. Name it with --map {needed}=NAME. The arrays: {', '.join(columns)}"
            )
    return role


def _per_step(
    columns: dict[str, Column], role: dict[str, str], rows: tuple[int, int], place: Place, reading: Reading
) -> dict[str, Column]:
    for name in (name for name, column in columns.items() if column.shape[0] not in rows):
        if name in offsets.NAMES or name == "episode_returns":
            continue
        if role[name] in column_names.ALIASES and role[name] != "infos":
            found = columns[name].shape[0]
            raise DataError(f"the arrays are ragged: {name} has {found} rows, and the actions {rows[0]}")
        reading.note(place, f"left out {name}", f"{name} does not have a row per step, and is left out")
    return {name: column for name, column in columns.items() if column.shape[0] in rows}


def _with_final_observations(
    columns: dict[str, Column], lengths: list[int], file: str, reading: Reading
) -> Iterator[Fragment]:
    """Each episode has one more observation than steps."""
    more = {sum(lengths): 0, sum(lengths) + len(lengths): 1}
    for name in (name for name, column in columns.items() if column.shape[0] not in more):
        reading.note(Place(file), f"left out {name}", f"{name} does not have a row per step, and is left out")
    for number, length in enumerate(lengths):
        record = {name: x.episode(length + more[x.shape[0]]) for name, x in columns.items() if x.shape[0] in more}
        if length:
            yield records.episode_fragment(nested(record), Place(file, "episode", number), reading)
