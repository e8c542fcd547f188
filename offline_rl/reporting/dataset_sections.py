"""The section about a dataset, from one pass over it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offline_rl.core import private, spaces
from offline_rl.core.batch import named_leaves
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Source, datasets_of, source_names
from offline_rl.data.statistics.tally import Tally
from offline_rl.reporting import charts
from offline_rl.reporting.sections import Gallery, Picture, Section, Table, short_names

SAMPLE_STEPS, FRAMES, MAX_PICTURES = 20_000, 4, 24


class _Sample:
    """A uniform sample of rows from a stream: those with the least random keys."""

    def __init__(self, size: int) -> None:
        self.size, self.rng, self.keys = size, np.random.default_rng(0), np.empty(0)
        self.parts: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        keys = self.rng.random(len(rows))
        new = np.argsort(keys)[: self.size]
        keys, rows = np.append(self.keys, keys[new]), np.concatenate([*self.parts, np.asarray(rows[new])])
        kept = np.argsort(keys)[: self.size]
        self.keys, self.parts = keys[kept], [rows[kept]]


class _Leaf:
    """One array of the observations or the actions: a few frames of an image, or else its first numbers."""

    def __init__(self, name: str, column: np.ndarray, entries: tuple[str, ...]) -> None:
        self.name, self.shape, self.entries = name, column.shape[1:], entries
        self.is_image = spaces.is_image(Box(0, 1, self.shape, column.dtype.type))
        self.sample = _Sample(FRAMES if self.is_image else SAMPLE_STEPS)
        self.size = FRAMES if self.is_image else math.prod(self.shape)

    def add(self, column: np.ndarray) -> None:
        self.sample.add(column if self.is_image else column.reshape(len(column), -1)[:, :MAX_PICTURES])

    def pictures(self) -> Iterator[Picture]:
        (rows,) = self.sample.parts
        if self.is_image:
            yield from (Picture(f"{self.name}, at a random step", charts.image(frame)) for frame in rows)
        else:
            titles = self.entries or (f"{self.name}{list(index) or ''}" for index in np.ndindex(self.shape))
            for title, values in zip(titles, rows.T):
                yield Picture(title, charts.histogram(values, "Steps", (2.4, 1.6)))


def dataset_section(source: Source, options: Mapping[str, Any]) -> Section:
    tally, found = Tally(), {"actions": dict[str, _Leaf](), "obs": dict[str, _Leaf]()}
    for dataset in tally.counting(datasets_of(source, options, lazy_frames=True)):
        _take_samples(dataset, found)
    assert tally.header
    episodes = {"Returns": tally.returns, "Lengths": tally.lengths}
    galleries = [
        Gallery(
            "Episodes", [Picture(k, charts.histogram(x, "Episodes")) for k, x in episodes.items() if x is not None]
        ),
        *(
            _gallery(title, list(found[column].values()), int(tally.lengths.sum()))
            for title, column in (("Actions", "actions"), ("Observations", "obs"))
        ),
    ]
    totals = tally.totals()
    counts = [totals["episodes"], totals["steps"], totals["return_mean"], tally.terminated, tally.truncated]
    facts = {"Environment": tally.header.env_id, "Observations": tally.spaces[0], "Actions": tally.spaces[1]}
    facts |= {f"Labels of {name}": ", ".join(labels) for name, labels in tally.header.names.labels.items()}
    metadata = private.without_paths(private.without_secrets(tally.header.metadata))
    facts |= {"Columns": ", ".join(tally.layout)} | {f"Metadata: {key}": x for key, x in metadata.items()}
    by_task = [[row[key] for key in ("task", "episodes", "steps", "return_mean")] for row in tally.by_task()]
    tables = [Table(["Task", "Episodes", "Steps", "Mean return"], by_task, "By task")] if by_task else []
    return Section(
        ", ".join(short_names(source_names(source)).values()),
        Table(["Episodes", "Steps", "Mean return", "Terminated", "Truncated"], [counts]),
        galleries,
        tables=[*tables, Table([], [list(fact) for fact in facts.items()], "Description")],
    )


def _take_samples(dataset: Dataset, found: dict[str, dict[str, _Leaf]]) -> None:
    for column, known in found.items():
        for name, rows in named_leaves(dataset[column], column):
            if name not in known:
                known[name] = _Leaf(name, rows, getattr(dataset.names, column))
            known[name].add(rows)


def _gallery(title: str, leaves: list[_Leaf], steps: int) -> Gallery:
    every = (picture for leaf in leaves for picture in leaf.pictures())
    pictures, total = [picture for _, picture in zip(range(MAX_PICTURES), every)], sum(leaf.size for leaf in leaves)
    notes = [f"From a random {SAMPLE_STEPS:,} of the {steps:,} steps."] * (steps > SAMPLE_STEPS)
    notes += [f"The first {MAX_PICTURES} of {total:,} values."] * (total > MAX_PICTURES)
    return Gallery(title, pictures, " ".join(notes), small=True)
