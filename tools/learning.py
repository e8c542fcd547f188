"""Rerun the tables of docs/results.md, and draw the learning curves. Finished runs are kept, so it resumes."""

import argparse
import concurrent.futures
import importlib.util
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import gymnasium
from learning_rows import DEMONSTRATIONS, OUTGROWING, RECORDED, SUITES, baselines
from peers import ROOT, peer_python

import offline_rl
from offline_rl.acting import evaluation as scoring
from offline_rl.acting.vector_env import make_vector_env


class HighestReward(gymnasium.Wrapper):
    """Pays so that an episode's return is its highest reward."""

    def reset(self, **options):
        self.highest = 0.0
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        gain, self.highest = max(reward - self.highest, 0), max(reward, self.highest)
        return obs, gain, terminated, truncated, {}


def evaluated(row, run, checkpoint):
    env = (lambda: HighestReward(gymnasium.make(row.env))) if row.by_highest_reward else row.env
    if run.options["model"]["chunks"]["length"]:  # the same starts, several times sooner
        envs = make_vector_env(run.environment(env, None), 10)
        return scoring.score(envs, run.load_policy(checkpoint).for_env(envs), range(row.episodes))
    return offline_rl.evaluate(run, env, episodes=row.episodes, checkpoint=checkpoint)


def score(evaluation):
    return evaluation.return_mean if evaluation.success_rate is None else evaluation.success_rate


def processor_seconds():
    """Of this process and its finished workers. Unlike the clock, it does not depend on what else is running."""
    return sum(os.times()[:4])


def train(row, seed, demos, folder):
    started = processor_seconds()
    run = offline_rl.train(
        row.algorithm,
        env=row.env if row.trains_with_env else None,
        demos=demos,
        steps=row.steps,
        seed=seed,
        options=row.options,
        init=row.init and result_path(row.init, seed, folder.parent).with_suffix(""),
        out=folder,
        overwrite=True,
    )
    rows, seconds = run.metrics(), processor_seconds() - started
    measure = "evaluation/success_rate" if "evaluation/success_rate" in rows[-1] else "evaluation/return_mean"
    checkpoints = {"best": run.best()[0]["steps"], "last": rows[-1]["steps"]}
    if rows[0]["steps"] == 0 and (row.target is not None or row.label == "nearest"):
        checkpoints["clone"] = 0
    evaluations = {at: evaluated(row, run, at) for at in set(checkpoints.values())}
    result = {name: score(evaluations[at]) for name, at in checkpoints.items()}
    result |= {"curve": [(each["steps"], each[measure]) for each in rows if measure in each], "seconds": seconds}
    # A file's returns say nothing of its rate of success.
    is_return = not row.by_highest_reward and all(each.success_rate is None for each in evaluations.values())
    return result | {"teacher": run.settings.get("demos_return_mean") if demos and is_return else None}


def work(row, seed, demos, out):
    path = result_path(row, seed, out)
    if row.label == "sb3":
        command = [
            peer_python("sb3"),
            ROOT / "tools/sb3_baseline.py",
            row.algorithm,
            row.env,
            str(row.steps),
            str(seed),
        ]
        result = json.loads(subprocess.check_output(command).splitlines()[-1])
    else:
        result = train(row, seed, demos, path.with_suffix(""))
    path.with_suffix(".partial").write_text(json.dumps(result))
    path.with_suffix(".partial").replace(path)
    return f"{path.stem}: best {result['best']:.4g}, last {result['last']:.4g}"


def result_path(row, seed, out):
    return out / f"{row.name.replace(':', '.')}-{seed}.json"


def results(row, out):
    paths = [result_path(row, seed, out) for seed in row.seeds]
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def find_demos(name, folder, out):
    """The set of that name in the user's folder, or else one that is recorded here, or else None."""
    if given := next(folder.glob(f"{name}.*"), None) if folder else None:
        return given
    if name == "hopper-one":
        return one_good_episode(out)
    if name not in RECORDED:
        return None
    env, policy, noise, episodes = RECORDED[name]
    if ":" in env and not importlib.util.find_spec(env.partition(":")[0]):
        return None
    if not (path := out / f"{name}.parquet").exists():
        offline_rl.record(env, policy, noise=noise, episodes=episodes, out=path, overwrite=True)
    return path


def one_good_episode(out):
    """Played by the first seed of td3 on Hopper, once that has run. Its rewards are removed."""
    teacher, path = result_path(OUTGROWING[0], 0, out), out / "hopper-one.parquet"
    if teacher.exists() and not path.exists():
        offline_rl.record("Hopper-v5", teacher.with_suffix(""), episodes=10, out=path, overwrite=True)
        played = offline_rl.load(path)
        best = played.select([played.returns.argmax()])
        print(f"The episode of hopper-one has a return of {best.return_mean:,.0f} in {best.steps} steps.")
        offline_rl.Dataset.from_arrays(best.batch.without("rewards", "infos")).save(path, overwrite=True)
    return path if path.exists() else None


def print_table(rows, out, with_baselines):
    def shown(value):
        return "" if value is None else f"{value:.0%}" if 0 <= value <= 1 else f"{value:,.0f}"

    def cell(found, key):
        values = [result[key] for result in found if result.get(key) is not None]
        each = f" ({' / '.join(map(shown, values))})" if len(values) > 1 and key in ("best", "last") else ""
        return shown(statistics.mean(values)) + each if values else ""

    others = list(baselines(rows[0])) if with_baselines else []
    keys = ["teacher", "clone", "last", "best"]
    labels = [name[0].upper() + name[1:] for name in (*keys, *others)]
    lines = [["Learner", "Environment", "Data", "Steps", "Target", *labels, "CPU seconds"]]
    for row in rows:
        if found := results(row, out):
            learner = row.algorithm.rpartition(":")[2] + (f", {row.label}" if row.label else "")
            cells = [learner, row.env.rpartition(":")[2], row.demos or "", f"{row.steps:,}", shown(row.target)]
            cells += [cell(found, key) for key in keys]
            cells += [cell(results(baselines(row)[name], out), "best") for name in others]
            lines.append([*cells, f"{statistics.mean(result['seconds'] for result in found):.0f}"])
    columns = {column[0]: column for column in zip(*lines) if any(column[1:])}
    if not any(row.trains_with_env for row in rows):
        columns.pop("Best", None)  # it is the last
    for index, line in enumerate(zip(*columns.values())):
        print("| " + " | ".join(line) + " |" + ("" if index else "\n" + "|---" * len(line) + "|"))


def main(suite, demos, out, only, seeds, jobs, figures):
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    sys.path += [str(ROOT), *([str(demos)] if demos else [])]  # for the example's policy, and the sets' environments
    out.mkdir(parents=True, exist_ok=True)
    rows, with_baselines = SUITES[suite], suite == "demonstrations"
    sets = {row.demos: find_demos(row.demos, demos, out) for row in rows if row.demos}
    for missing in (name for name, path in sets.items() if path is None):
        print(f"Skipping the rows that need {missing}: give a folder that has it with --demos.")
    rows = [row for row in rows if not row.demos or sets[row.demos]]
    wanted = [*rows, *(other for row in rows for other in baselines(row).values() if with_baselines)]
    todo = [
        (row, seed, sets.get(row.demos), out)
        for row in wanted
        for seed in row.seeds
        if re.search(only, row.name) and seed in seeds and not result_path(row, seed, out).exists()
        if not row.init or result_path(row.init, seed, out).exists()
    ]
    if any(row.label == "sb3" for row, *_ in todo):
        peer_python("sb3")
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for done in concurrent.futures.as_completed([pool.submit(work, *task) for task in todo]):
            print(done.result(), flush=True)
    print_table(rows, out, with_baselines)
    if with_baselines:
        from learning_curves import draw

        curves = {
            row: {"with": results(row, out)} | {k: results(x, out) for k, x in baselines(row).items()} for row in rows
        }
        draw(curves, (figures or out) / "curves.png")
        draw({row: found for row, found in curves.items() if row == DEMONSTRATIONS[0]}, (figures or out) / "door.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="demonstrations")
    parser.add_argument("--demos", type=Path, help="a folder of sets; the classic tasks are otherwise recorded here")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--only", default="", help="run only the rows whose name matches this pattern")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--figures", type=Path, help="where to put the curves, if not in --out")
    main(**vars(parser.parse_args()))
