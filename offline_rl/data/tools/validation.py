"""Checking a dataset from end to end."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, Unpack

from offline_rl.data.loading import PathLike, Stream
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.read_state import Place, Problem, Reading
from offline_rl.data.reading.assembly import Chunk
from offline_rl.data.reading.chunks import read_chunks
from offline_rl.data.reading.faults import Findings, broken_episodes, non_finite, outside_spaces
from offline_rl.data.statistics.duplicates import fingerprints, has_few_states

LISTED_PER_KIND = 100


def validate(path: PathLike | Sequence[PathLike], **options: Unpack[ReadKeywords]) -> dict[str, Any]:
    """Find every fault, as `offline-rl validate --json` prints them. `valid` says whether there is none.

    `counts` covers all faults, and `faults` lists the first hundred of each kind. Takes the options of `load`.
    """
    source = Stream(path, **options)
    reading = Reading(source.options, tolerates=True, quiet=True)
    counts: collections.Counter[str] = collections.Counter()
    listed: list[Problem] = []

    def note(problem: Problem) -> None:
        counts[problem.kind] += 1
        if counts[problem.kind] <= LISTED_PER_KIND:
            listed.append(problem)

    steps = episodes = 0
    all_checks = (non_finite, outside_spaces, broken_episodes, functools.partial(_duplicates, seen={}))
    for chunk in read_chunks(source.paths, reading, source.options.limits.memory_bytes):
        steps, episodes = steps + chunk.dataset.steps, episodes + chunk.dataset.episodes
        for _, problem in (finding for check in all_checks for finding in check(chunk)):
            note(problem)
    for problem in (*reading.problems, *reading.failed_checks.values()):
        note(problem)
    listed.sort(key=lambda problem: (problem.kind != "damaged", problem.place))
    return {
        "valid": not counts,
        "steps": steps,
        "episodes": episodes,
        "counts": dict(counts),
        "faults": [_as_dict(problem) for problem in listed],
        "warnings": [_as_dict(each) for each in reading.notes],
    }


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
