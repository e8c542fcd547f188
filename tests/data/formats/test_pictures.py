"""Our Parquet files and journals hold each frame once."""

import json
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import DataError
from offline_rl.core.batch import leaves, take
from tests.helpers import assert_same, assert_same_dataset, small_dataset

STEPS = 40


def noise(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def stacked(frames, join):
    return np.stack([join(frames[i : i + 4]) for i in range(STEPS + 1)])


def episode(seen, **more):
    """`seen` has one more row than the episode has steps."""
    steps = len(leaves(seen)[0]) - 1
    return small_dataset([steps], **{"obs": take(seen, slice(-1)), "new_obs": take(seen, slice(1, None))} | more)


def version(path):
    return json.loads(pq.read_schema(path).metadata[b"offline_rl"])["format_version"]


GREY, COLOUR = noise(STEPS + 4, 64, 64), noise(STEPS + 4, 48, 40, 3)
KINDS = {
    "colour": (COLOUR, COLOUR.nbytes),
    "grey": (GREY, GREY.nbytes),
    "floats": (np.float32(GREY) / 255, 4 * GREY.nbytes),
    "cameras": ({"top": COLOUR, "arm": (GREY, np.float32(GREY[:, 0, :2]))}, COLOUR.nbytes + GREY.nbytes),
    "stack first": (stacked(GREY, np.stack), GREY.nbytes),
    "stack last": (stacked(GREY, np.dstack), GREY.nbytes),
    "stack of colours": (stacked(COLOUR, np.stack), COLOUR.nbytes),
    "colours joined": (stacked(COLOUR, np.dstack), COLOUR.nbytes),
}


@pytest.mark.parametrize("kind", KINDS)
def test_noise_takes_little_more_than_its_frames_and_comes_back_whole(kind):
    seen, raw_bytes = KINDS[kind]
    (dataset := episode(seen)).save("a.parquet")
    assert Path("a.parquet").stat().st_size < 1.2 * raw_bytes and version("a.parquet") == 2
    assert_same_dataset(offline_rl.load("a.parquet"), dataset)
    assert_same_dataset(offline_rl.load("a.parquet", limits={"memory_bytes": 100_000}), dataset)


def test_tidy_pictures_shrink_and_vectors_keep_the_first_version():
    frames = np.full((STEPS + 1, 96, 96, 3), 40, np.uint8)
    frames[np.arange(STEPS + 1), np.arange(STEPS + 1), :9] = 255
    episode(frames).save("a.parquet")
    small_dataset().save("b.parquet")
    assert Path("a.parquet").stat().st_size < frames.nbytes / 50 and version("b.parquet") == 1


def test_unrelated_next_pictures_and_extra_ones_are_kept():
    dataset = episode(GREY, new_obs=255 - GREY[1:], view=COLOUR[1:])
    dataset.save("a.parquet")
    assert Path("a.parquet").stat().st_size < 1.2 * (2 * GREY.nbytes + COLOUR.nbytes)
    assert_same_dataset(offline_rl.load("a.parquet"), dataset)


def test_pictures_survive_a_column_that_appears_later(monkeypatch):
    monkeypatch.setattr("offline_rl.data.formats.parquet._ROW_GROUP_BYTES", 30_000)
    offline_rl.merge([episode(GREY), episode(GREY[:3], note=["a", "b"])], "a.parquet")
    assert_same(offline_rl.load("a.parquet")["new_obs"], np.concatenate([GREY[1:], GREY[1:3]]))


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_a_journal_is_as_small_and_reads_while_it_grows():
    spaces = {"observation_space": Box(0, 255, COLOUR.shape[1:], np.uint8), "action_space": Discrete(2)}
    with offline_rl.Recorder("a.parquet", **spaces) as recorder:
        for t in range(len(COLOUR) - 1):
            recorder.add(COLOUR[t], 0, 1.0, COLOUR[t + 1], t == len(COLOUR) - 2, False)
        assert Path("a.parquet.journal").stat().st_size < 1.2 * COLOUR.nbytes
        growing = offline_rl.load("a.parquet", limits={"memory_bytes": 100_000})
    assert growing.episodes == 1
    assert_same(growing["new_obs"], COLOUR[1:])
    assert_same_dataset(offline_rl.load("a.parquet"), growing)


def test_other_programs_may_pick_whole_episodes_but_not_rows():
    offline_rl.merge([episode(GREY[:5]), episode(GREY[5:9])], "a.parquet")
    table = pq.read_table("a.parquet")
    pq.write_table(table.filter(pc.field("eps_id") == 1), "b.parquet", row_group_size=2)
    assert_same(offline_rl.load("b.parquet")["obs"], GREY[5:8])
    for changed in (table.filter(pc.field("t") != 1), table.slice(1), table.drop_columns("new_obs")):
        pq.write_table(changed, "c.parquet")
        with pytest.raises(DataError, match=r"c\.parquet.*removed or reordered"):
            offline_rl.load("c.parquet")
