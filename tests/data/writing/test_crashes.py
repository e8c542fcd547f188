"""Real processes, killed at random moments or stopped by a full disk."""

import os
import random
import resource
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import DataError, OfflineRLError, OfflineRLWarning, Recorder
from offline_rl.data.formats import journal
from tests.envs import Spaces
from tests.helpers import assert_same_dataset, process, small_dataset
from tests.processes import PROCESSES, kill_soon

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
BOTH_FORMATS = pytest.mark.parametrize("out", ["a.jsonl", "a.parquet"])


def env():
    return Spaces(Box(0, 1, (300,)), Discrete(2), length=4)


def record_in_bursts(out, finished):
    """Short recordings, one after another, so that kills also land in opening and in folding the journal."""
    while True:
        offline_rl.record(env, episodes=3, out=out, append=True, progress=lambda _: os.write(finished, b"."))


def recording_child(out):
    record_in_bursts(out, os.open("finished", os.O_WRONLY | os.O_APPEND))


@BOTH_FORMATS
def test_every_finished_episode_survives_a_kill_and_append_carries_on(out):
    rng, finished = random.Random(0), Path("finished")
    finished.touch()
    stored = 0
    for _ in range(25):
        finished.write_bytes(b"")
        kill_soon(recording_child, (out,), lambda: finished.stat().st_size, rng, within=0.03)
        dataset = offline_rl.load(out)
        assert dataset.episodes - stored - finished.stat().st_size in (0, 1)  # one may be written but not yet counted
        stored = dataset.episodes
    offline_rl.record(env, episodes=1, out=out, append=True)
    offline_rl.record(env, episodes=stored + 1, out=f"calm-{out}")
    interrupted, calm = offline_rl.load(out), offline_rl.load(f"calm-{out}")
    assert (interrupted["obs"] == calm["obs"]).all() and (interrupted["eps_id"] == calm["eps_id"]).all()
    assert offline_rl.validate(out) == offline_rl.validate(f"calm-{out}")


def merging_child(out):
    Path("started").touch()
    while True:
        offline_rl.merge(["source.parquet", "source.parquet"], out, overwrite=True, limits={"memory_bytes": 50_000})


@BOTH_FORMATS
def test_a_killed_merge_leaves_the_destination_whole_or_untouched(out):
    offline_rl.record(env, episodes=20, out="source.parquet")
    rng = random.Random(0)
    for _ in range(25):
        small_dataset().save(out, overwrite=True)
        Path("started").unlink(missing_ok=True)
        kill_soon(merging_child, (out,), Path("started").exists, rng, within=0.06)
        assert offline_rl.load(out).episodes in (2, 40)


def room_for(size):
    """Past this size writes fail, as they do on a full disk."""

    def limit():
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would keep a cut-off .pyc file, and fail on it later
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@BOTH_FORMATS
def test_a_full_disk_loses_no_finished_episode(out):
    command = ["record", f"{__name__}:env", "--out", out, "--append", "--episodes"]
    stopped = process(*command, 100, preexec_fn=room_for(100_000))
    assert stopped.returncode == 1 and "--append" in stopped.stderr and "Traceback" not in stopped.stderr
    kept = offline_rl.load(out).episodes
    offline_rl.record(env, episodes=2, out=out, append=True)
    assert kept >= 3 and offline_rl.load(out)["eps_id"][::4].tolist() == list(range(kept + 2))


@pytest.mark.parametrize("out", ["a.jsonl.gz", "a.parquet", "a.hdf5"])
def test_a_full_disk_leaves_the_destination_of_a_conversion_untouched(out):
    offline_rl.record(env, episodes=30, out="source.jsonl")
    Path(out).write_text("as it was")
    stopped = process("convert", "source.jsonl", out, "--overwrite", preexec_fn=room_for(50_000))
    assert stopped.returncode == 1 and "Traceback" not in stopped.stderr
    assert Path(out).read_text() == "as it was" and len(list(Path().iterdir())) == 2


def test_a_torn_last_line_of_ours_is_an_interruption_at_any_length():
    small_dataset().save("whole.jsonl")
    first, second = Path("whole.jsonl").read_bytes().splitlines(keepends=True)
    for length in range(1, len(second) - 1, 7):
        Path("torn.jsonl").write_bytes(first + second[:length])
        with pytest.warns(OfflineRLWarning, match=r"torn\.jsonl, line 2.*interrupted"):
            assert offline_rl.load("torn.jsonl").episodes == 1


def test_a_journal_counts_until_it_is_folded_in_and_not_after():
    offline_rl.record(env, episodes=1, out="a.parquet")
    path, first = journal.path_for(Path("a.parquet")), offline_rl.load("a.parquet")
    pending = journal.opening(Path("a.parquet")) + journal.record(first.with_columns(eps_id=[1] * 4))
    path.write_bytes(pending + pending[-500:][:11])
    with pytest.warns(OfflineRLWarning, match=r"a\.parquet\.journal"):
        assert offline_rl.load(".").episodes == 2
    offline_rl.record(env, episodes=1, out="a.parquet", append=True)
    folded = offline_rl.load("a.parquet")
    path.write_bytes(pending)  # as after a kill between the fold and the journal's removal
    assert_same_dataset(offline_rl.load("a.parquet"), folded)
    assert folded.episodes == 3


@BOTH_FORMATS
def test_a_second_writer_to_one_file_is_refused(out):
    with Recorder(out, env()):
        second = process("record", "CartPole-v1", "--out", out, "--overwrite")
        with pytest.raises(OfflineRLError, match="Another process is writing"):
            small_dataset().save(out, overwrite=True)
    assert second.returncode == 1 and "Another process is writing" in second.stderr


def sharding_child(file_format, seed):
    offline_rl.record(env, episodes=20, out="shards/", seed=seed, file_format=file_format, shard_bytes=50_000)


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_two_writers_to_one_folder_never_collide(file_format):
    children = [PROCESSES.Process(target=sharding_child, args=(file_format, seed)) for seed in (1, 2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert len(np.unique(offline_rl.load("shards")["eps_id"])) == 40 and offline_rl.validate("shards")["valid"]
    assert len(list(Path("shards").glob(f"*.{file_format}"))) > 4


def test_appending_to_a_foreign_file_is_refused():
    Path("a.jsonl").write_text('{"obs": [0.5], "action": 0, "episode": 0}\n')
    with pytest.raises(DataError, match="Convert it first"):
        offline_rl.record(env, episodes=1, out="a.jsonl", append=True)
