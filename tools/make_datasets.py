"""Make the sample files in `datasets/` again."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

import offline_rl

FOLDER = Path(__file__).parent.parent / "datasets"
SAMPLES = {
    "cartpole-expert.parquet": ("CartPole-v1", 0.1, 4),
    "mountaincar-noisy.jsonl": ("MountainCar-v0", 0.3, 10),
    "pendulum-noisy.parquet": ("Pendulum-v1", 0.3, 10),
}


def room_rows(days=10, seed=0):
    """A heated room every five minutes, under a sluggish thermostat that its occupants override now and then."""
    rng, inside, offset = np.random.default_rng(seed), 20.0, 0.0
    for step in range(days * 288):
        time = datetime(2026, 1, 8) + timedelta(minutes=5 * step)
        outside = 3 - 5 * np.cos(2 * np.pi * (step / 288 - 0.15)) + rng.normal(0, 0.3)
        occupied = time.weekday() < 5 and 8 <= time.hour < 18
        offset = rng.normal(0, 20) if rng.random() < 0.3 else offset
        valve = np.clip(40 + 4 * (21 - inside) + offset, 0, 100)
        yield time, [inside, outside, valve], "yes" if occupied else "no"
        inside += 0.02 * (outside - inside) + 0.008 * valve + 0.06 * occupied + rng.normal(0, 0.02)


def write_room_export(path):
    """As a building's control system might save it: a title, units, an outage, repeats, faults, the newest first."""
    lines = []
    for step, (time, numbers, occupied) in enumerate(room_rows()):
        cells = [f"{number:.2f}".replace(".", ",") for number in numbers]
        if step % 700 == 350:
            cells[step // 700 % 3] = "Bad"
        line = ";".join([f"{time:%d.%m.%Y %H:%M}", *cells[:2], occupied, cells[2]])
        lines += [] if 1500 <= step < 1540 else [line] * (2 if step % 1000 == 99 else 1)
    top = ["Trend export;Room 12 (simulated)", "", "Time;Room temp;Outside temp;Occupied;Valve", ";°C;°C;;%"]
    path.write_text("\n".join([*top, *reversed(lines), ""]), encoding="utf-8")


if __name__ == "__main__":
    write_room_export(FOLDER / "room-export.csv")
    for name, (env, noise, episodes) in SAMPLES.items():
        print(offline_rl.record(env, "expert", episodes=episodes, noise=noise, out=FOLDER / name, overwrite=True))
