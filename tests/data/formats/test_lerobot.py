"""LeRobot's videos. A frame's brightness is ten times its number in the dataset."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import offline_rl
from offline_rl import OfflineRLWarning
from tests.helpers import assert_same, cli_json, refused

av = pytest.importorskip("av")
FPS, LENGTHS, STARTS = 10, [4, 7, 5], [0, 4, 11]
TOP, WRIST = "observation.images.top", "observation.images.wrist"
STATE = np.float32(np.arange(32).reshape(16, 2) / 3)


def made(path):
    (path := Path("set", path)).parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path, numbers, codec="mpeg4", times=None):
    with av.open(made(path), "w") as container:
        stream = container.add_stream(codec, FPS, {"g": "3", "qmax": "2"}, width=64, height=64, pix_fmt="yuv420p")
        for time, number in zip(times or range(len(numbers)), numbers):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 10 * number, np.uint8))
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_set(version, cameras=(TOP, WRIST), kind="video", codec="mpeg4", **more):
    t = np.concatenate([np.arange(length) for length in LENGTHS])
    rows = {"observation.state": list(STATE), "action": list(-STATE), "timestamp": np.float32(t / FPS)}
    rows = pd.DataFrame(rows | {"frame_index": t, "episode_index": np.repeat(range(3), LENGTHS)} | more)
    rows.to_parquet(made("data/chunk-000/file-000.parquet"))
    listed = {"episode_index": range(3)}
    template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    for camera in cameras if kind == "video" else ():
        if version == 2:
            for i, (start, length) in enumerate(zip(STARTS, LENGTHS)):
                path = template.format(episode_chunk=0, video_key=camera, episode_index=i)
                write_video(path, range(start, start + length), codec)
        else:  # the first file holds episode 1 before episode 0
            template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
            for i, numbers in enumerate([[*range(4, 11), *range(4)], range(11, 16)]):
                write_video(template.format(video_key=camera, chunk_index=0, file_index=i), numbers, codec)
            places = {"chunk_index": 0, "file_index": [0, 0, 1]}
            places |= {"from_timestamp": [0.7, 0, 0], "to_timestamp": [1.1, 0.7, 0.5]}
            listed |= {f"videos/{camera}/{key}": value for key, value in places.items()}
            pd.DataFrame(listed).to_parquet(made("meta/episodes/chunk-000/file-000.parquet"))
    features = {camera: {"dtype": kind, "shape": [64, 64, 3]} for camera in cameras}
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "video_path": template, "features": features}
    made("meta/info.json").write_text(json.dumps(info))


def numbers_of(frames):
    assert (frames.dtype, frames.shape[1:]) == (np.uint8, (64, 64, 3))
    return np.rint(frames.mean(axis=(1, 2, 3)) / 10).tolist()


@pytest.mark.parametrize(("version", "codec"), [(2, "mpeg4"), (3, "libx264"), (3, "libsvtav1")])
def test_each_row_gets_its_frames(version, codec):
    if codec not in av.codecs_available:
        pytest.skip(f"PyAV cannot write {codec} here")
    write_set(version, codec=codec)
    for path in ("set", shutil.make_archive("set", "zip", "set")):
        dataset = offline_rl.load(path, limits={"memory_bytes": 400_000})
        assert dataset.lengths.tolist() == LENGTHS
        assert_same(dataset["obs"]["state"], STATE)
        assert [numbers_of(dataset["obs"]["images"][name]) for name in ("top", "wrist")] == [list(range(16))] * 2


def test_frames_are_matched_by_time_and_not_by_position():
    write_set(2, [TOP])
    path = f"videos/chunk-000/{TOP}/episode_000000.mp4"
    write_video(path, [0, 1, 2, 20, 21, 3], times=[0, 1, 2, 3, 4, 5])
    rows = pd.read_parquet(table := made("data/chunk-000/file-000.parquet"))
    rows.loc[3, "timestamp"] = 0.5
    rows.to_parquet(table)
    assert numbers_of(offline_rl.load("set")["obs"]["images"]["top"]) == list(range(16))
    assert cli_json("train", "bc", "--demos", "set", "--steps", 2, "--out", "run")["steps"] == 2


def test_a_faulty_video_is_named_and_its_camera_can_be_left_out(monkeypatch):
    write_set(3)
    write_video(path := f"videos/{WRIST}/chunk-000/file-001.mp4", range(11, 15))
    assert f"{path} ends at 0.300 s, but a row needs the frame at 0.400 s" in refused("inspect", "set")
    made(path).write_bytes(made(path).read_bytes()[:500])
    assert f"{path} is damaged" in refused("inspect", "set")
    made(path).unlink()
    assert f"{path} is missing" in refused("inspect", "set")
    obs = offline_rl.load("set", columns={"obs": f"observation.state,{TOP}"})["obs"]
    assert list(obs["images"]) == ["top"] and numbers_of(obs["images"]["top"]) == list(range(16))
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[video]'" in refused("inspect", "set")
    assert_same(offline_rl.load("set", columns={"obs": "observation.state"})["obs"], STATE)


def test_a_copy_without_any_video_gives_its_states():
    write_set(2)
    shutil.rmtree("set/videos")
    with pytest.warns(OfflineRLWarning, match="without its videos"):
        assert_same(offline_rl.load("set")["obs"], STATE)
    assert "is missing" in refused("inspect", "set", "--map", f"obs={TOP}")


def test_images_inside_the_table_are_observed_under_any_name():
    def png(number):
        Image.new("RGB", (64, 64), (10 * number,) * 3).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": "frame.png"}

    write_set(2, ["wrist_image"], "image", wrist_image=[png(number) for number in range(16)])
    obs = offline_rl.load("set")["obs"]
    assert set(obs) == {"state", "wrist_image"} and numbers_of(obs["wrist_image"]) == list(range(16))


@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_run_on_the_states_alone_goes_on_where_there_are_cameras():
    write_set(2)
    shutil.move("set/videos", "elsewhere")
    first = offline_rl.train("bc", demos="set", steps=2, out="run")
    shutil.move("elsewhere", "set/videos")
    resumed = offline_rl.train("bc", steps=4, out="run", resume=True)
    assert resumed.checkpoints()[-1] == 4
    assert offline_rl.train("bc", demos="set", init=first, steps=2, out="next").spaces == first.spaces
