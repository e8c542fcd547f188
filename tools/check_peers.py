"""Have other libraries open what we write, each in an environment of its own: `make peers`.

LeRobot brings a PyTorch of its own, so it is not installed here. `--lerobot PYTHON` names an interpreter that has it.
"""

import argparse
import dataclasses
import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
from peers import peer_python

import offline_rl
from offline_rl.data.formats import Names

# Each prints the number of steps, and the sums of rewards and observations, that it finds in `path`.
RLLIB = """
from ray.rllib.offline import JsonReader
from ray.rllib.policy.sample_batch import concat_samples
batch = concat_samples(list(JsonReader(path).read_all_files()))
found = batch.count, batch["rewards"].sum(), batch["obs"].sum()
"""
MINARI = """
import os
os.environ["MINARI_DATASETS_PATH"] = os.path.dirname(path)
import minari
dataset = minari.load_dataset(os.path.basename(path))
dataset.recover_environment().reset()
found = dataset.total_steps, sum(e.rewards.sum() for e in dataset), sum(e.observations[:-1].sum() for e in dataset)
"""
PANDAS = """
import numpy, pandas
if path.endswith("csv"):
    frame = pandas.read_csv(path)
    frame["obs"] = frame.filter(regex="^obs_").sum(axis=1)
elif path.endswith("parquet"):
    frame = pandas.read_parquet(path)
else:
    frame = pandas.read_json(path, lines=True).explode(["obs", "rewards"])
found = len(frame), frame["rewards"].sum(), numpy.sum(frame["obs"].tolist())
"""
HUGGING_FACE = """
import os
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.path.join(os.path.dirname(path), "cache"))
import datasets, numpy
table = (datasets.Dataset.from_parquet if path.endswith("parquet") else datasets.Dataset.from_json)(path)[:]
rewards = numpy.hstack(table["rewards"])
found = len(rewards), rewards.sum(), numpy.vstack(table["obs"]).sum()
"""
LEROBOT = """
import os
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.path.join(os.path.dirname(path), "cache"))
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset("local/arm", path, delta_timestamps={"action": [0, 1 / 30]}, video_backend="pyav")
rows, statistics = [dataset[i] for i in range(len(dataset))], dataset.meta.stats
for number, row in enumerate(rows):
    assert row["task"] == ("pick", "place")[row["episode_index"] % 2] and row["action"].shape == (2, 3)
    assert row["intervention"] == (number % 4 == 0) and row["action_is_pad"][1] == row["next.done"]
    for camera in ("top", "wrist"):
        assert abs(row[f"observation.images.{camera}"].mean() * 255 - 8 * number) < 3
    assert (row["observation.images.depth"] == 100 * number).all()
assert dataset.meta.names["action"] == ["pan", "lift", "grip"] and dataset.meta.robot_type == "arm"
assert abs(statistics["observation.images.top"]["mean"][0, 0, 0] * 255 - 116) < 1
found = len(rows), sum(row["next.reward"] for row in rows), statistics["observation.state"]["mean"].sum() * len(rows)
"""
CHECKS = {
    "rllib": (RLLIB, ["demos.jsonl"]),
    "minari": (MINARI, ["demos-v0"]),
    "pandas": (PANDAS, ["demos.parquet", "demos.csv", "demos.jsonl", "demos.jsonl.gz"]),
    "datasets": (HUGGING_FACE, ["demos.parquet", "demos.jsonl", "demos.jsonl.gz"]),
}


def agrees(peer, python, script, path, expected):
    program = f"import sys; path = sys.argv[1]\n{script}\nprint([float(x) for x in found])"
    done = subprocess.run([python, "-c", program, path], capture_output=True, text=True)
    found = [] if done.returncode else json.loads(done.stdout.splitlines()[-1])
    is_same = bool(found) and all(abs(a - b) < 1e-3 for a, b in zip(found, expected))
    print(f"{peer:<10}{path.name:<18}{'ok' if is_same else f'FAILED {found} {done.stderr[-600:]}'}", flush=True)
    return is_same


def lerobot_agrees(python):
    """On three episodes with a lossy video, a lossless one, depths, two tasks and takeovers."""
    steps, (state, actions) = np.arange(30), np.random.default_rng(0).random((2, 30, 3), np.float32)
    shapes = {"top": (96, 128, 3), "wrist": (32, 32, 3)}
    images = {name: np.uint8(8 * steps[:, None, None, None] + np.zeros(shape)) for name, shape in shapes.items()}
    images["depth"] = np.float32(100 * steps[:, None, None, None] + np.zeros((24, 32, 1)))
    columns = {"obs": {"state": state, "images": images}, "actions": actions, "rewards": state[:, 0]}
    columns |= {"truncateds": steps % 10 == 9, "intervened": steps % 4 == 0}
    columns |= {"task": np.array(["pick", "place"], object)[steps // 10 % 2], "contacts": np.ones((30, 2, 2))}
    dataset = offline_rl.Dataset.from_arrays(columns, metadata={"robot_type": "arm", "depth_in_millimetres": True})
    dataset.header = dataclasses.replace(dataset.header, names=Names(actions=("pan", "lift", "grip")), rate=30)
    with tempfile.TemporaryDirectory() as folder:
        offline_rl.convert(dataset, path := Path(folder, "arm"), file_format="lerobot")
        return agrees("lerobot", python, LEROBOT, path, [30, state[:, 0].sum(), state.sum()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lerobot", metavar="PYTHON", help="Check only LeRobot's loader, in this interpreter.")
    if python := parser.parse_args().lerobot:
        return int(not lerobot_agrees(python))
    warnings.simplefilter("ignore", offline_rl.OfflineRLWarning)
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.parquet")
        offline_rl.record("CartPole-v1", "expert", noise=0.8, episodes=5, out=source)
        dataset = offline_rl.load(source)
        expected = [dataset.steps, dataset["rewards"].sum(), dataset["obs"].sum()]
        for peer, (script, names) in CHECKS.items():
            for name in names:
                path = Path(folder, name)
                offline_rl.convert(source, path, file_format="minari" if peer == "minari" else None, overwrite=True)
                failures += not agrees(peer, peer_python(peer), script, path, expected)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
