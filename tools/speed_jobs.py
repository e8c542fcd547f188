"""The timed jobs of `speed.py`: `python speed_jobs.py LIBRARY JOB SEED [ARGUMENT]`, each in a process of its own.

A job prints the seconds of its work, and apart from them those of start-up and of compiling.
"""

import functools
import importlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

STARTED = time.perf_counter()
PPO_STEPS, TD3_WARM_UP, TD3_STEPS, OFFLINE_UPDATES = 20_480, 300, 2000, 2000
WIDE = [256, 256]
LONG_PPO_STEPS, DQN_STEPS, RECURRENT_STEPS, FLOW_UPDATES = 100_352, 10_000, 4096, 600


def timed(work):
    started = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - started, "start_up": started - STARTED}


def repeated(work):
    """The median of five. One short call would mostly time the system handing out fresh memory."""
    results = [timed(functools.partial(work, number)) for number in range(5)]
    return results[0] | {"seconds": statistics.median(result["seconds"] for result in results)}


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
        if "bfloat16" in flags:
            options["bfloat16"] = True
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

    def ppo(self, flags="", steps=PPO_STEPS):
        options = {"num_envs": 1, "sgd_minibatch_size": 64, "kl_stop": 0, "lr": 3e-4}
        if flags[:1].isupper():
            options["model.custom_model"] = f"speed_models:{flags}"
        return self._train("ppo", steps, options, flags, env="CartPole-v1")

    def long_ppo(self):
        return self.ppo(steps=LONG_PPO_STEPS)

    def recurrent_ppo(self):
        options = {"num_envs": 1, "sgd_minibatch_size": 128, "kl_stop": 0, "lr": 3e-4, "model.use_lstm": True}
        options |= {"model.lstm_cell_size": 64, "model.fcnet_hiddens": [], "model.post_fcnet_hiddens": [64, 64]}
        return self._train("ppo", RECURRENT_STEPS, options | {"model.max_seq_len": 32}, env="CartPole-v1")

    def sac(self):
        options = {
            "model.fcnet_hiddens": WIDE,
            "critic_hiddens": WIDE,
            "n_step": 1,
            "model.normalize_observations": False,
        }
        options |= {"num_steps_sampled_before_learning_starts": TD3_WARM_UP}
        return self._train("sac", TD3_WARM_UP + TD3_STEPS // 2, options, env="Pendulum-v1")

    def dqn(self):
        options = {"model.fcnet_hiddens": [64, 64], "model.layer_norm": False, "n_step": 1, "train_batch_size": 32}
        options |= {
            "double_q": False,
            "dueling": False,
            "updates_per_step": 0.25,
            "model.normalize_observations": False,
        }
        options |= {"num_steps_sampled_before_learning_starts": TD3_WARM_UP}
        return self._train("dqn", DQN_STEPS, options, env="CartPole-v1")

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
    library = "stable_baselines3"

    def __init__(self, seed, scratch):
        self.seed, self.learners = seed, importlib.import_module(self.library)

    def _learn(self, name, env, steps, policy="MlpPolicy", **settings):
        """The first steps are timed apart, as they include any compiling, and count at the later ones' speed."""
        model = getattr(self.learners, name)(policy, env, seed=self.seed, device="cpu", **settings)
        first = timed(lambda: model.learn(settings.get("learning_starts", 0) + 20))
        done, idle = model.num_timesteps, settings.get("learning_starts", 0)
        rest = timed(lambda: model.learn(steps - done, reset_num_timesteps=False))["seconds"]
        seconds = min(rest * (steps - idle) / (steps - done), first["seconds"] + rest)
        return first | {"seconds": seconds, "compile": first["seconds"] + rest - seconds}

    def ppo(self, steps=PPO_STEPS):
        return self._learn("PPO", "CartPole-v1", steps)

    def long_ppo(self):
        return self.ppo(LONG_PPO_STEPS)

    def td3(self, name="TD3", steps=TD3_STEPS):
        settings = {"learning_starts": TD3_WARM_UP, "policy_kwargs": {"net_arch": WIDE}}
        return self._learn(name, "Pendulum-v1", TD3_WARM_UP + steps, **settings)

    def sac(self):
        return self.td3("SAC", TD3_STEPS // 2)

    def dqn(self):
        settings = {"learning_starts": TD3_WARM_UP, "policy_kwargs": {"net_arch": [64, 64]}}
        return self._learn("DQN", "CartPole-v1", DQN_STEPS, batch_size=32, train_freq=4, **settings)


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
