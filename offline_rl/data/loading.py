"""Reading datasets, whole or a chunk at a time."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offline_rl.core import imports
from offline_rl.core.addresses import without_credentials
from offline_rl.core.environments import env_id, make_env
from offline_rl.core.errors import DataError, warn
from offline_rl.data import formats
from offline_rl.data.dataset import Dataset, DistinctIds
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.read_options import Place, Reading, ReadOptions
from offline_rl.data.reading.assembly import Assembler, Chunk
from offline_rl.data.reading.checks import non_finite
from offline_rl.data.reading.columns import SameColumns
from offline_rl.data.reading.fitting import fit, has_other_units

PathLike: TypeAlias = str | os.PathLike[str]


class Stream:
    """A dataset that stays in its files. Iterating reads them, and gives datasets of whole episodes.

    Each of `paths` is a file, folder, glob, archive or URI, and counts as a separate recording.
    """

    def __init__(self, paths: PathLike | Sequence[PathLike], **options: Any) -> None:
        self.paths = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        self.options = ReadOptions.of(options)
        if not self.paths:
            raise DataError("Give at least one path to read.")

    def __iter__(self) -> Iterator[Dataset]:
        return self.datasets(self.options.limits.memory_bytes)

    def datasets(self, budget: float) -> Iterator[Dataset]:
        reading = Reading(self.options)
        return sound_datasets(self.chunks(reading, budget), reading, ", ".join(source_names(self)))

    def chunks(self, reading: Reading, budget: float) -> Iterator[Chunk]:
        compared = SameColumns(reading)
        for path in self.paths:
            empty, known = True, len(reading.problems)
            for chunk in assemble(map(compared, formats.read(path, reading)), reading, budget):
                empty = False
                yield chunk
            if empty and len(reading.problems) == known:
                reading.damage(Place(without_credentials(path)), "it is empty: there are no steps in it")


def stream(path: PathLike | Sequence[PathLike], **options: Any) -> Stream:
    """A dataset to read a chunk at a time, or to pass to `train` with options. Takes the options of `load`."""
    return Stream(path, **options)


def load(path: PathLike | Sequence[PathLike], **options: Any) -> Dataset:
    """Read a file, folder, glob, archive or URI, or a list of them, in any format that `docs/datasets.md` lists.

    The options are `env`, `columns`, `policy`, `action_units`, `horizon`, `episode_per_file`, `salvage` and `limits`.
    """
    source = Stream(path, **options)
    return joined(list(source.datasets(float("inf"))), source_names(source))


def joined(datasets: list[Dataset], names: list[str]) -> Dataset:
    try:
        return Dataset.concatenate(datasets)
    except DataError as error:
        raise DataError(f"{', '.join(names)} do not fit together: {error}.") from None


def assemble(fragments: Iterable[Fragment], reading: Reading, budget: float) -> Iterator[Chunk]:
    """Whole episodes, fitted to the environment if one is named."""
    options = reading.options
    if options.env is None:
        if options.action_units == "normalized":
            raise DataError("--action-units normalized needs the bounds to restore. Name the environment with --env.")
        yield from Assembler(reading, budget)(fragments)
        return
    with make_env(options.env) as env:
        both, name, horizon = (
            (env.observation_space, env.action_space),
            env_id(env),
            getattr(env.spec, "max_episode_steps", None),
        )

    def questioning_units(fragment: Fragment) -> Fragment:
        if fragment.from_rllib and options.action_units is None and has_other_units(both[1]):
            message = (
                "RLlib usually records actions normalised to [-1, 1], but these are read as the environment's. "
                "Say which they are with --action-units normalized or --action-units env"
            )
            reading.doubt(Place(fragment.place.file), "action units", message)
        return fragment

    for chunk in Assembler(reading, budget, horizon)(map(questioning_units, fragments)):
        try:
            chunk.dataset = fit(chunk.dataset, *both, options.action_units == "normalized")
        except DataError as error:
            message = f"it does not fit {imports.name_of(options.env)}: {error}. Check --env"
            reading.damage(Place(chunk.place_of(0).file), message, "spaces")
            continue
        chunk.dataset.header = dataclasses.replace(chunk.dataset.header, env_id=name)
        yield chunk


def sound_datasets(chunks: Iterable[Chunk], reading: Reading, name: str) -> Iterator[Dataset]:
    """Refuse non-finite values, or when salvaging leave their episodes out, and keep ids distinct."""
    distinct, episodes = DistinctIds(), 0
    for chunk in chunks:
        sound = np.ones(chunk.dataset.episodes, bool)
        for episode, problem in non_finite(chunk):
            reading.damage(problem.place, problem.message, problem.kind)
            sound[episode] = False
        reading.dropped_episodes += int((~sound).sum())
        if sound.any():
            episodes += int(sound.sum())
            yield distinct(chunk.dataset if sound.all() else chunk.dataset.select(sound))
    if not episodes:
        raise DataError(f"{name} has no sound episode. {reading.problems[0] if reading.problems else 'It is empty.'}")
    if problems := reading.problems:
        listed = "".join(f"\n  {problem}" for problem in problems[:20]) + ("\n  ..." if problems[20:] else "")
        warn(
            f"Salvaged {episodes:,} episodes. Left out {len(problems):,} damaged places, and "
            f"{reading.dropped_episodes:,} readable episodes that they touch:{listed}"
        )


Source: TypeAlias = Dataset | Stream | PathLike
Sources: TypeAlias = Source | Sequence[Source]


def listed(sources: Sources) -> list[Source]:
    return [sources] if isinstance(sources, Dataset | Stream | str | os.PathLike) else list(sources)


def source_names(sources: Sources) -> list[str]:
    names = (
        s.paths if isinstance(s, Stream) else ["(in memory)" if isinstance(s, Dataset) else s] for s in listed(sources)
    )
    return [without_credentials(os.fspath(name)) for group in names for name in group]


def datasets_of(sources: Sources, options: Mapping[str, Any]) -> Iterator[Dataset]:
    """Chunks of whole episodes, with distinct ids, from paths, streams and datasets in memory."""
    parts = listed(sources)
    paths = [part for part in parts if not isinstance(part, Dataset | Stream)]
    if len(paths) == len(parts):
        return iter(Stream(paths, **options))
    if options:
        raise DataError(
            f"Options for reading ({', '.join(options)}) apply to paths. Give them to load or stream instead."
        )
    groups = (
        [part] if isinstance(part, Dataset) else part if isinstance(part, Stream) else Stream(part) for part in parts
    )
    return map(DistinctIds(), itertools.chain.from_iterable(groups))
