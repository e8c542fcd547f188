"""The whole way from paths to chunks of sound episodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from offline_rl.core.addresses import without_credentials
from offline_rl.core.environments import Environment, env_id, make_env
from offline_rl.core.errors import DataError, warn
from offline_rl.core.names import Names
from offline_rl.data.checks import layouts, tables
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.episode_set import AnySet, DistinctIds, EpisodeSet
from offline_rl.data.read_options import ReadOptions
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading import recognition
from offline_rl.data.reading.actions import STABLE_BASELINES, Units
from offline_rl.data.reading.assembly import Assembler, Chunk, Reread
from offline_rl.data.reading.columns import check_actions, named
from offline_rl.data.reading.faults import non_finite
from offline_rl.data.reading.fitting import fit, in_env_units, with_keys_sorted, with_obs_keys
from offline_rl.data.reading.frame_keeping import FrameKeeper
from offline_rl.data.reading.logs import segments
from offline_rl.data.schema import alignment


def read_chunks(paths: Sequence[str], reading: Reading, budget: float) -> Iterator[Chunk]:
    """Each path counts as a separate recording."""
    reading.survey = lambda: _all_names(paths, reading.options)
    for path in paths:
        empty, known = True, len(reading.problems)
        for chunk in assemble(_fragments(path, reading), reading, budget, functools.partial(_fragments, path)):
            empty = False
            yield chunk
        if empty and len(reading.problems) == known:
            reading.damage(Place(without_credentials(path)), "it is empty: there are no steps in it")
    if not reading.problems and (unused := set(reading.options.assume) - reading.assumptions_asked - {"as-is"}):
        needs = "flat vectors for a Dict of --env" if "gymnasium-order" in unused else "NPZ, HDF5 or Zarr arrays"
        raise DataError(f"--assume {min(unused)} has no effect here: it is for {needs}.")


def _fragments(path: str, reading: Reading) -> Iterator[Fragment]:
    fragments = recognition.read(path, reading)
    if reading.options.takes_whole_files or reading.options.reward:  # its rows then wait for the end of their file
        fragments = filter(None, map(FrameKeeper(reading).kept, fragments))
    return segments.prepared(fragments, reading, without_credentials(path))


def _all_names(paths: Sequence[str], options: ReadOptions) -> Names:
    """Whatever is wrong with the files is left for the pass that reads them."""
    names, reading = Names(), Reading(options, tolerates=True, quiet=True, lazy_frames=True)
    for fragment in (fragment for path in paths for fragment in _fragments(path, reading)):
        with contextlib.suppress(DataError):
            names = alignment.united(names, (named(fragment, reading) or fragment).header.names)
    return names


def joined(datasets: list[AnySet], names: list[str]) -> AnySet:
    try:
        return datasets[0].concatenate(datasets)
    except DataError as error:
        raise DataError(f"{', '.join(names)} do not fit together: {error}.") from None


def assemble(
    fragments: Iterable[Fragment], reading: Reading, budget: float, again: Reread | None = None
) -> Iterator[Chunk]:
    """Whole episodes, fitted to the environment if one is named."""
    options = reading.options
    if options.env is None:
        if options.action_units == "normalized":
            raise DataError("--action-units normalized needs the bounds to restore. Name the environment with --env.")
        for chunk in Assembler(reading, budget, None, again)(fragments):
            if chunk.normalizer == STABLE_BASELINES and options.action_units is None:
                reading.refuse(layouts.ACTION_UNITS, Place(chunk.place_of(0).file), library=chunk.normalizer)
            yield chunk
        return
    environment = options.env if isinstance(options.env, Environment) else Environment(options.env)
    with make_env(options.env, args=options.env_args) as env:
        both, name = (env.observation_space, env.action_space), env_id(env)
        check_actions(options.actions, env.action_space)
        horizon = getattr(env.spec, "max_episode_steps", None)
    units = Units(both[1], reading)
    if reading.shrinker:
        reading.shrinker.expect(both[0])
    for chunk in Assembler(reading, budget, horizon, again)(fragments):
        place = Place(chunk.place_of(0).file)
        if chunk.dataset.env_id is None or chunk.dataset.env_id != name:  # or else it was numbered for this one
            for column, labels in chunk.dataset.names.labels.items():
                reading.refuse(tables.LABELS_FOR_ENVIRONMENT, place, column=column, labels=", ".join(labels[:20]))
        try:
            dataset = with_obs_keys(chunk.dataset, environment.obs_keys)
            chunk.dataset = fit(with_keys_sorted(dataset, both, place, reading), *both, reading.shrinker)
        except DataError as error:
            reading.damage(place, f"it does not fit {environment}: {error}. Check --env", "spaces")
            continue
        if units.are_normalized(chunk.dataset.batch, chunk.normalizer, place):
            chunk.dataset = in_env_units(chunk.dataset)
        header = chunk.dataset.header
        stale = ("env_args", "env_wrappers") if header.env_id != name else ()  # they describe another environment
        metadata = {key: value for key, value in header.metadata.items() if key not in stale}
        chunk.dataset.header = dataclasses.replace(header, env_id=name, metadata=metadata)
        yield chunk


def sound_datasets(chunks: Iterable[Chunk], reading: Reading, name: str) -> Iterator[EpisodeSet]:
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
