"""The timed jobs of `speed.py`: `python speed_jobs.py LIBRARY JOB SEED [ARGUMENT]`, each in a process of its own.

A job prints the seconds of its work, and apart from them those of start-up and of compiling.
"""

import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

STARTED = time.perf_counter()
PPO_STEPS, TD3_WARM_UP, TD3_STEPS, OFFLINE_UPDATES, BATCHES = 20_480, 300, 2000, 2000, 1000
WIDE = [256, 256]
GOALS = {
    "td3": ("Pendulum-v1", -175, 500, 20_000),
    "ppo": ("CartPole-v1", 475, 2048, 200_000),
}  # return, every, at most


def timed(work):
    started = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - started, "start_up": started - STARTED}


def repeated(work):
    """The median of five. One short call would mostly time the system handing out fresh memory."""
    results = [timed(functools.partial(work, number)) for number in range(5)]
    return results[0] | {"seconds": statistics.median(result["seconds"] for result in results)}


def mean_return(act, env_id):
    """Both libraries are judged by this one function, outside their time."""
    import gymnasium

    env, total = gymnasium.make(env_id), 0.0
    for seed in range(20):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, done = total + reward, terminated or truncated
    return total / 20


def busy_env():
    """Computes for a millisecond at every step."""
    import gymnasium

    def compute(obs):
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return obs

    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, compute, env.observation_space)


class Ours:
    def __init__(self, seed, scratch):
        self.seed, self.scratch = seed, scratch

    def _train(self, algorithm, steps, options, flags="", **arguments):
        import offline_rl

        options = {"evaluation_interval": 0, "report_interval": steps, "num_threads": 1} | options
        device = "cuda" if "cuda" in flags else "cpu"
        run = offline_rl.train(
            algorithm,
            steps=steps,
            seed=self.seed,
            out=self.scratch / "run",
            options=options,
            device=device,
            compile="compile" in flags,
            **arguments,
        )
        row = run.metrics()[-1]
        start_up = time.perf_counter() - STARTED - row["seconds"] - row["compile_seconds"]
        return {"seconds": row["seconds"], "start_up": start_up, "compile": row["compile_seconds"]}

    def ppo(self, flags=""):
        options = {"num_envs": 1, "sgd_minibatch_size": 64, "kl_stop": 0, "lr": 3e-4}
        return self._train("ppo", PPO_STEPS, options, flags, env="CartPole-v1")

    def td3(self, flags=""):
        options = {"model.fcnet_hiddens": WIDE, "critic_hiddens": WIDE, "n_step": 1, "critic_layer_norm": False}
        options |= {"num_steps_sampled_before_learning_starts": TD3_WARM_UP}
        return self._train("td3", TD3_WARM_UP + TD3_STEPS, options, flags, env="Pendulum-v1")

    def bc(self, flags=""):
        options = {"model.fcnet_hiddens": WIDE, "validation_fraction": 0}
        return self._train("bc", OFFLINE_UPDATES, options, flags, demos="data.parquet")

    def td3bc(self, flags=""):
        options = {"model.fcnet_hiddens": WIDE, "critic_hiddens": WIDE, "critic_layer_norm": False, "n_step": 1}
        return self._train("td3bc", OFFLINE_UPDATES, options, flags, demos="data.parquet")

    def solve(self, algorithm):
        import offline_rl

        env, goal, every, _ = GOALS[algorithm]
        steps = {"td3": 20_000, "ppo": 100_000}[algorithm]  # the budgets of docs/results.md, which set the defaults
        options = {"evaluation_interval": 0, "report_interval": every}
        trainer = offline_rl.Trainer(
            algorithm, env=env, steps=steps, seed=self.seed, out=self.scratch / "run", options=options
        )
        for row in trainer:
            if mean_return(trainer.run.load_policy("last"), env) >= goal:
                return {"seconds": row["seconds"], "compile": row["compile_seconds"]}
        return {"seconds": float("inf")}

    def read(self, name):
        from offline_rl import load

        return repeated(lambda _: load(name))

    def write(self, name):
        from offline_rl import load

        dataset = load("data.parquet")
        return repeated(lambda number: dataset.save(self.scratch / f"{number}-{name}"))

    def convert(self, name):
        from offline_rl import convert

        options = {
            "time": "Time",
            "missing": "cut",
            "reward": "-abs(`TI-1` - 70) / 2 - abs(`TI-2` - 50) - `FV-2` / 500",
        }
        options |= {"columns": {"obs": "TI-*", "actions": "FV-*"}}
        return repeated(lambda number: convert(name, self.scratch / f"{number}.parquet", **options))

    def draw(self):
        from offline_rl import Reader

        reader = Reader("data.jsonl", 256, seed=self.seed)
        reader.next()
        return timed(lambda: sum(reader.next().count for _ in range(BATCHES)))

    def collect(self, workers):
        options = {"num_sgd_iter": 1, "sgd_minibatch_size": 2048}
        return self._train("ppo", 4096, options, env=busy_env, workers=int(workers))

    def products(self):
        """The time of one 256 x 256 x 256 product, by the fastest means here."""
        import numpy
        import torch

        a = torch.randn(256, 256)
        ways = [lambda: a @ a, functools.partial(numpy.dot, a.numpy(), a.numpy())]
        if torch.backends.mkldnn.is_available():
            ways.append(functools.partial(torch.nn.functional.linear, a.to_mkldnn(), a.to_mkldnn()))
        return {"seconds": min(timed(way)["seconds"] for way in ways for _ in range(200))}


class SB3:
    def __init__(self, seed, scratch):
        import stable_baselines3

        self.seed, self.sb3 = seed, stable_baselines3

    def ppo(self):
        model = self.sb3.PPO("MlpPolicy", "CartPole-v1", seed=self.seed, device="cpu")
        return timed(lambda: model.learn(PPO_STEPS))

    def td3(self):
        settings = {"learning_starts": TD3_WARM_UP, "policy_kwargs": {"net_arch": WIDE}}
        model = self.sb3.TD3("MlpPolicy", "Pendulum-v1", seed=self.seed, device="cpu", **settings)
        return timed(lambda: model.learn(TD3_WARM_UP + TD3_STEPS))

    def solve(self, algorithm):
        env, goal, every, limit = GOALS[algorithm]
        model, seconds = getattr(self.sb3, algorithm.upper())("MlpPolicy", env, seed=self.seed, device="cpu"), 0.0
        while model.num_timesteps < limit:
            seconds += timed(lambda: model.learn(every, reset_num_timesteps=False))["seconds"]
            if mean_return(lambda obs: model.predict(obs, deterministic=True)[0], env) >= goal:
                break
        return {"seconds": seconds}  # a lower bound, if it never got there


class D3rlpy:
    def __init__(self, seed, scratch):
        import d3rlpy
        import numpy

        d3rlpy.seed(seed)
        data = numpy.load("data.npz")
        self.d3rlpy = d3rlpy
        self.dataset = d3rlpy.dataset.MDPDataset(
            *(data[x] for x in ("observations", "actions", "rewards", "terminals", "timeouts"))
        )

    def _fit(self, config):
        """Its own update loop without the logging and the progress bar, as ours has neither."""
        learner = config.create(device="cpu")
        learner.build_with_dataset(self.dataset)
        return timed(
            lambda: [learner.update(self.dataset.sample_transition_batch(256)) for _ in range(OFFLINE_UPDATES)]
        )

    def bc(self):
        return self._fit(self.d3rlpy.algos.BCConfig(batch_size=256))

    def td3bc(self):
        return self._fit(self.d3rlpy.algos.TD3PlusBCConfig(batch_size=256))


class RLlib:
    """Its reader and writer need no cluster, and none is started."""

    def __init__(self, seed, scratch):
        from ray.rllib import offline

        self.offline, self.scratch = offline, scratch

    def read(self, name):
        return repeated(lambda _: list(self.offline.JsonReader(name).read_all_files()))

    def write(self, name):
        batches = list(self.offline.JsonReader("data.jsonl").read_all_files())
        writer = self.offline.JsonWriter(str(self.scratch), compress_columns=[])
        return repeated(lambda _: [writer.write(batch) for batch in batches])

    def draw(self):
        reader = self.offline.JsonReader("data.jsonl")
        return timed(lambda: sum(reader.next().count for _ in range(BATCHES)))


class PyArrow:
    def __init__(self, seed, scratch):
        import pyarrow.parquet

        self.parquet, self.scratch = pyarrow.parquet, scratch

    def read(self, name):
        return repeated(lambda _: self.parquet.read_table(name))

    def write(self, name):
        table = self.parquet.read_table("data.parquet")
        return repeated(lambda number: self.parquet.write_table(table, self.scratch / f"{number}-{name}"))


class Pandas:
    def __init__(self, seed, scratch):
        import pandas

        self.pandas = pandas

    def read(self, name):
        return repeated(lambda _: self.pandas.read_csv(name))


if __name__ == "__main__":
    library, job, seed, *arguments = sys.argv[1:]
    kind = {"ours": Ours, "sb3": SB3, "d3rlpy": D3rlpy, "rllib": RLlib, "pyarrow": PyArrow, "pandas": Pandas}[library]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        print(json.dumps(getattr(kind(int(seed), Path(folder).resolve()), job)(*arguments)))
