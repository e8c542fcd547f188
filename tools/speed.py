"""Time the same work here and in each peer, taking turns, in float32 on one thread: `make bench`."""

import argparse
import compileall
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from peers import ROOT, peer_python
from speed_jobs import OFFLINE_UPDATES, TD3_STEPS

import offline_rl

# Work: our job, the peers', and the 256 x 256 x 256 products that the work needs.
ROWS = {
    "PPO, CartPole, SB3's defaults": ("ours ppo", ["sb3 ppo", "sbx ppo"], 0),
    "The same for 100,000 steps": ("ours long_ppo", ["sb3 long_ppo"], 0),
    "The same with --compile": ("ours ppo compile", ["sb3 ppo"], 0),
    "PPO with a hook that keeps state": ("ours ppo Stateful", ["ours ppo"], 0),
    "PPO with a traceable hook": ("ours ppo Traceable", ["ours ppo"], 0),
    "PPO with a traceable encoder": ("ours ppo Encoder", ["ours ppo"], 0),
    "Recurrent PPO": ("ours recurrent_ppo", ["sb3-contrib recurrent_ppo"], 0),
    "TD3, Pendulum, 256x256": ("ours td3", ["sb3 td3", "sbx td3"], 11.5 * TD3_STEPS),
    "TD3 in bfloat16, against float32": ("ours td3 bfloat16", ["ours td3"], 0),
    "SAC, Pendulum, 256x256": ("ours sac", ["sb3 sac", "sbx sac"], 0),
    "DQN, CartPole, 64x64": ("ours dqn", ["sb3 dqn", "sbx dqn"], 0),
    "flow updates, against a plain torch loop": ("ours flow", ["ours flow loop"], 0),
    "BC updates, 256x256": ("ours bc", ["d3rlpy bc"], 3 * OFFLINE_UPDATES),
    "TD3+BC updates, 256x256": ("ours td3bc", ["d3rlpy td3bc"], 11.5 * OFFLINE_UPDATES),
    "Read JSON Lines": ("ours read data.jsonl", ["rllib read data.jsonl"], 0),
    "Write JSON Lines": ("ours write data.jsonl", ["rllib write data.jsonl"], 0),
    "Read Parquet": ("ours read data.parquet", ["pyarrow read data.parquet"], 0),
    "Convert a plant's export, against reading a tidy copy": ("ours convert export.csv", ["pandas read tidy.csv"], 0),
    "PPO collection, 2 workers, 1 ms a step": ("ours collect 2", ["ours collect 0"], 0),
}
GPU_ROWS = {
    f"{job} on {flags}, against the CPU": (f"ours {job} {flags}", [f"ours {job}"], 0)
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


@functools.cache
def run(job, seed, folder):
    library, name, *arguments = job.split()
    python = sys.executable if library in ("ours", "pyarrow", "pandas") else peer_python(library)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    command = [python, ROOT / "tools/speed_jobs.py", library, name, str(seed), *arguments]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | threads, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - started}


def median(results, key):
    return statistics.median(result.get(key, 0) for result in results)


def main(only, repeats, gpu):
    compileall.compile_dir(Path(offline_rl.__file__).parent, quiet=1)  # as pip has done for the peers
    print("| Work | Peer | Whole command | Steady (range) | Our seconds | Peer's | Of the limit |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        make_data(folder := Path(name))
        for work, (our_job, their_jobs, products) in (GPU_ROWS if gpu else ROWS).items():
            if not re.search(only, work):
                continue
            if "export.csv" in our_job:
                make_export(folder)
            turns = [[run(job, seed, folder) for job in (our_job, *their_jobs)] for seed in range(repeats)]
            ours, *peers = zip(*turns)
            limit = products and products * run("ours products", 0, folder)["seconds"]
            for job, theirs in zip(their_jobs, peers):
                whole, steady = (median(theirs, key) / median(ours, key) for key in ("whole", "seconds"))
                ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs)]
                cells = [work, job.split()[0], f"{whole:.2f}x"]
                cells.append(f"{steady:.2f}x" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (repeats > 1))
                cells += [f"{median(x, 'whole'):.3g} / {median(x, 'seconds'):.3g}" for x in (ours, theirs)]
                print("| " + " | ".join([*cells, f"{limit / median(ours, 'seconds'):.0%}" if limit else ""]) + " |")
                sys.stdout.flush()
        if re.search(only, "latency") and not gpu:
            times = run("ours act", 0, folder)
            print(
                "\nflow's steps, in ms:",
                {key: round(1e3 * times[key], 2) for key in ("first two", "planning", "worst")},
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the rows whose name matches this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gpu", action="store_true", help="compare the GPU with the CPU instead")
    main(**vars(parser.parse_args()))
