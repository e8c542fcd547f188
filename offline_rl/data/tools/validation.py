"""Checking a dataset from end to end."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from offline_rl.data.loading import PathLike, Stream
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.read_state import Place, Problem, Reading
from offline_rl.data.reading.assembly import Chunk
from offline_rl.data.reading.boundaries import FILE, NUMBER
from offline_rl.data.reading.chunks import read_chunks
from offline_rl.data.reading.faults import Findings, broken_episodes, non_finite, outside_spaces
from offline_rl.data.statistics.duplicates import fingerprints, has_few_states
from offline_rl.data.statistics.signals import Signals, pooled, signals_of
from offline_rl.data.tools.sensors import Fault, sensor_faults

LISTED_PER_KIND = 100


def validate(path: PathLike | Sequence[PathLike], **options: Unpack[ReadKeywords]) -> dict[str, Any]:
    """Read a whole dataset and list its faults, where `load` would stop at the first.

    Args:
        path: Anything that `load` takes.
        **options: The reading options of `load`, such as `columns` or `env`. With `env`, the values are also
            checked against that environment's spaces.

    Returns:
        The dict that `offline-rl validate --json` prints. `valid` is True if there is no fault, and `episodes` and
        `steps` count what could be read. `counts` has the number of faults of each kind. `faults` lists the first 100
        of each kind, with `kind`, `file`, `position` and `message`, and `warnings` has the same form.

        A frozen sensor, a spike or a motionless episode also has its `episode`, `step` and `entries`. `drop` has the
        numbers of all such episodes, for `filter_episodes`. It is None while other faults keep the data from loading,
        since correcting those may renumber the episodes.

    Example:
        ```python
        result = offline_rl.validate("datasets/mountaincar-noisy.jsonl", env="MountainCar-v0")
        print(result["valid"], result["counts"])
        ```
    """
    source = Stream(path, **options)
    reading = Reading(source.options, tolerates=True, quiet=True, lazy_frames=True)
    counts: collections.Counter[str] = collections.Counter()
    listed: list[tuple[Problem, dict[str, Any]]] = []

    def note(problem: Problem, **details: Any) -> None:
        counts[problem.kind] += 1
        if counts[problem.kind] <= LISTED_PER_KIND:
            listed.append((problem, details))

    steps = episodes = 0
    all_checks = (non_finite, outside_spaces, broken_episodes, functools.partial(_duplicates, seen={}))
    files: list[list[Place]] = []

    def checked_chunks() -> Iterator[Signals | None]:
        nonlocal steps, episodes
        for chunk in read_chunks(source.paths, reading, source.options.limits.memory_bytes):
            dataset = chunk.dataset
            for _, problem in (finding for check in all_checks for finding in check(chunk)):
                note(problem)
            files.append(chunk.files)
            origins = chunk.origins | {"chunk": np.full(dataset.steps, len(files) - 1, np.int32)}
            yield signals_of(dataset, episodes, dataset.batch.select("eps_id", "t") | origins)
            steps, episodes = steps + dataset.steps, episodes + dataset.episodes

    drop = set[int]()
    for signals in pooled(checked_chunks()):
        for fault in sensor_faults(signals):
            problem, details = _located(fault, signals, files)
            note(problem, **details)
            drop.add(details["episode"])
    unreadable = [*reading.problems, *reading.failed_checks.values()]
    for problem in unreadable:
        note(problem)
    listed.sort(key=lambda fault: (fault[0].kind != "damaged", fault[0].place))
    return {
        "valid": not counts,
        "steps": steps,
        "episodes": episodes,
        "counts": dict(counts),
        "faults": [_as_dict(problem) | details for problem, details in listed],
        "warnings": [_as_dict(each) for each in reading.notes],
        "drop": None if unreadable or "not finite" in counts else sorted(drop),
    }


def _located(fault: Fault, signals: Signals, files: list[list[Place]]) -> tuple[Problem, dict[str, Any]]:
    row, episode = signals.columns.rows(slice(fault.row, fault.row + 1)), int(signals.numbers[fault.episode])
    place = files[row["chunk"][0]][row[FILE][0]]._replace(number=int(row[NUMBER][0]))
    step, own_id = int(row["t"][0]), "" if row["eps_id"][0] == episode else f" (eps_id {row['eps_id'][0]})"
    problem = Problem(place, fault.kind, f"episode {episode}{own_id}, step {step}: {fault.message}")
    return problem, {"episode": episode, "step": step, "entries": fault.entries}


def _as_dict(problem: Problem) -> dict[str, Any]:
    file, unit, number = problem.place
    position = f"{unit} {number}" if unit else None
    return {"kind": problem.kind, "file": file, "position": position, "message": str(problem)}


def _duplicates(chunk: Chunk, seen: dict[bytes, Place]) -> Findings:
    """Episodes whose observations, actions and rewards all equal those of an earlier one."""
    dataset = chunk.dataset
    if has_few_states(dataset):
        return
    for episode, (start, digest) in enumerate(zip(dataset.offsets, fingerprints(dataset))):
        place = chunk.place_of(start)
        if digest in seen:
            message = f"episode {dataset['eps_id'][start]} is a duplicate of the one at {seen[digest]}"
            yield episode, Problem(place, "duplicate", message)
        seen.setdefault(digest, place)
