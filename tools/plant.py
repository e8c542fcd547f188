"""From a simulated plant's export to ONNX by the three commands, and that file's score in the simulator.

FOLDER holds `tank.py`, which has `export(path)`, `controller(obs)`, `SENSORS`, `VALVES` and `REWARD`, and registers
`Tank-v0`.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from offline_rl.acting.evaluation import score
from offline_rl.acting.vector_env import make_vector_env

EPISODES = 100


def plant_in(folder):
    sys.path.insert(0, str(folder))
    return importlib.import_module("tank")


def command(*arguments):
    subprocess.run([sys.executable, "-m", "offline_rl", *map(str, arguments)], check=True, stdout=sys.stderr)


def converted(plant, folder):
    plant.export(folder / "historian.csv")
    columns = ["--map", f"obs={','.join(plant.SENSORS)}", "--map", f"actions={','.join(plant.VALVES)}"]
    cleaning = ["--time", "Time", "--missing", "cut", "--reward", plant.REWARD]
    command("convert", folder / "historian.csv", folder / "tank.parquet", *columns, *cleaning)
    return folder / "tank.parquet"


def simulated(policy):
    return score(make_vector_env("Tank-v0"), policy, range(EPISODES)).return_mean


def exported(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda obs: session.run(None, {"obs": obs[None]})[0][0]


def main(plant, folder):
    logs, returns = converted(plant, folder), []
    print(f"The controller: {simulated(plant.controller):.1f}", flush=True)
    for seed in range(3):
        run, started = folder / f"seed-{seed}", time.perf_counter()
        command("train", "td3bc", "--demos", logs, "--steps", 10_000, "--seed", seed, "--out", run)
        command("export", run, "--out", run / "policy.onnx")
        seconds = time.perf_counter() - started
        returns.append(simulated(exported(run / "policy.onnx")))
        print(f"Seed {seed}: {returns[-1]:.1f}, trained and exported in {seconds:.0f} s", flush=True)
    print(f"Mean: {np.mean(returns):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, help="An empty folder in which to keep the data and the runs.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(plant_in(arguments.folder), arguments.out or Path(temporary))
