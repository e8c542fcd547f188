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
from offline_rl import DataError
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


def describe(folder="set", **changes):
    info = Path(folder, "meta/info.json")
    info.write_text(json.dumps(json.loads(info.read_text()) | changes))


def write_named(folder, names, order, cameras=(), **stated):
    """The same steps every time, with their entries in `order`."""
    write_set(2, cameras, **{"observation.state": list(STATE[:, order]), "action": list(-STATE[:, order])})
    features = json.loads(made("meta/info.json").read_text())["features"]
    vector = {"dtype": "float32", "shape": [2], "names": names}
    describe(features=features | {"observation.state": vector, "action": vector}, **stated)
    return shutil.move("set", folder)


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


def test_a_copy_without_any_video_gives_its_states_when_asked():
    write_set(2)
    shutil.rmtree("set/videos")
    assert "without its videos" in refused("inspect", "set")
    assert_same(offline_rl.load("set", columns={"obs": "observation.state"})["obs"], STATE)
    assert "is missing" in refused("inspect", "set", "--map", f"obs={TOP}")


def test_images_inside_the_table_are_observed_under_any_name():
    def png(number):
        Image.new("RGB", (64, 64), (10 * number,) * 3).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": "frame.png"}

    write_set(2, ["wrist_image"], "image", wrist_image=[png(number) for number in range(16)])
    obs = offline_rl.load("set")["obs"]
    assert set(obs) == {"state", "wrist_image"} and numbers_of(obs["wrist_image"]) == list(range(16))


def test_a_run_on_the_states_alone_goes_on_where_there_are_cameras():
    write_set(2)
    info = made("meta/info.json").read_text()
    describe(features={})
    first = offline_rl.train("bc", demos="set", steps=2, out="run")
    made("meta/info.json").write_text(info)
    resumed = offline_rl.train("bc", steps=4, out="run", resume=True)
    assert resumed.checkpoints()[-1] == 4
    assert offline_rl.train("bc", demos="set", init=first, steps=2, out="next").spaces == first.spaces


@pytest.mark.parametrize("names", [["lift", "pan"], {"motors": ["lift", "pan"]}, {"pan": 1, "lift": 0}])
@pytest.mark.parametrize(
    "chosen", [None, "observation.state", f"observation.state,{TOP}", "observation.state,timestamp"]
)
def test_joints_are_joined_by_name(names, chosen):
    paths = [write_named("a", ["pan", "lift"], [0, 1], [TOP]), write_named("b", names, [1, 0], [TOP])]
    options = {"columns": {"obs": chosen}} if chosen else {}
    for path in paths:
        offline_rl.convert(path, f"{path}.parquet", **options)
    offline_rl.merge([offline_rl.stream(path, **options) for path in paths], "both.jsonl")
    for both in (offline_rl.load(paths, **options), *map(offline_rl.load, (["a.parquet", "b.parquet"], "both.jsonl"))):
        state = both["obs"]["state"] if isinstance(both["obs"], dict) else both["obs"][:, :2]
        assert_same((state, both["actions"]), (np.tile(STATE, (2, 1)), np.tile(-STATE, (2, 1))))
        assert both.names.actions == ("pan", "lift")


def test_other_joints_are_refused():
    paths = [write_named("a", ["pan", "lift"], [0, 1], [TOP]), write_named("b", ["pan", "grip"], [0, 1], [TOP])]
    with pytest.raises(DataError, match="pan, grip here, but pan, lift"):
        offline_rl.load(paths)
    assert offline_rl.load(paths, assume="as-is").steps == 32


@pytest.mark.parametrize("cameras", [(), (TOP,)])
def test_a_policy_from_named_joints_takes_plain_observations(cameras):
    path = write_named("a", ["pan", "lift"], [0, 1], cameras)
    policy = offline_rl.load_policy(offline_rl.train("bc", demos=path, steps=1, out="run"))
    frame = np.zeros((64, 64, 3), np.uint8)
    assert policy({"state": STATE[0], "images": {"top": frame}} if cameras else STATE[0]).shape == (2,)


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "hdf5"])
def test_rates_must_agree_also_after_converting(suffix):
    paths = [write_named("a", None, [0, 1]), write_named("b", None, [0, 1], fps=5)]
    copies = [offline_rl.convert(path, f"{path}.{suffix}")["path"] for path in paths]
    for sources in (paths, copies, [offline_rl.load(path) for path in paths]):
        with pytest.raises(DataError, match=r"5 steps a second \(fps\), and other data has 10.*--every 0.2s"):
            offline_rl.merge(sources, "all.parquet")
    assert offline_rl.inspect(paths, time="timestamp", every="0.2s")["rate"] == 5
    assert offline_rl.inspect(paths, assume="as-is")["rate"] is None
    assert offline_rl.validate(copies[0])["valid"]


def test_tasks_keep_their_text():
    for folder, task in (("a", "open"), ("b", "close")):
        write_set(2, (), task_index=0)
        if folder == "a":
            made("meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}))
        else:
            pd.DataFrame({"task_index": [0]}, [task]).to_parquet(made("meta/tasks.parquet"))
        shutil.move("set", folder)
    both = offline_rl.load(["a", "b"])
    assert both["task"].tolist() == ["open"] * 16 + ["close"] * 16 and "task_index" not in both


def test_stated_counts_are_held_to():
    write_set(2, ())
    describe(total_episodes=3, total_frames=17)
    assert "lists 17 rows, but its tables hold 16" in refused("inspect", "set")
    lines = (json.dumps({"episode_index": i, "length": length}) for i, length in enumerate([4, 8, 5]))
    made("meta/episodes.jsonl").write_text("\n".join(lines))
    assert "lists 8 rows for episode 1, but its tables hold 7" in refused("inspect", "set")
    describe(total_episodes=5)
    assert offline_rl.validate("set")["counts"] == {"stated counts": 1}
    assert offline_rl.load("set", assume="as-is").steps == 16
    made("data/chunk-000/file-000.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "file-000.parquet: it is a Git LFS pointer" in refused("inspect", "set")


@pytest.mark.parametrize("version", [2, 3])
def test_a_frame_for_each_row_outweighs_the_clock(version):
    write_set(version, [TOP], timestamp=np.concatenate([np.arange(length) for length in LENGTHS]) / 7)
    assert numbers_of(offline_rl.load("set")["obs"]["images"]["top"]) == list(range(16))


@pytest.mark.parametrize(("use_log", "middle"), [(True, 2000 * 4 ** (2048 / 4095) - 1000), (False, 4000.7)])
def test_depth_is_read_in_millimetres(use_log, middle):
    if "libx265" not in av.codecs_available:
        pytest.skip("PyAV cannot write HEVC here")
    write_set(2, [TOP])
    for i, length in enumerate(LENGTHS):
        with av.open(made(f"videos/chunk-000/{TOP}/episode_{i:06d}.mp4"), "w") as container:
            options = {"x265-params": "lossless=1:log-level=none"}
            stream = container.add_stream("libx265", FPS, options, width=40, height=32, pix_fmt="gray12le")
            for code in [0, 2048, 4095, 1, 1, 1, 1][:length]:
                frame = av.VideoFrame.from_ndarray(np.full((32, 40), code, np.uint16), "gray12le")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    info = {
        "is_depth_map": True,
        "video.depth_min": 1,
        "video.depth_max": 7,
        "video.shift": 1,
        "video.use_log": use_log,
    }
    describe(features={TOP: {"dtype": "video", "shape": [32, 40, 1], "info": info}})
    depth = offline_rl.load("set")["obs"]["images"]["top"]
    assert depth.shape == (16, 32, 40, 1)
    np.testing.assert_allclose(depth[:3, -1, -1, 0], [1000, middle, 7000], rtol=1e-4)
