"""Record the sample files in `datasets/` again."""

from pathlib import Path

import offline_rl

SAMPLES = {
    "cartpole-expert.parquet": ("CartPole-v1", 0.1, 4),
    "mountaincar-noisy.jsonl": ("MountainCar-v0", 0.3, 10),
    "pendulum-noisy.parquet": ("Pendulum-v1", 0.3, 10),
}

if __name__ == "__main__":
    for name, (env, noise, episodes) in SAMPLES.items():
        out = Path(__file__).parent.parent / "datasets" / name
        print(offline_rl.record(env, "expert", episodes=episodes, noise=noise, out=out, overwrite=True))
