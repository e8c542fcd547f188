"""The timed jobs of `speed.py`: `python speed_jobs.py LIBRARY JOB SEED [ARGUMENT]`, each in a process of its own.

A job prints the seconds of its work, without those of start-up and of compiling.
"""

import functools
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PPO_STEPS, LONG_PPO_STEPS, VECTOR_STEPS, RECURRENT_STEPS = 4 * 2048, 49 * 2048, 24 * 8192, 2 * 2048
WARM_UP, TD3_UPDATES, SAC_UPDATES, DQN_STEPS, OFFLINE_UPDATES, FLOW_UPDATES = 100, 900, 700, 4000, 600, 400
WIDE = [256, 256]
AS_SB3 = {"num_envs": 1, "sgd_minibatch_size": 64, "kl_stop": 0, "lr": 3e-4}
SOLVED, EVALUATION_INTERVAL, EVALUATION_EPISODES = 475, 4096, 20
SOLVING_STEPS, VECTOR_SOLVING_STEPS = 100_000, 250_000  # learning rates fall to 0 over these


def timed(work):
    started = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - started}


def repeated(work):
    """The median of three. One short call would mostly time the system handing out fresh memory."""
    return {"seconds": statistics.median(timed(functools.partial(work, number))["seconds"] for number in range(3))}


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


def _timing_options(steps):
    return {"evaluation_interval": 0, "report_interval": steps // 4, "num_threads": 1}


def _steady(run, steps):
    """The first quarter of a run includes the plain updates before tracing, and counts at the speed of the others."""
    first, *_, last = (row for row in run.metrics() if row["steps"])
    return {"seconds": (last["seconds"] - first["seconds"]) * steps / (last["steps"] - first["steps"])}


class Ours:
    def __init__(self, seed, scratch):
        self.seed, self.scratch = seed, scratch

    def _train(self, algorithm, steps, options, flags="", idle=0, **arguments):
        import offline_rl

        options = _timing_options(steps) | options
        arguments |= {"device": "cuda" if "cuda" in flags else "cpu", "compile": "compile" in flags, "seed": self.seed}
        run = offline_rl.train(algorithm, steps=steps, out=self.scratch / "run", options=options, **arguments)
        return _steady(run, steps - idle)

    def ppo(self, flags=""):
        model = {"model.custom_model": f"speed_models:{flags}"} if flags[:1].isupper() else {}
        return self._train("ppo", PPO_STEPS, AS_SB3 | model, flags, env="CartPole-v1")

    def long_ppo(self):
        """Through the command line."""
        import offline_rl.cli

        command = f"train ppo --env CartPole-v1 --device cpu --steps {LONG_PPO_STEPS} --seed {self.seed}".split()
        command += [f"--set={key}={value}" for key, value in (_timing_options(LONG_PPO_STEPS) | AS_SB3).items()]
        offline_rl.cli.main([*command, f"--out={self.scratch / 'run'}"], standalone_mode=False)
        return _steady(offline_rl.Run(self.scratch / "run"), LONG_PPO_STEPS)

    def vector_ppo(self):
        options = {"vector_env": True, "num_envs": 256, "train_batch_size": 8192, "sgd_minibatch_size": 1024}
        return self._train("ppo", VECTOR_STEPS, options | {"num_sgd_iter": 4, "kl_stop": 0}, env="CartPole-v1")

    def torch_ppo(self, flags=""):
        sys.path.append(str(ROOT))
        env, env_args = "examples.torch_cartpole:TorchCartPole", {"device": "cuda" if "cuda" in flags else "cpu"}
        return self._train("ppo", 2**20, {"kl_stop": 0}, flags, env=env, env_args=env_args)

    def world(self, flags=""):
        return self._train("world", 40, {}, flags, demos=ROOT / "datasets/pendulum-noisy.parquet")

    def solve(self, copies=""):
        """With default options, until an evaluation reaches the return. Gives the time of day then."""
        import offline_rl

        options = {"evaluation_interval": EVALUATION_INTERVAL, "evaluation_duration": EVALUATION_EPISODES}
        options |= {"vector_env": True, "num_envs": int(copies)} if copies else {}
        result = {}

        def is_unsolved(row):
            if row.get("evaluation/return_mean", 0) >= SOLVED:
                result.update(reached=time.time(), steps=row["steps"])
            return not result

        steps = VECTOR_SOLVING_STEPS if copies else SOLVING_STEPS
        arguments = {"steps": steps, "seed": self.seed, "options": options, "on_row": is_unsolved}
        offline_rl.train("ppo", env="CartPole-v1", out=self.scratch / "run", **arguments)
        return result

    def recurrent_ppo(self):
        options = {"num_envs": 1, "sgd_minibatch_size": 128, "kl_stop": 0, "lr": 3e-4}
        options |= {"model.use_lstm": True, "model.lstm_cell_size": 64, "model.max_seq_len": 32}
        options |= {"model.fcnet_hiddens": [], "model.post_fcnet_hiddens": [64, 64]}
        return self._train("ppo", RECURRENT_STEPS, options, env="CartPole-v1")

    def _replay(self, algorithm, steps, options, flags="", env="Pendulum-v1"):
        options = options | {"n_step": 1, "num_steps_sampled_before_learning_starts": WARM_UP}
        return self._train(algorithm, WARM_UP + steps, options, flags, idle=WARM_UP, env=env)

    def td3(self, flags=""):
        options = {"model.fcnet_hiddens": WIDE, "critic_hiddens": WIDE, "critic_layer_norm": False}
        return self._replay("td3", TD3_UPDATES, options, flags)

    def sac(self):
        options = {"model.fcnet_hiddens": WIDE, "critic_hiddens": WIDE, "model.normalize_observations": False}
        return self._replay("sac", SAC_UPDATES, options)

    def dqn(self):
        options = {"model.fcnet_hiddens": [64, 64], "model.layer_norm": False, "model.normalize_observations": False}
        options |= {"train_batch_size": 32, "double_q": False, "dueling": False, "updates_per_step": 0.25}
        return self._replay("dqn", DQN_STEPS, options, env="CartPole-v1")

    def flow(self, loop=""):
        """With `loop`, the same network and batches under torch's own optimizer and average."""
        if not loop:
            return self._train("flow", FLOW_UPDATES, {}, demos="data.parquet")
        import torch

        import offline_rl

        model = offline_rl.train("flow", demos="data.parquet", steps=1, out=self.scratch / "run").load_model()
        options = offline_rl.Run(self.scratch / "run").options
        reader = model.requires_grad_().make_reader("data.parquet", options["train_batch_size"])
        optimizer, averaging = torch.optim.AdamW(model.parameters()), torch.optim.swa_utils
        average = averaging.AveragedModel(model, multi_avg_fn=averaging.get_ema_multi_avg_fn())

        def update():
            batch = reader.next()
            optimizer.zero_grad()
            model.distribution(batch).imitation_loss(batch["actions"]).mean().backward()
            optimizer.step()
            average.update_parameters(model)

        return timed(lambda: [update() for _ in range(FLOW_UPDATES)])

    def act(self):
        """The slowest of a flow policy's steps after its first plan, and the usual one."""
        import numpy

        import offline_rl

        run = offline_rl.train(
            "flow", demos="data.parquet", steps=1, out=self.scratch / "run", options={"model.chunks.executed": 8}
        )
        policy, obs = run.load_policy(), numpy.zeros(11, numpy.float32)
        first, second, *rest = (timed(lambda: policy(obs))["seconds"] for _ in range(2000))
        return {"first two": first + second, "worst": max(rest), "planning": statistics.median(rest[6::8])}

    def bc(self, flags=""):
        options = {"model.fcnet_hiddens": WIDE, "validation_fraction": 0}
        return self._train("bc", OFFLINE_UPDATES, options, flags, demos="data.parquet")

    def td3bc(self, flags=""):
        options = {"model.fcnet_hiddens": WIDE, "critic_hiddens": WIDE, "critic_layer_norm": False, "n_step": 1}
        return self._train("td3bc", OFFLINE_UPDATES, options, flags, demos="data.parquet")

    def read(self, name):
        from offline_rl import load

        return repeated(lambda _: load(name))

    def write(self, name):
        from offline_rl import load

        dataset = load("data.parquet")
        return repeated(lambda number: dataset.save(self.scratch / f"{number}-{name}"))

    def read_export(self, name):
        from offline_rl import load

        reward, columns = "-abs(`TI-1` - 70) / 2 - abs(`TI-2` - 50) - `FV-2` / 500", {"obs": "TI-*", "actions": "FV-*"}
        return repeated(lambda _: load(name, time="Time", missing="cut", reward=reward, columns=columns))

    def collect(self, workers):
        options = {"num_sgd_iter": 1, "train_batch_size": 1024, "sgd_minibatch_size": 1024}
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
    library = "stable_baselines3"

    def __init__(self, seed, scratch):
        self.seed, self.learners = seed, importlib.import_module(self.library)

    def _learn(self, name, env, steps, policy="MlpPolicy", **settings):
        """The first quarter includes any compiling, and counts at the speed of the others."""
        model = getattr(self.learners, name)(policy, env, seed=self.seed, device="cpu", **settings)
        model.learn(steps // 4)
        done, idle = model.num_timesteps, settings.get("learning_starts", 0)
        rest = timed(lambda: model.learn(steps - done, reset_num_timesteps=False))["seconds"]
        return {"seconds": rest * (steps - idle) / (model.num_timesteps - done)}

    def long_ppo(self):
        return self._learn("PPO", "CartPole-v1", LONG_PPO_STEPS)

    def vector_ppo(self):
        from speed_sb3 import NativeVecEnv

        env = NativeVecEnv("CartPole-v1", 256)
        return self._learn("PPO", env, VECTOR_STEPS, n_steps=32, batch_size=1024, n_epochs=4)

    def solve(self):
        """With RL Zoo's settings for CartPole-v1, and evaluated as ours is."""
        from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
        from stable_baselines3.common.env_util import make_vec_env

        settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        settings |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        env, judged = make_vec_env("CartPole-v1", 8), make_vec_env("CartPole-v1", EVALUATION_EPISODES, self.seed + 100)
        model = self.learners.PPO("MlpPolicy", env, seed=self.seed, device="cpu", **settings)
        stop, calls = StopTrainingOnRewardThreshold(SOLVED), EVALUATION_INTERVAL // env.num_envs
        evaluation = EvalCallback(judged, stop, n_eval_episodes=EVALUATION_EPISODES, eval_freq=calls, verbose=0)
        model.learn(SOLVING_STEPS, evaluation)
        return {"reached": time.time(), "steps": model.num_timesteps} if evaluation.best_mean_reward >= SOLVED else {}

    def td3(self, name="TD3", updates=TD3_UPDATES):
        settings = {"learning_starts": WARM_UP, "policy_kwargs": {"net_arch": WIDE}}
        return self._learn(name, "Pendulum-v1", WARM_UP + updates, **settings)

    def sac(self):
        return self.td3("SAC", SAC_UPDATES)

    def dqn(self):
        settings = {"learning_starts": WARM_UP, "policy_kwargs": {"net_arch": [64, 64]}}
        return self._learn("DQN", "CartPole-v1", WARM_UP + DQN_STEPS, batch_size=32, train_freq=4, **settings)


class SBX(SB3):
    library = "sbx"


class Contrib(SB3):
    library = "sb3_contrib"

    def recurrent_ppo(self):
        settings = {"n_steps": 2048, "batch_size": 128, "policy_kwargs": {"lstm_hidden_size": 64}}
        return self._learn("RecurrentPPO", "CartPole-v1", RECURRENT_STEPS, "MlpLstmPolicy", **settings)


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


class PyArrow:
    def __init__(self, seed, scratch):
        import pyarrow.parquet

        self.parquet = pyarrow.parquet

    def read(self, name):
        return repeated(lambda _: self.parquet.read_table(name))


class Pandas:
    def __init__(self, seed, scratch):
        import pandas

        self.pandas = pandas

    def read(self, name):
        return repeated(lambda _: self.pandas.read_csv(name))


if __name__ == "__main__":
    library, job, seed, *arguments = sys.argv[1:]
    if job != "collect" and hasattr(os, "sched_setaffinity"):  # JAX takes every core, whatever OMP_NUM_THREADS says
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    kind = {
        "ours": Ours,
        "sb3": SB3,
        "sbx": SBX,
        "sb3-contrib": Contrib,
        "d3rlpy": D3rlpy,
        "rllib": RLlib,
        "pyarrow": PyArrow,
        "pandas": Pandas,
    }[library]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        print(json.dumps(getattr(kind(int(seed), Path(folder).resolve()), job)(*arguments)))
