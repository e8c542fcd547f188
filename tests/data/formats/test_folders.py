"""A folder or an archive is read whole, or refused."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from tests.helpers import assert_same, refused

LOG = b"episode,obs,action\n0,1.5,0.5\n0,2.5,0.25\n"


def write(path, content=LOG):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_every_compression_is_read_and_customary_files_need_no_word():
    for name, pack in {"a.csv.xz": lzma.compress, "b.txt.bz2": bz2.compress, "c": gzip.compress}.items():
        write(f"logs/{name}", pack(LOG))
    write("logs/d.lzma", lzma.compress(LOG, lzma.FORMAT_ALONE))
    for name in ("README", "LICENSE.txt", ".DS_Store", "Thumbs.db", "_SUCCESS", "plot.png"):
        write(f"logs/{name}", b"\0\1 1,2,3")
    assert (
        offline_rl.load("logs").episodes == offline_rl.load(shutil.make_archive("all", "xztar", "logs")).episodes == 4
    )


@pytest.mark.parametrize("title", ["PK", "PAR1", "BZh9"])
def test_a_title_is_not_a_signature(title):
    write("a.csv", LOG.replace(b"episode", f"{title},episode".encode()).replace(b"\n0,", b"\n7,0,"))
    assert offline_rl.load("a.csv")[title].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.csv.7z", b"7z\xbc\xaf\x27\x1c", "7-Zip"),
        ("b.pkl", pickle.dumps([1]), "pickle"),
        ("b.tfrecord", b"\x10\0\0\0\0\0\0\0", "not recognised"),
        ("b.txt", b"2026-01-15 00:00\t1.5\t0.5\n2026-01-15 01:00\t2.5\t0.25\n", "table of numbers"),
        ("b.dat", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("b.sqlite", b"SQLite format 3\0", "SQLite"),
    ],
)
def test_a_file_that_may_hold_steps_is_not_passed_over(name, content, cause):
    write("logs/a.csv")
    write(f"logs/{name}", content)
    for path in ("logs", shutil.make_archive("all", "zip", "logs")):
        with pytest.raises(DataError, match=f"{name}: .*{cause}"):
            offline_rl.load(path)
        assert offline_rl.load(path, assume="as-is").episodes == 1


def test_other_files_are_named():
    write("logs/a.csv")
    write("logs/notes.txt", b"Recorded on 14 January, by the day shift.\nThe valve stuck twice.\n")
    write("logs/plant.yaml", b"tanks: 2\n")
    with pytest.warns(OfflineRLWarning, match="no steps are in notes.txt, plant.yaml"):
        assert offline_rl.load("logs").episodes == 1


def test_links_are_followed_once_or_refused():
    write("logs/january/a.csv")
    write("disk/february/a.csv")
    links = {"february": "../disk/february", "again": "february", "current": "january", "last.csv": "january/a.csv"}
    write("logs/old.csv.gz", gzip.compress(LOG))
    for name, target in (links | {"loop": ".", "oldest.csv.gz": "old.csv.gz"}).items():
        Path("logs", name).symlink_to(target)
    assert offline_rl.load("logs").episodes == offline_rl.load("logs/*").episodes == 3
    assert "overlaps" in refused("convert", "logs", "disk/february/all.parquet")
    with tarfile.open("all.tar", "w") as archive:
        archive.add("logs")
    assert "february: it may hold steps, but cannot be read: it is a link" in refused("inspect", "all.tar")
    shutil.rmtree("disk")
    assert "which does not exist" in refused("inspect", "logs")


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="open files are counted in /dev/fd")
def test_archives_are_not_all_held_open():
    Path("logs").mkdir()
    for day in range(30):
        with zipfile.ZipFile(f"logs/{day}.zip", "w") as archive:
            archive.writestr("log.csv", LOG)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    chunks = iter(offline_rl.stream("logs", limits={"memory_bytes": 100}))
    episodes = next(chunks).episodes
    assert len(os.listdir("/dev/fd")) < before + 10  # noqa: PTH208
    assert episodes + sum(chunk.episodes for chunk in chunks) == 30


def write_tensordict(**arrays):
    arrays = {
        "action": np.float32([[0.5], [1.5]]),
        "terminated": np.array([False, True]),
        "step": np.arange(2),
    } | arrays
    meta = {key: {"shape": x.shape, "dtype": f"torch.{x.dtype}"} for key, x in arrays.items()}
    write("buffer/meta.json", json.dumps(meta | {"_type": "<class 'tensordict._td.TensorDict'>"}).encode())
    for key, array in arrays.items():
        write(f"buffer/{key.replace(' ', '%20')}.memmap", array.tobytes())


@pytest.mark.parametrize("start", [b"PK\x03\x04", b"\x1f\x8b\x08\0"])
def test_a_tensordict_holds_any_bytes_under_any_key(start):
    obs = np.frombuffer(start * 2, np.uint8).reshape(2, 4)
    write_tensordict(observation=obs, **{"joint pos": np.float32([1, 2])})
    dataset = offline_rl.load("buffer")
    assert_same((dataset["obs"], dataset["joint pos"]), (obs, np.float32([1, 2])))


def test_rows_that_span_several_steps_are_refused():
    write_tensordict(observation=np.float32([[1], [2]]), steps_to_next_obs=np.array([1, 1]))
    assert offline_rl.load("buffer").steps == 2
    write_tensordict(observation=np.float32([[1], [2]]), steps_to_next_obs=np.array([2, 1]))
    assert "MultiStep" in refused("inspect", "buffer")
