"""Record a noisy controller, convert the file, and train a policy that does better. `make demo` runs this script."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ENV = "MountainCar-v0"


def offline_rl(*arguments):
    words = [str(argument) for argument in arguments]
    print("\n$ offline-rl", *words, flush=True)
    done = subprocess.run([sys.executable, "-m", "offline_rl", *words, "--json"], stdout=subprocess.PIPE)
    return sys.exit(done.returncode) if done.returncode else json.loads(done.stdout)


def main(steps):
    folder = Path("runs/demo")
    lines, table, run = folder / "teacher.jsonl", folder / "teacher.parquet", folder / "ppo"
    teacher = offline_rl(
        "record", ENV, "--policy", "expert", "--noise", 0.3, "--episodes", 20, "--out", lines, "--overwrite"
    )
    offline_rl("convert", lines, table, "--overwrite")
    offline_rl("train", "ppo", "--env", ENV, "--demos", table, "--steps", steps, "--out", run, "--overwrite")
    clone = offline_rl("evaluate", run, "--checkpoint", 0)  # a run with demonstrations starts as their clone
    learner = offline_rl("evaluate", run)

    print(f"\n{ENV:<28}Mean return (higher is better)")
    for name, result in {"Teacher": teacher, "Clone": clone, "PPO with demonstrations": learner}.items():
        print(f"{name:<28}{result['return_mean']:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    main(parser.parse_args().steps)
