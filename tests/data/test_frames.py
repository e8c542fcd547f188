import errno
import pickle
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import offline_rl
from offline_rl.core import frames
from offline_rl.core.frames import Camera, Frames
from offline_rl.core.pictures import Shrinker, shrink
from offline_rl.data.demos.gathering import digest, gather, pools
from offline_rl.data.demos.spool import Spool
from offline_rl.data.loading import datasets_of
from tests.cameras import SHAPE, noise, write_robomimic

SMALL = (48, 64, 3)
TIGHT = {"limits": {"memory_bytes": 2**20}}


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(frames, "PIECE_BYTES", 2**17)


@pytest.mark.parametrize("budget", [0, 5000, 10**9])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[3],
        lambda x: x[-1],
        lambda x: x[2:9:3],
        lambda x: x[:0],
        lambda x: x[[5, 5, 0]],
        lambda x: x[np.array([[1, 2], [9, 0]])],
        lambda x: x[np.arange(200) % 3 == 0],
        lambda x: x[1:4, ::2, 3],
        lambda x: x[..., 0],
        lambda x: x.reshape(len(x), -1)[[4, 1], ::7],
        lambda x: x.reshape(-1),
        lambda x: np.concatenate([x[4:], np.asarray(x[:2]), x[:1]]),
        lambda x: np.concatenate([x, x], axis=1),
        lambda x: np.stack([x.min(axis=0), x.max(axis=0)]),
        lambda x: x.max(initial=0),
        lambda x: x.astype(np.float32) - x / 2,
        lambda x: x.mean(0),
        lambda x: np.stack(list(x)),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_frames_answer_as_their_array_does(use, budget):
    array = noise(200, (16, 20, 3))
    (stored,) = Camera(budget, store_bytes=50_000).keep([array])
    np.testing.assert_array_equal(np.asarray(use(stored)), use(array), strict=True)


def test_assigning_to_a_copy_leaves_the_original():
    array = noise(5, (8, 8))
    changed = np.copy(original := Frames.of(array))
    changed[[0, 1]] = original[[3, 4]]
    assert np.array_equal(changed, array[[3, 4, 2, 3, 4]]) and np.array_equal(original, array)


def write_sources(kind, episodes):
    """The path and the options for reading it."""
    write_robomimic("raw.hdf5", episodes, encoded=kind == "encoded")
    if kind in ("episodes", "encoded"):
        return "raw.hdf5", {}
    if kind == "final rows":
        lengths = [len(each) - 1 for each in episodes]
        actions = np.random.default_rng(0).normal(size=(sum(lengths), 2))
        np.savez("raw.npz", obs=np.concatenate(episodes), actions=actions, episode_lengths=lengths)
        return "raw.npz", {}
    if kind == "files":
        rows = [(number, t, frame) for number, each in enumerate(episodes) for t, frame in enumerate(each[:-1])]
        for number, t, frame in rows:
            Image.fromarray(frame).save(f"{number}-{t}.bmp")
        table = [{"eps_id": n, "at": t / 10, "obs": f"{n}-{t}.bmp", "action": np.sin(t + n + 1)} for n, t, _ in rows]
        pd.DataFrame(table).to_csv("log.csv", index=False)
        return "log.csv", {"time": "at"}
    offline_rl.convert("raw.hdf5", path := f"set-v0.{kind}" if kind != "minari" else "set-v0", file_format=kind)
    return path, {}


def top(obs):
    return obs["top"] if isinstance(obs, dict) else obs


KINDS = ["episodes", "encoded", "files", "final rows", "parquet", "hdf5", "npz", "minari"]


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_same_frames_whole_lazily_and_shrunk(kind):
    episodes = [noise(10), noise(8, seed=1)]
    path, options = write_sources(kind, episodes)
    whole, seen = offline_rl.load(path, **options), np.concatenate([each[:-1] for each in episodes])
    assert type(top(whole["obs"])) is np.ndarray and np.array_equal(top(whole["obs"]), seen)
    assert all(type(top(chunk["obs"])) is np.ndarray for chunk in offline_rl.stream(path, **options))

    lazy = offline_rl.Dataset.concatenate(list(datasets_of(path, options | TIGHT, lazy_frames=True)))
    assert isinstance(top(lazy["obs"]), Frames)
    assert digest(lazy) == digest(whole)

    demos = gather(offline_rl.stream(path, **options), shrinker=(shrinker := Shrinker(SMALL[:2])))
    for name in ("obs", "new_obs"):
        assert np.array_equal(top(demos[name]), shrink(top(whole[name]), SHAPE, SMALL))
    assert digest(demos) == digest(gather(whole, shrinker=Shrinker(SMALL[:2])))
    assert shrinker.camera_space(demos.observation_space) == whole.observation_space
    (store,) = {*top(demos["obs"]).sources, *top(demos["new_obs"]).sources}
    assert store.count == len(seen) + (0 if kind == "files" else len(episodes))


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize(
    ("kind", "names"), [("episodes", ["inspect", "to minari", "gather"]), ("parquet", ["validate", "to hdf5"])]
)
def test_no_tool_holds_an_episode_at_full_size(kind, names):
    episode = noise(201)
    path, _ = write_sources(kind, [episode])
    jobs = {
        "inspect": lambda: offline_rl.inspect(path, **TIGHT),
        "validate": lambda: offline_rl.validate(path, **TIGHT),
        "to hdf5": lambda: offline_rl.convert(path, "out.hdf5", **TIGHT),
        "to minari": lambda: offline_rl.convert(path, "out-v0", file_format="minari", **TIGHT),
        "gather": lambda: gather(offline_rl.stream(path, **TIGHT), shrinker=Shrinker(SMALL[:2])),
    }
    for name in names:
        tracemalloc.start()
        jobs[name]()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 0.8 * episode.nbytes, name


@pytest.mark.parametrize(("budget", "kind"), [(50_000, offline_rl.Dataset), (1000, Spool)])
def test_past_the_memory_limit_frames_lie_in_a_file_once(budget, kind):
    write_robomimic("raw.hdf5", [noise(10, seed=seed) for seed in range(4)])
    demos = gather(offline_rl.stream("raw.hdf5", limits={"memory_bytes": budget}), shrinker=Shrinker(SMALL[:2]))
    (store,) = {source for pool in pools(demos) for source in pool["new_obs"]["top"].sources}
    assert isinstance(demos, kind) and store.file.file.tell() == 40 * np.prod(SMALL)
    assert digest(demos) == digest(gather("raw.hdf5", shrinker=Shrinker(SMALL[:2])))


def test_a_full_disk_is_not_taken_for_damage(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    write_robomimic("raw.hdf5", [noise(4)])
    monkeypatch.setattr(frames, "ScratchFile", full)
    with pytest.raises(offline_rl.OfflineRLError, match=r"^Cannot keep pictures .* Set TMPDIR"):
        offline_rl.convert("raw.hdf5", "out.parquet", salvage=True)


def test_a_camera_that_changes_its_size_is_refused():
    write_robomimic("a.hdf5", [noise(4)])
    write_robomimic("b.hdf5", [noise(4, (72, 96, 3))])
    with pytest.raises(offline_rl.DataError, match=r"b.hdf5: obs.top has shape \(72, 96, 3\) here, and \(144, 192"):
        gather(["a.hdf5", "b.hdf5"], shrinker=Shrinker(SMALL[:2]))


def test_a_picture_that_is_decoded_late_is_still_reported_with_its_episode():
    write_robomimic("raw.hdf5", [noise(10), noise(10, seed=1)], encoded=True)
    with h5py.File("raw.hdf5", "r+") as file:
        file["data/demo_1/obs/top"][4, 100:] = 0
    with pytest.raises(offline_rl.DataError, match="episode 1: a picture is damaged"):
        offline_rl.inspect("raw.hdf5")
    with pytest.warns(offline_rl.OfflineRLWarning, match="Salvaged 1 episodes"):
        assert offline_rl.inspect("raw.hdf5", salvage=True)["steps"] == 9
