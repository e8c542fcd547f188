"""Minari's folders: `data/metadata.json` beside one HDF5 file, or beside a folder of Arrow or Parquet per episode."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Tuple

from offline_rl.core import files, spaces
from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, take, tree_map
from offline_rl.core.environments import is_registered
from offline_rl.core.errors import DataError, warn
from offline_rl.core.frames import Frames
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.pictures import encoded_pictures
from offline_rl.data.decoding.source import Source, folders
from offline_rl.data.episode_set import EpisodeSet, continues
from offline_rl.data.formats import hdf5, late_columns, limited, parquet
from offline_rl.data.formats.base import Contents, Format
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import layout
from offline_rl.data.statistics.tally import Tally

_WRITTEN_AS_VERSION = "0.5.0"
_UNKNOWN_FINAL = "offline_rl_final_observation_is_unknown"
_ONLY_WATCHING = ("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering", "DataCollector")
_WRITTEN_KEYS = {
    *("dataset_id", "total_episodes", "total_steps", "data_format", "jpeg_encoding"),
    *("observation_space", "action_space", "minari_version"),
}


def in_store(name: str) -> Path | None:
    """Where Minari keeps the dataset, if `name` has the form of an id."""
    store = os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets"
    return Path(store, name).expanduser() if re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name) else None


def is_dataset(thing: object) -> bool:
    return any(kind.__name__ == "MinariDataset" for kind in type(thing).__mro__)


def located(dataset: Any) -> tuple[str, list[int] | None]:
    """The folder of a `MinariDataset`, and the numbers of its episodes unless it has them all."""
    episodes = [int(number) for number in dataset.episode_indices]
    is_whole = episodes == list(range(dataset.storage.total_episodes))
    return str(dataset.storage.data_path), None if is_whole else episodes


def _find_folders(found: list[Source], reading: Reading) -> list[Source]:
    heads = ((source, source.head(2**24)) for source in found if source.path.name == "metadata.json")
    return folders({x.path.parent: x for x, head in heads if b'"total_episodes"' in head and b'_space"' in head}, found)


def read(source: Source, reading: Reading) -> Contents:
    metadata = json.loads(source.read(reading.limits))
    obs_space, action_space = (_space(json.loads(metadata[name])) for name in ("observation_space", "action_space"))
    spec = json.loads(metadata.get("env_spec") or "{}")
    chosen = reading.options.minari_episodes
    made = {"env_args": _env_args(spec), "env_wrappers": _wrappers(spec, metadata)}
    yield limited.facts(
        metadata.get(limited.NAMES_KEY, {}),
        observation_space=obs_space,
        action_space=action_space,
        env_id=spec.get("id"),
        metadata={key: x for key, x in made.items() if x},
        episodes=metadata["total_episodes"] if chosen is None else len(chosen),
    )
    for count, (file, episode) in enumerate(_episodes(source.files, chosen, reading)):
        steps = len(episode["rewards"])
        obs = _shaped(obs_space, episode["observations"], "observations", reading.limits)
        batch = Batch(
            obs=take(obs, slice(-1)),
            actions=_shaped(action_space, episode["actions"], "actions", reading.limits),
            rewards=episode["rewards"],
            new_obs=take(obs, slice(1, None)),
            terminateds=np.asarray(episode["terminations"], bool),
            truncateds=np.asarray(episode["truncations"], bool),
        )
        if episode.get(_UNKNOWN_FINAL):
            batch["has_new_obs"] = np.arange(steps) < steps - 1
        batch.update({key: episode[key] for key in late_columns.BLANKS if np.shape(episode.get(key, 0)) == (steps,)})
        infos = episode.get("infos")
        if isinstance(infos, dict) and leaves(infos):  # the first row is the reset's
            batch["infos"] = layout.as_objects(tree_map(lambda x: x[len(x) - steps :], as_column(infos)))  # noqa: B023
        check_lengths(batch)
        yield Fragment(batch, Place(file, "episode", count), is_episode=True, is_ours=True)


def _wrappers(spec: dict[str, Any], metadata: dict[str, Any]) -> list[str]:
    """Those that change the steps. A spec needs their code, so those of our own recordings lie beside it."""
    names = [wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()]
    ours = metadata.get(limited.NAMES_KEY, {}).get("env_wrappers", [])
    return [name for name in names + ours if name not in _ONLY_WATCHING]


def _env_args(spec: dict[str, Any]) -> dict[str, Any]:
    """The keywords with which the environment was made, where they differ from those that its id implies."""
    settings, usual = (spec.get("kwargs") or {}) | {"max_episode_steps": spec.get("max_episode_steps")}, {}
    if spec and is_registered(spec["id"]):
        registered = gymnasium.spec(spec["id"])
        usual = json.loads(json.dumps(registered.kwargs, default=str))
        usual["max_episode_steps"] = registered.max_episode_steps
    return {key: x for key, x in settings.items() if key != "render_mode" and x is not None and x != usual.get(key)}


def _episodes(
    parts: dict[str, Source], chosen: list[int] | None, reading: Reading
) -> Iterator[tuple[str, dict[str, Tree]]]:
    by_number = {int(x.path.parent.name): x for name, x in parts.items() if re.match(r"\d+/part-", name)}
    for file in [by_number[number] for number in chosen] if by_number and chosen is not None else parts.values():
        if hdf5.FORMAT.recognises(file, reading):
            with hdf5.opened(file, reading.limits) as root:
                groups = hdf5.children(root)
                for group in groups.values() if chosen is None else (groups[f"episode_{i}"] for i in chosen):
                    yield file.name, hdf5.load(group, reading.limits) | {_UNKNOWN_FINAL: _UNKNOWN_FINAL in group.attrs}
        elif file.path.name.startswith("part-"):
            with parquet.open_tables(file, reading) as (schema, tables):
                episode = arrow.from_table(pa.Table.from_batches(tables, schema), {})
            # The last row holds the final observation and info, and padding in the other columns.
            yield file.name, episode | episode.without("observations", "infos").rows(slice(-1))


def _shaped(space: Space, column: Tree, name: str, limits: Limits) -> Tree:
    return spaces.conform(space, encoded_pictures.decoded(column, limits, name), name)


def _space(description: dict[str, Any]) -> Space:
    """Minari describes spaces much as we do."""
    kind = description["type"]
    if kind == "Dict":
        return Dict({key: _space(member) for key, member in description["subspaces"].items()})
    if kind == "Tuple":
        return Tuple(_space(member) for member in description["subspaces"])
    if kind == "Discrete":
        return Discrete(description["n"], start=description.get("start", 0))
    if kind not in ("Box", "MultiDiscrete", "MultiBinary"):
        raise DataError(f"its space of type {kind} is not supported")
    return spaces.from_json({"n": description.get("nvec"), "start": None, "dtype": "int64"} | description)


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {key: _describe(member) for key, member in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [_describe(member) for member in space.spaces]}
    if isinstance(space, Box):
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", "dtype": str(space.dtype), "shape": space.shape, **bounds}
    described = spaces.to_json(space)
    return described | {"nvec": described["n"]} if isinstance(space, MultiDiscrete) else described


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    (path / "data").mkdir(parents=True)
    omit, tally, count, steps, shortened = limited.Omissions("Minari"), Tally(), 0, 0, 0
    with hdf5.created(path / "data/main_data.hdf5") as root:
        for dataset in tally.counting(datasets):
            for column in dataset.batch.without(
                *layout.CORE, "infos", "has_new_obs", *late_columns.of_steps(dataset.batch)
            ):
                omit(column, "since it stores no extra columns")
            if "rewards" not in dataset:
                raise DataError("Minari needs rewards, and this dataset has none. Write Parquet instead.")
            for whole in dataset:
                episode = _with_final_observation(whole)
                shortened, steps = shortened + whole.count - episode.count, steps + episode.count
                if episode.count:
                    _store(group := root.create_group(f"episode_{count}"), _episode(episode, omit))
                    group.attrs.update(id=count, total_steps=episode.count)
                    if "has_new_obs" in episode and not episode["has_new_obs"][-1]:
                        group.attrs[_UNKNOWN_FINAL] = True
                    count += 1
    if not count:
        raise DataError("Minari needs a final observation, and no step here has one. Write Parquet instead.")
    if shortened:
        warn(
            f"Minari needs a final observation, so the last row of {shortened:,} episodes serves as that, and its "
            "action and reward are left out. Parquet keeps them."
        )
    assert tally.header
    wrappers = tally.header.metadata.get("env_wrappers")
    stated = limited.stated(tally.header) | ({"env_wrappers": wrappers} if wrappers else {})
    metadata = {
        "dataset_id": _dataset_id(files.final_name(path)),
        "total_episodes": count,
        "total_steps": steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": json.dumps(_describe(tally.spaces[0])),
        "action_space": json.dumps(_describe(tally.spaces[1])),
        "minari_version": _WRITTEN_AS_VERSION,
        **({limited.NAMES_KEY: stated} if stated else {}),
    }
    if (env_id := tally.header.env_id) and is_registered(env_id) and not tally.header.metadata.get("env_varies"):
        with contextlib.suppress(ValueError, TypeError):  # a spec that holds a function has no JSON form
            spec, given = gymnasium.spec(env_id), dict(tally.header.public_metadata.get("env_args", {}))
            limit = given.pop("max_episode_steps", spec.max_episode_steps)
            spec = dataclasses.replace(spec, max_episode_steps=limit, kwargs=spec.kwargs | given)
            metadata["env_spec"] = spec.to_json()
    (path / "data/metadata.json").write_text(json.dumps(metadata), encoding="utf-8")


def _dataset_id(folder: str) -> str:
    if re.search(r"-v\d+$", folder):
        return folder
    warn(f"Minari's ids end in a version, so this one is {folder}-v0. For minari.load_dataset, name the folder so too.")
    return f"{folder}-v0"


def _is_ours(source: Source) -> bool:
    """Minari's own writer adds keys, such as the dataset's size, and so do its users."""
    metadata = json.loads(source.read(Limits()))
    keys = set(metadata) - {"env_spec", limited.NAMES_KEY}
    return keys == _WRITTEN_KEYS and metadata["minari_version"] == _WRITTEN_AS_VERSION


def _with_final_observation(episode: Batch) -> Batch:
    """After a termination nothing is learned from it, so there the last observation may stand in for it."""
    if "has_new_obs" not in episode or episode["has_new_obs"][-1] or episode["terminateds"][-1]:
        return episode
    return Batch(episode.rows(slice(-1)), truncateds=np.arange(1, episode.count) == episode.count - 1)


def _episode(episode: Batch, omit: limited.Omissions) -> dict[str, Tree]:
    infos = limited.numeric_infos(episode["infos"], omit) if "infos" in episode else {}
    rows = np.arange(episode.count - 1)
    known = episode["has_new_obs"][:-1] if "has_new_obs" in episode else True
    if len(breaks := np.flatnonzero(~(continues(episode, rows, rows + 1) & known))):
        raise DataError(
            f"Minari keeps one unbroken run of observations, but in episode {episode['eps_id'][0]} the step at "
            f"t={episode['t'][breaks[0]]} does not lead to the next. Write Parquet, HDF5 or NPZ instead."
        )
    late = late_columns.of_steps(episode)
    extras = {"intervened": np.array(late["intervened"])} if "intervened" in late else {}
    return (
        extras
        | ({"task": object_column(late["task"])} if any(late.get("task", ())) else {})
        | {
            "observations": tree_map(
                lambda obs, new: np.concatenate([obs, new[-1:]]), episode["obs"], episode["new_obs"]
            ),
            "actions": episode["actions"],
            "rewards": episode["rewards"],
            "terminations": episode["terminateds"],
            "truncations": episode["truncateds"],
            "infos": tree_map(
                lambda x: np.concatenate([np.zeros_like(x[:1]), x]), infos
            ),  # no reset's info was recorded
        }
    )


def _store(group: Any, members: dict[str, Tree]) -> None:
    for name, member in members.items():
        if isinstance(member, tuple):
            member = {f"_index_{i}": part for i, part in enumerate(member)}
        if isinstance(member, dict):
            _store(group.create_group(name), member)
        elif isinstance(member, Frames):
            stored = group.create_dataset(name, member.shape, member.dtype)
            for row, frame in enumerate(member):
                stored[row] = frame
        else:
            group.create_dataset(name, data=member)


FORMAT = Format(
    "minari",
    read,
    find_folders=_find_folders,
    write=write,
    takes_frames=True,
    written_files=("data/metadata.json", "data/main_data.hdf5"),
    is_ours=_is_ours,
)
