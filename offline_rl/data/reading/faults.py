"""Faults in data that can be read. Each check gives the episodes that have the fault, with its first place in each."""

import functools
from collections.abc import Iterator

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, named_leaves
from offline_rl.core.frames import by_pieces
from offline_rl.data.episode_set import continues, ends, marked
from offline_rl.data.read_state import Problem
from offline_rl.data.reading.assembly import Chunk

Findings = Iterator[tuple[int, Problem]]


def _first_in_each_episode(chunk: Chunk, faulty: np.ndarray) -> Iterator[tuple[int, int, str]]:
    """The episode, its first faulty row, and words for that step."""
    rows, dataset = np.flatnonzero(faulty), chunk.dataset
    episodes, firsts, counts = np.unique(np.searchsorted(dataset.offsets, rows, "right") - 1, True, return_counts=True)
    for episode, row, count in zip(episodes.tolist(), rows[firsts].tolist(), counts.tolist()):
        more = f" and {count - 1} more steps" if count > 1 else ""
        yield episode, row, f"episode {dataset['eps_id'][row]}, t={dataset['t'][row]}{more}"


def _are_finite(rows: np.ndarray) -> np.ndarray:
    return np.isfinite(rows).reshape(len(rows), -1).all(axis=1)


def non_finite(chunk: Chunk) -> Findings:
    for name, column in named_leaves(chunk.dataset.batch.select("obs", "actions", "rewards", "new_obs")):
        if column.dtype.kind == "f" and not np.isfinite([column.min(initial=0), column.max(initial=0)]).all():
            faulty = ~by_pieces(_are_finite, column)
            if name.startswith("new_obs"):  # the same value is the next step's obs, and is reported there
                last = marked(chunk.dataset, chunk.dataset.last_rows)
                obs = dict(named_leaves(chunk.dataset["obs"], "new_obs"))[name]
                faulty &= last | np.roll(by_pieces(_are_finite, obs), -1)
            at_resets = name in ("actions", "rewards") and np.isin(np.flatnonzero(faulty), chunk.dataset.offsets).all()
            for episode, row, step in _first_in_each_episode(chunk, faulty):
                value = "NaN, or a missing value," if np.isnan(column[row]).any() else "an infinite value"
                message = f"{name} is not finite: it holds {value} at {step}"
                if at_resets:
                    message += (
                        ". Only the first rows of episodes lack it. If those hold the observation of a reset, and each "
                        "row the action and the reward that led to it, use --assume previous-action. If a vector "
                        "environment only resets on them, use --assume autoreset"
                    )
                yield episode, Problem(chunk.place_of(row), "not finite", message)


def outside_spaces(chunk: Chunk) -> Findings:
    dataset, header = chunk.dataset, chunk.dataset.header
    declared = {"obs": header.observation_space, "new_obs": header.observation_space, "actions": header.action_space}
    for column, space in declared.items():
        if space is None:
            continue
        for (name, values), leaf in zip(named_leaves(dataset[column], column), spaces.leaf_spaces(space)):
            faulty = by_pieces(functools.partial(spaces.outside, leaf), values)
            if column == "new_obs":
                faulty &= marked(dataset, dataset.last_rows)
            for episode, row, step in _first_in_each_episode(chunk, faulty):
                shown = np.array2string(values[row], threshold=8, precision=4).replace("\n", "")
                message = f"{name} is {shown}, outside the bounds of {leaf}, at {step}"
                yield episode, Problem(chunk.place_of(row), "outside the space", message)


def broken_episodes(chunk: Chunk) -> Findings:
    dataset = chunk.dataset
    rows, last = np.arange(dataset.steps - 1), marked(dataset, dataset.last_rows)[:-1]
    known = dataset["has_new_obs"][:-1] if "has_new_obs" in dataset else True
    continued = continues(dataset.batch, rows, rows + 1)
    # Where episodes start from few states, or nothing moves, a match across the end is chance.
    starts = dataset.offsets[1:-1]
    as_new = Batch(obs=dataset["obs"], new_obs=dataset["obs"])
    always = len(starts) > 1 and continued[last].all() and not continues(as_new, starts[:-1], starts[1:]).any()
    unflagged = marked(dataset, dataset.last_rows) & ~ends(dataset.batch)
    checks = (
        (~continued & ~last & known, "discontinuous", "new_obs does not continue into the next step's obs,"),
        (last & known & always, "discontinuous", "the final new_obs is the next episode's first obs,"),
        (~last & (np.diff(dataset["t"].astype(np.int64)) != 1), "missing steps", "t jumps,"),
        (~last & ends(dataset.batch)[:-1], "doubtful end", "an end flag is set before the episode's last step,"),
        (unflagged & dataset.header.has_end_flags, "missing end", "the episode is unfinished: no end flag is set"),
    )
    for faulty, kind, text in checks:
        for episode, row, step in _first_in_each_episode(chunk, faulty):
            yield episode, Problem(chunk.place_of(row), kind, f"{text} at {step}")
