"""`improve` on benchmarks that others made, scored afterwards in their simulators. Finished rows are kept.

FOLDER holds a module for each: `industrial.py`, `neorl.py`, `sepsis.py` and `tank.py`. They make or name the logs, and
score a policy as the benchmark's authors do.
"""

import argparse
import functools
import importlib
import json
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from plant import converted, simulated

import offline_rl

INDUSTRIAL = [
    ("bad", 0.4),
    ("mediocre", 0.4),
    ("optimized", 0.4),
    ("mediocre", 0),
    ("optimized", 0),
    ("optimized", 0.2),
]


def industrial(controller, exploration, out):
    plant, path = importlib.import_module("industrial"), out / f"{controller}-{exploration}.csv"
    if not path.exists():
        plant.logs(controller, exploration).to_csv(path, index=False)
    logs = offline_rl.stream(path, columns={"obs": plant.SENSORS, "actions": plant.CONTROLS})
    return logs, 0.97, lambda policy: plant.score(policy, 50)


def neorl(task, episodes, out):
    tasks = importlib.import_module("neorl")
    return tasks.LOGS[task], 0.99, lambda policy: tasks.score(policy, task, episodes)


def tank(out):
    path = out / "tank.parquet"
    plant = importlib.import_module("tank")
    return path if path.exists() else converted(plant, out), 0.99, simulated


def sepsis(out):
    hospital = importlib.import_module("sepsis")
    logs = offline_rl.Dataset.from_pandas(hospital.logs(20_000, 0), columns={"eps_id": "patient"})
    return logs, 1.0, lambda policy: hospital.true_value(policy.predict(np.arange(hospital.STATES)))


ROWS = {
    **{f"{name}-{share}": functools.partial(industrial, name, share) for name, share in INDUSTRIAL},
    "DMSD": functools.partial(neorl, "DMSD", 100),
    "SafetyHalfCheetah": functools.partial(neorl, "SafetyHalfCheetah", 10),
    "tank": tank,
    "sepsis": sepsis,
}


def measure(name, seed, out):
    if not (path := out / f"{name}-seed-{seed}.json").exists():
        logs, gamma, score = ROWS[name](out)
        started, run = time.process_time(), out / f"{name}-seed-{seed}"
        found = offline_rl.improve(logs, run, gamma=gamma, seed=seed, device="cpu", overwrite=True)
        seconds = time.process_time() - started
        path.write_text(json.dumps(found | {"seconds": seconds, "score": score(offline_rl.load_policy(run))}))
    return json.loads(path.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/improving"))
    parser.add_argument("--only", default="", help="run only the rows whose name matches this pattern")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.folder))
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for seed in arguments.seeds:
        for name in filter(re.compile(arguments.only).search, ROWS):
            found = measure(name, seed, arguments.out)
            print(
                "{}, seed {}: {score:.4g}; {verdict}, {chosen}; {seconds:.0f} s".format(name, seed, **found), flush=True
            )
