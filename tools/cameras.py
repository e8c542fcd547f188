"""What two 480x640 cameras cost with default options: an update, the peak memory of each command, and a policy's step.

Each job has a process of its own and one thread. Times are CPU time. Name jobs to run only those.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LARGE, SMALL = (480, 640), (96, 128)
CAMERAS = ("observation.images.top", "observation.images.wrist")
FPS, JOINTS, UPDATES, POLICY_STEPS = 30, 6, 60, 100
LONG_EPISODE, TRAINING_EPISODES = [400], [100, 100, 100]
COMMANDS = {"inspect": "inspect long", "validate": "validate long", "convert": "convert long long.parquet"}
JOBS = ("bc", "flow", *COMMANDS)


def write_video(path, size, count):
    """A square that moves over a textured background."""
    import av

    height, width = size
    background = np.random.default_rng(0).integers(200, size=(24, 32, 3), dtype=np.uint8)
    background = background.repeat(height // 24, 0).repeat(width // 32, 1)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", FPS, {"preset": "ultrafast", "g": "2"}, height=height, width=width)
        for step in range(count):
            frame, left = background.copy(), step * 3 % (width - width // 8)
            frame[height // 3 : height // 2, left : left + width // 8] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def write_lerobot(root, size, lengths):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for folder in ("meta", "data", *(f"videos/{camera}" for camera in CAMERAS)):
        (root / folder).mkdir(parents=True)
    write_video(video := root.with_suffix(".mp4"), size, max(lengths))
    for episode, length in enumerate(lengths):
        path = np.random.default_rng(episode).normal(size=(length + 1, JOINTS)).cumsum(0).astype(np.float32)
        steps = np.arange(length)
        columns = {"observation.state": list(path[:-1]), "action": list(path[1:]), "timestamp": steps / FPS}
        columns |= {"frame_index": steps, "episode_index": np.full(length, episode)}
        pq.write_table(pa.table(columns), root / f"data/{episode}.parquet")
        for camera in CAMERAS:
            shutil.copy(video, root / f"videos/{camera}/{episode}.mp4")
    info = {"codebase_version": "v2.1", "fps": FPS, "video_path": "videos/{video_key}/{episode_index}.mp4"}
    info["features"] = {camera: {"dtype": "video", "shape": [*size, 3]} for camera in CAMERAS}
    (root / "meta/info.json").write_text(json.dumps(info))


def train(algorithm, demos):
    import offline_rl

    marks = []
    options, out = {"report_interval": UPDATES // 2}, f"{algorithm}-{demos}"
    offline_rl.train(
        algorithm,
        demos=demos,
        steps=UPDATES,
        out=out,
        options=options,
        progress=lambda _: marks.append(time.process_time()),
    )
    return {"update_ms": 1000 * statistics.median(np.diff(marks))}


def act(run):
    import offline_rl

    policy, rng, times = offline_rl.load_policy(run), np.random.default_rng(0), []
    for _ in range(POLICY_STEPS):
        images = {name.rpartition(".")[2]: rng.integers(256, size=(*LARGE, 3), dtype=np.uint8) for name in CAMERAS}
        obs, started = {"images": images, "state": np.zeros(JOINTS, np.float32)}, time.process_time()
        policy(obs)
        times.append(1000 * (time.process_time() - started))
    return {"first_ms": times[0], "median_ms": statistics.median(times), "worst_ms": max(times)}


def measured(label, *arguments):
    """What a process prints as JSON, and the resources that it took."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=environment) as process:
        printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    result = json.loads(printed) if "--job" in arguments else {}
    result |= {"peak_mb": usage.ru_maxrss * 1024 / 1e6, "seconds": usage.ru_utime + usage.ru_stime}
    print(f"{label:<24}" + "  ".join(f"{name} {value:.1f}" for name, value in result.items()), flush=True)
    return result


def main(jobs):
    script = str(Path(__file__).resolve())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if algorithms := [job for job in jobs if job not in COMMANDS]:
            write_lerobot(Path("large"), LARGE, TRAINING_EPISODES)
            write_lerobot(Path("small"), SMALL, TRAINING_EPISODES)
        for name in algorithms:
            small, large = (
                measured(f"train {name}, {x}", script, "--job", "train", name, x) for x in ("small", "large")
            )
            print(f"{'':<24}an update takes {large['update_ms'] / small['update_ms']:.2f} times as long")
            measured(f"act with {name}, large", script, "--job", "act", f"{name}-large")
        if commands := [job for job in jobs if job in COMMANDS]:
            write_lerobot(Path("long"), LARGE, LONG_EPISODE)
        for name in commands:
            measured(f"{name}, 13 seconds", "-m", "offline_rl", *COMMANDS[name].split(), "--json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        print(json.dumps({"train": train, "act": act}[given.job[0]](*given.job[1:])))
    else:
        main(given.jobs)
