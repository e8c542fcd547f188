"""What corrections earn against more demonstrations: `python tools/corrections.py land pick --seeds 0 1 2`.

A clone of a few scripted demonstrations acts under a scripted supervisor. After each round of supervised episodes it is
trained anew on all the data. "As many steps" can be counted in two ways, and plain demonstrations are given both: as
many as the supervisor took, and as many as it watched. They are rounded up to whole episodes, and steps after the goal
is reached count for nothing. It needs the extra `bench`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import correction_tasks as tasks
import numpy as np

import offline_rl

ROUNDS, UPDATES = 2, 1500
UNWEIGHTED = {"correction_weight": 1, "own_step_weight": 1}


class Task(NamedTuple):
    env: Any
    expert: Any
    supervisor: Any
    demonstrations: int
    episodes_per_round: int
    evaluated: int
    idle_reward: float | None = None
    """The reward of a step once the goal is reached."""


TASKS = {
    "land": Task(tasks.Lander, tasks.pilot, tasks.LandingSupervisor, 1, 2, 100),
    "pick": Task(tasks.pick_and_place, tasks.picker, tasks.PickingSupervisor, 10, 10, 50, idle_reward=0),
    "pick-finish": Task(tasks.pick_and_place, tasks.picker, tasks.FinishingSupervisor, 10, 10, 50, idle_reward=0),
}


class Trial:
    """One seed's recordings and runs."""

    def __init__(self, task, seed, folder):
        self.task, self.seed, self.folder = task, seed, Path(folder)

    def record(self, part, policy, episodes, **keywords):
        out = self.folder / f"{part}.parquet"
        offline_rl.record(self.task.env, policy, episodes=episodes, seed=100 * self.seed + part, out=out, **keywords)
        return offline_rl.load(out)

    def train(self, name, demos, options=None):
        options = {"validation_fraction": 0, "report_interval": UPDATES} | (options or {})
        return offline_rl.train(
            "bc", demos=demos, steps=UPDATES, seed=self.seed, out=self.folder / name, options=options
        )

    def success(self, run):
        return offline_rl.evaluate(run, self.task.env, episodes=self.task.evaluated, seed=1000 * self.seed).success_rate

    def busy_steps(self, episodes):
        return np.add.reduceat(episodes["rewards"] != self.task.idle_reward, episodes.first_rows, dtype=int)

    def supervise(self, demos):
        """The first clone, the supervised episodes of each round, and the last clone."""
        first = run = self.train("clone", [demos])
        rounds = []
        for number in range(1, ROUNDS + 1):
            rounds.append(self.record(number, run, self.task.episodes_per_round, supervisor=self.task.supervisor))
            run = self.train(f"corrected-{number}", [demos, *rounds])
        return first, rounds, run

    def results(self):
        """For each way to go on from the first clone: the steps that the expert took and watched, and the success."""
        demos = self.record(0, self.task.expert, self.task.demonstrations)
        first, rounds, corrected = self.supervise(demos)
        taken = sum(int(each["intervened"].sum()) for each in rounds)
        watched = sum(self.busy_steps(each).sum() for each in rounds)
        runs = {
            "Nothing": (0, 0, first),
            "Corrections": (taken, watched, corrected),
            "The same files, unweighted": (taken, watched, self.train("unweighted", [demos, *rounds], UNWEIGHTED)),
        }
        more = self.record(99, self.task.expert, 3 * ROUNDS * self.task.episodes_per_round)
        totals = self.busy_steps(more).cumsum()
        for name, steps in (("took", taken), ("watched", watched)):
            last = np.searchsorted(totals, steps)
            run = self.train(name, [demos, more.select(range(last + 1))])
            runs[f"Demonstrations, as many steps as the supervisor {name}"] = totals[last], totals[last], run
        return {name: (acted, present, self.success(run)) for name, (acted, present, run) in runs.items()}


def main(names, seeds):
    for name in names:
        results = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                results.append(Trial(TASKS[name], seed, folder).results())
        print(f"| Added on `{name}` | Steps taken | Steps watched | Success | By seed |\n|---|---|---|---|---|")
        for row in results[0]:
            taken, watched, success = np.transpose([each[row] for each in results])
            by_seed = " / ".join(f"{x:.0%}" for x in success)
            print(f"| {row} | {taken.mean():,.0f} | {watched.mean():,.0f} | {success.mean():.0%} | {by_seed} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    main(**vars(parser.parse_args()))
