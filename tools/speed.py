"""Time the same work here and in each peer, taking turns, in float32 on one core: `make bench`."""

import argparse
import compileall
import functools
import json
import math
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
from speed_jobs import OFFLINE_UPDATES, SAC_UPDATES, SOLVED, TD3_UPDATES

import offline_rl

# Work: our job, the peers', and the 256 x 256 x 256 products that the work needs.
MAIN_ROWS = {
    "PPO, CartPole, 100,000 steps with SB3's defaults": ("ours long_ppo", ["sb3 long_ppo"], 0),
    "PPO in CartPole's own vector environment, 256 copies": ("ours vector_ppo", ["sb3 vector_ppo"], 0),
    "PPO with a traceable encoder, tanh": ("ours ppo Encoder", ["ours ppo"], 0),
    "PPO with a traceable encoder, GELU": ("ours ppo GeluEncoder", ["ours ppo"], 0),
    "PPO with a traceable encoder, LayerNorm and SiLU": ("ours ppo NormalizedEncoder", ["ours ppo"], 0),
    "PPO with a traceable encoder, convolution": ("ours ppo ConvolutionalEncoder", ["ours ppo"], 0),
    "TD3, Pendulum, 256x256": ("ours td3", ["sb3 td3", "sbx td3"], 11.5 * TD3_UPDATES),
    "SAC, Pendulum, 256x256": ("ours sac", ["sb3 sac", "sbx sac"], 16 * SAC_UPDATES),
    "Load a timed export, against a tidy copy": ("ours read_export export.csv", ["pandas read tidy.csv"], 0),
    "Load 3,000 CSV columns, against 300": ("ours read wide-3000.csv", ["ours read wide-300.csv"], 0),
    "Read JSON Lines": ("ours read data.jsonl", ["rllib read data.jsonl"], 0),
}
FURTHER_ROWS = {
    "PPO with --compile": ("ours ppo compile", ["ours ppo"], 0),
    "PPO with a hook that keeps state": ("ours ppo Stateful", ["ours ppo"], 0),
    "PPO with a traceable hook": ("ours ppo Traceable", ["ours ppo"], 0),
    "Recurrent PPO": ("ours recurrent_ppo", ["sb3-contrib recurrent_ppo"], 0),
    "PPO collection, 2 workers against none, 1 ms a step": ("ours collect 2", ["ours collect 0"], 0),
    "DQN, CartPole, 64x64": ("ours dqn", ["sb3 dqn"], 0),
    "flow updates, against a plain torch loop": ("ours flow", ["ours flow loop"], 0),
    "BC updates, 256x256": ("ours bc", ["d3rlpy bc"], 3 * OFFLINE_UPDATES),
    "TD3+BC updates, 256x256": ("ours td3bc", ["d3rlpy td3bc"], 11.5 * OFFLINE_UPDATES),
    "Write JSON Lines": ("ours write data.jsonl", ["rllib write data.jsonl"], 0),
    "Read Parquet": ("ours read data.parquet", ["pyarrow read data.parquet"], 0),
}
GPU_ROWS = {
    **{
        f"{job} on {flags}, against the CPU": (f"ours {job} {flags}", [f"ours {job}"], 0)
        for job in ("ppo", "td3", "bc")
        for flags in ("cuda", "cuda,compile")
    },
    "ppo in a torch vector environment on cuda, against the CPU": ("ours torch_ppo cuda", ["ours torch_ppo"], 0),
    "world on cuda, against the CPU": ("ours world cuda", ["ours world"], 0),
}
SOLVERS = {
    "PPO with our defaults": "ours solve",
    "PPO with our defaults, in CartPole's own vector environment of 64 copies": "ours solve 64",
    "SB3's PPO with RL Zoo's settings": "sb3 solve",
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


def make_export(folder, rows=300_000):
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


def make_wide(folder, rows=1000):
    rng = np.random.default_rng(0)
    for width in (300, 3000):
        table = pd.DataFrame(rng.normal(size=(rows, width)).round(2)).add_prefix("obs_")
        others = {"action": rng.integers(2, size=rows), "reward": rng.random(rows), "episode": np.arange(rows) // 100}
        table.join(pd.DataFrame(others)).to_csv(folder / f"wide-{width}.csv", index=False)


@functools.cache
def run(job, seed, folder):
    library, name, *arguments = job.split()
    python = sys.executable if library in ("ours", "pyarrow", "pandas") else peer_python(library)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    command = [python, ROOT / "tools/speed_jobs.py", library, name, str(seed), *arguments]
    started, time_of_day = time.perf_counter(), time.time()
    done = subprocess.run(command, cwd=folder, env=os.environ | threads, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - started}
    return result | {"reached": result.get("reached", math.inf) - time_of_day}


def median(results, key):
    return statistics.median(result.get(key, math.inf) for result in results)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print("\n| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|")


def print_ratios(rows, seeds, folder):
    print_header("Work", "Peer", "Whole command", "Steady (range)", "Our seconds", "Peer's seconds", "Of the limit")
    for work, (our_job, their_jobs, products) in rows.items():
        if "export.csv" in our_job:
            make_export(folder)
        if "wide-" in our_job:
            make_wide(folder)
        ours, *peers = zip(*([run(job, seed, folder) for job in (our_job, *their_jobs)] for seed in seeds))
        limit = products and products * run("ours products", 0, folder)["seconds"]
        for job, theirs in zip(their_jobs, peers):
            whole, steady = (median(theirs, key) / median(ours, key) for key in ("whole", "seconds"))
            ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs)]
            cells = [work, job.split()[0], f"{whole:#.3g}x"]
            cells.append(f"{steady:#.3g}x" + f" ({min(ratios):#.3g} to {max(ratios):#.3g})" * (len(seeds) > 1))
            cells += [f"{median(x, 'whole'):.3g} / {median(x, 'seconds'):.3g}" for x in (ours, theirs)]
            print_row(*cells, f"{limit / median(ours, 'seconds'):.0%}" if limit else "")


def print_solving(rows, seeds, folder):
    """A run that never reaches the return takes `inf` seconds."""
    print_header("Learner", f"Seconds to a return of {SOLVED} (range)", "Steps")
    turns = zip(*([run(job, seed, folder) for job in rows.values()] for seed in seeds))
    for learner, results in zip(rows, turns):
        seconds = [result["reached"] for result in results]
        spread = f" ({min(seconds):.3g} to {max(seconds):.3g})" * (len(seeds) > 1)
        print_row(learner, f"{median(results, 'reached'):.3g}{spread}", f"{median(results, 'steps'):,.0f}")


def print_latency(rows, seeds, folder):
    print_header("Policy", "First two steps, in ms", "A step that plans, in ms", "Slowest later step, in ms")
    for policy, job in rows.items():
        results = [run(job, seed, folder) for seed in seeds]
        print_row(policy, *(f"{1e3 * median(results, key):.3g}" for key in ("first two", "planning", "worst")))


TABLES = {
    "main": (print_ratios, MAIN_ROWS),
    "solving": (print_solving, SOLVERS),
    "further": (print_ratios, FURTHER_ROWS),
    "latency": (print_latency, {"flow, 11 inputs": "ours act"}),
}


def main(tables, only, repeats, gpu):
    compileall.compile_dir(Path(offline_rl.__file__).parent, quiet=1)  # as pip has done for the peers
    with tempfile.TemporaryDirectory() as name:
        make_data(folder := Path(name))
        for print_table, rows in [(print_ratios, GPU_ROWS)] if gpu else map(TABLES.get, tables):
            if chosen := {work: jobs for work, jobs in rows.items() if re.search(only, work)}:
                print_table(chosen, range(repeats), folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=[*TABLES], help="print only these tables")
    parser.add_argument("--only", default="", help="run only the rows whose name matches this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gpu", action="store_true", help="compare the GPU with the CPU instead")
    main(**vars(parser.parse_args()))
