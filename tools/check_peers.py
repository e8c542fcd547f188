"""Have other libraries open what we write, each in an environment of its own: `make peers`."""

import json
import subprocess
import tempfile
import warnings
from pathlib import Path

from peers import peer_python

import offline_rl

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
CHECKS = {
    "rllib": (RLLIB, ["demos.jsonl"]),
    "minari": (MINARI, ["demos-v0"]),
    "pandas": (PANDAS, ["demos.parquet", "demos.csv", "demos.jsonl", "demos.jsonl.gz"]),
    "datasets": (HUGGING_FACE, ["demos.parquet", "demos.jsonl", "demos.jsonl.gz"]),
}


def main():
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
                program = f"import sys; path = sys.argv[1]\n{script}\nprint([float(x) for x in found])"
                done = subprocess.run([peer_python(peer), "-c", program, path], capture_output=True, text=True)
                found = [] if done.returncode else json.loads(done.stdout.splitlines()[-1])
                agrees = bool(found) and all(abs(a - b) < 1e-3 for a, b in zip(found, expected))
                print(f"{peer:<10}{name:<18}{'ok' if agrees else f'FAILED {found} {done.stderr[-600:]}'}", flush=True)
                failures += not agrees
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
