from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import offline_rl
from offline_rl.core import frames
from tests.data.tools.arms import episode, recording
from tests.helpers import cli, cli_json, refused, small_dataset

av = pytest.importorskip("av")


def frames_of(path):
    with av.open(str(path)) as file:
        return np.array([x.to_ndarray(format="rgb24") for x in file.decode()]), file.streams.video[0].average_rate


def greys(count, shape):
    return np.broadcast_to(np.arange(0, 5 * count, 5).astype(np.uint8)[:, None, None, None], (count, *shape))


def test_episodes_and_tasks_are_listed_by_place():
    tasks = np.repeat(["wipe", "open", "wipe"], [2, 3, 1]).tolist()
    small_dataset([2, 3, 1], eps_id=np.repeat([9, 4, 0], [2, 3, 1]), task=tasks).save("a.jsonl")
    result = cli_json("inspect", "a.jsonl", "--list-episodes", "--limit", "memory_bytes=1")
    assert result["tasks"][1] == {"task": "wipe", "episodes": 2, "steps": 3, "return_mean": 3.0, "places": [0, 2]}
    second = {"episode": 1, "eps_id": 4, "steps": 3, "return": 9.0, "end": "truncated", "task": "open"}
    assert result["episode_list"][1] == second
    one = cli_json("inspect", "a.jsonl", "--episode", 1)
    assert (one["steps"], one["episode_list"], one["column_statistics"]["obs"]["min"]) == (3, [second], 102)
    assert "0,2" in cli("inspect", "a.jsonl").stdout
    offline_rl.report("a.jsonl", out="a.html")
    assert "By task" in Path("a.html").read_text()


def test_mistakes_are_refused():
    small_dataset().save("a.jsonl")
    assert "0 to 1" in refused("inspect", "a.jsonl", "--episode", 2, "--video", "a.mp4")
    assert "from 0" in refused("inspect", "a.jsonl", "--episode", -1)
    assert "--episode" in refused("inspect", "a.jsonl", "--video", "a.mp4")
    assert ".mp4" in refused("inspect", "a.jsonl", "--episode", 0, "--video", "a.avi")
    Path("a.mp4").write_text("a camera of the dataset")
    assert "--overwrite" in refused("inspect", "a.jsonl", "--episode", 0, "--video", "a.mp4")
    assert "part of the source" in refused("inspect", ".", "--episode", 0, "--video", "a.mp4", "--overwrite")


def test_the_video_shows_each_frame_at_the_datas_rate_under_a_moving_cursor():
    rng = np.random.default_rng(0)
    episodes = [episode(rng, steps=steps) for steps in (5, 12)]
    data = recording(episodes, [greys(len(states), (24, 32, 3)) for states, _ in episodes], task=[r"$\oops{$ 拿"] * 17)
    offline_rl.inspect(data, episode=1, video="a.mp4")
    shown, rate = frames_of("a.mp4")
    assert rate == 30 and np.abs(shown[:, 200, 200, 0] - 5.0 * np.arange(12)).max() < 3
    cursors = (shown[..., 0].astype(int) - shown[..., 1] > 80)[:, :, 480:].sum(axis=1).argmax(axis=1)
    assert (np.diff(cursors) > 20).all()


@pytest.mark.parametrize(
    "obs", [np.arange(3), np.ones((3, 200)), np.ones((3, 2, 9, 9, 3), np.uint8), np.ones((3, 1, 40, 40))]
)
def test_any_observation_is_filmed(obs):
    offline_rl.inspect(small_dataset([3], obs=obs, new_obs=obs), episode=0, video="a.gif")
    with Image.open("a.gif") as video:
        assert video.n_frames == 3


def test_large_pictures_are_read_a_few_at_a_time(monkeypatch):
    recording([episode(np.random.default_rng(0), steps=12)], [greys(13, (160, 160, 3))]).save("a.parquet")
    sizes, read = [], frames.Frames.__array__
    monkeypatch.setattr(frames, "PIECE_BYTES", 2 * 160 * 160 * 3)
    monkeypatch.setattr(frames.Frames, "__array__", lambda x, *a, **k: sizes.append(len(x)) or read(x, *a, **k))
    top = offline_rl.inspect("a.parquet", episode=0, video="a.mp4")["column_statistics"]["obs.top"]
    assert [top[key] for key in ("min", "mean", "std", "max")] == pytest.approx([0, 27.5, 5 * np.std(range(12)), 55])
    offline_rl.validate("a.parquet")
    assert "No episode" in refused(
        "filter", "a.parquet", "--out", "b.npz", "--trim-idle", "--where", "max(obs.state) > 9"
    )
    assert sizes and max(sizes) <= 2
