"""Time and peak memory of each command on 1 and 10 million steps, and streamed against in-memory cloning."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CAP_BYTES = 1500 * 10**6
# Episodes drift apart through the file, so that a reader which mixed them badly would clone the last ones best.
MAKE = """
import sys
import numpy as np
from offline_rl import Dataset
from offline_rl.data.writing.saving import write

def chunks(steps, rng=np.random.default_rng(0)):
    weights = rng.normal(size=(11, 3))
    for start in range(0, steps, 100_000):
        states = (rng.normal(size=(200, 501, 11)) + 2 * start / steps).astype(np.float32)
        obs, t = states[:, :-1].reshape(-1, 11), np.tile(np.arange(500), 200)
        actions = (np.sin(0.3 * obs @ weights) + rng.normal(0, 0.5, (len(obs), 3))).astype(np.float32)
        yield Dataset.from_arrays(dict(
            obs=obs, actions=actions, rewards=rng.random(len(obs), np.float32), new_obs=states[:, 1:].reshape(-1, 11),
            terminateds=t < 0, truncateds=t == 499, eps_id=(start + np.arange(len(obs))) // 500, t=t,
        ))

write(chunks(int(sys.argv[1])), sys.argv[2], overwrite=True)
"""
COMMANDS = {
    "inspect": "inspect data.parquet",
    "validate": "validate data.parquet",
    "convert to JSON Lines": "convert data.parquet out.jsonl --overwrite",
    "inspect JSON Lines": "inspect out.jsonl",
    "merge with itself": "merge data.parquet data.parquet --out out.parquet --overwrite",
    "filter": "filter data.parquet --best-fraction 0.5 --out out.parquet --overwrite",
    "train bc": "train bc --demos data.parquet --steps 5000 --out run --overwrite --set report_interval=5000",
}


def measure(command, folder):
    """Seconds of processor time, peak resident bytes, and the command's result. Past the cap it is killed."""
    arguments = [sys.executable, "-m", "offline_rl", *command.split(), "--json"]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(arguments, cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        while not (finished := os.wait4(child.pid, os.WNOHANG))[0]:
            if int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") > CAP_BYTES:
                child.kill()
            time.sleep(0.02)
        _, child.returncode, usage = finished
        if child.returncode:
            sys.exit(f"offline-rl {command} failed, or went over {CAP_BYTES:,} bytes")
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, json.load(output)


def main(steps):
    rows = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        for size in (steps // 10, steps):
            subprocess.run([sys.executable, "-c", MAKE, str(size), "data.parquet"], cwd=folder, check=True)
            for name, command in COMMANDS.items():
                rows[name].append(measure(command, folder))
            if size < steps:
                in_memory = measure(COMMANDS["train bc"] + " --limit memory_bytes=1G", folder)[2]
    print(f"| Command | Seconds at {steps // 10:,} | at {steps:,} | Ratio | Peak MB | then | Ratio |\n{'|---' * 7}|")
    for name, ((s1, m1, _), (s2, m2, _)) in rows.items():
        print(f"| {name} | {s1:.1f} | {s2:.1f} | {s2 / s1:.1f} | {m1 / 1e6:.0f} | {m2 / 1e6:.0f} | {m2 / m1:.2f} |")
    losses = [result["last"]["validation_loss"] for result in (rows["train bc"][0][2], in_memory)]
    print(f"Validation loss at {steps // 10:,} steps: {losses[0]:.4f} streamed, {losses[1]:.4f} in memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    main(parser.parse_args().steps)
