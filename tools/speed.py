"""Time the same work here and in each peer, taking turns, in float32 on one thread: `make bench`."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from peers import ROOT, peer_python
from speed_jobs import OFFLINE_UPDATES, TD3_STEPS

import offline_rl

# Work: our job, the peer's, and the 256 x 256 x 256 products that the work cannot do without.
ROWS = {
    "PPO, CartPole, SB3's defaults": ("ours ppo", "sb3 ppo", 0),
    "The same with --compile": ("ours ppo compile", "sb3 ppo", 0),
    "TD3, Pendulum, 256x256": ("ours td3", "sb3 td3", 11.5 * TD3_STEPS),
    "BC updates, 256x256": ("ours bc", "d3rlpy bc", 3 * OFFLINE_UPDATES),
    "TD3+BC updates, 256x256": ("ours td3bc", "d3rlpy td3bc", 11.5 * OFFLINE_UPDATES),
    "TD3 until Pendulum reaches -175": ("ours solve td3", "sb3 solve td3", 0),
    "PPO until CartPole reaches 475": ("ours solve ppo", "sb3 solve ppo", 0),
    "Read JSON Lines": ("ours read data.jsonl", "rllib read data.jsonl", 0),
    "Write JSON Lines": ("ours write data.jsonl", "rllib write data.jsonl", 0),
    "Read Parquet": ("ours read data.parquet", "pyarrow read data.parquet", 0),
    "Write Parquet": ("ours write data.parquet", "pyarrow write data.parquet", 0),
    "Convert a plant's export, against reading a tidy copy": ("ours convert export.csv", "pandas read tidy.csv", 0),
    "Draw batches of 256": ("ours draw", "rllib draw", 0),
    "PPO collection, 2 workers, 1 ms a step": ("ours collect 2", "ours collect 0", 0),
}
GPU_ROWS = {
    f"{job} on {flags}, against the CPU": (f"ours {job} {flags}", f"ours {job}", 0)
    for job in ("ppo", "td3", "bc")
    for flags in ("cuda", "cuda,compile")
}


def make_data(folder, episodes=400, length=256):
    """Hopper's shapes: 11 numbers per observation, and 3 per action."""
    rng, t = np.random.default_rng(0), np.tile(np.arange(length), episodes)
    states = rng.normal(size=(episodes, length + 1, 11)).astype(np.float32)
    columns = {"obs": states[:, :-1].reshape(-1, 11), "new_obs": states[:, 1:].reshape(-1, 11)}
    columns |= {
        "actions": rng.uniform(-1, 1, (len(t), 3)).astype(np.float32),
        "rewards": rng.random(len(t), np.float32),
    }
    columns |= {"terminateds": t == length - 1, "truncateds": t < 0, "eps_id": np.arange(len(t)) // length, "t": t}
    dataset = offline_rl.Dataset.from_arrays(columns)
    with warnings.catch_warnings(action="ignore"):
        for name in ("data.jsonl", "data.parquet", "data.npz"):
            dataset.save(folder / name)


def make_export(folder, rows=1_000_000):
    """Minutes as a historian writes them: a title, units, decimal commas, outages, repeats, and words for faults."""
    rng, names = np.random.default_rng(0), ["TI-1", "TI-2", "TI-3", "TI-4", "FV-1", "FV-2"]
    minutes = np.arange(rows) + 100 * (np.arange(rows) // 3900)
    tidy = pd.DataFrame(rng.normal(50, 10, (rows, len(names))).round(2), columns=names)
    tidy.insert(0, "Time", pd.Timestamp("2026-03-02") + pd.to_timedelta(minutes, "min"))
    tidy["Mode"] = rng.choice(["AUTO", "MAN"], rows)
    tidy.to_csv(folder / "tidy.csv", index=False)
    for name in names:
        tidy.loc[rng.random(rows) < 1 / 6000, name] = np.nan
    untidy = tidy.loc[np.sort(np.append(tidy.index, tidy.index[::2500]))]
    text = untidy.to_csv(sep=";", decimal=",", na_rep="Bad", date_format="%d.%m.%Y %H:%M:%S", index=False)
    header, _, body = text.partition("\n")
    text = f"Historian export;Unit 3\n\n{header}\n;°C;°C;°C;°C;%;%;\n{body}"
    (folder / "export.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")


def run(job, seed, folder):
    library, name, *arguments = job.split()
    python = sys.executable if library in ("ours", "pyarrow", "pandas") else peer_python(library)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    command = [python, ROOT / "tools/speed_jobs.py", library, name, str(seed), *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | threads, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def median(results, key):
    values = [result[key] for result in results if key in result]
    return f"{statistics.median(values):.3g}" if any(values) else ""


def main(only, repeats, gpu):
    print("| Work | Peer | Ratio (range) | Our seconds | Peer's | Our start-up | Peer's | Compiling | Of the limit |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as name:
        make_data(folder := Path(name))
        for work, (our_job, their_job, products) in (GPU_ROWS if gpu else ROWS).items():
            if not re.search(only, work):
                continue
            if "export.csv" in our_job:
                make_export(folder)
            ours, theirs = zip(*((run(our_job, seed, folder), run(their_job, seed, folder)) for seed in range(repeats)))
            ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs)]
            seconds = [statistics.median(result["seconds"] for result in results) for results in (ours, theirs)]
            share = f"{products * run('ours products', 0, folder)['seconds'] / seconds[0]:.0%}" if products else ""
            cells = [
                work,
                their_job.split()[0],
                f"{seconds[1] / seconds[0]:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            ]
            cells += [median(results, key) for key in ("seconds", "start_up") for results in (ours, theirs)]
            print("| " + " | ".join([*cells, median(ours, "compile"), share]) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the rows whose name matches this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gpu", action="store_true", help="compare the GPU with the CPU instead")
    main(**vars(parser.parse_args()))
