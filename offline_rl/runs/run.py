"""The run folder, and the policies that come out of it. `docs/runs.md` describes its files."""

import functools
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from gymnasium.spaces import Space

from offline_rl.acting.inputs import Inputs
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import Agent
from offline_rl.core import files, imports, private, spaces
from offline_rl.core.environments import Environment, EnvLike, is_registered, is_same_env
from offline_rl.core.errors import OfflineRLError, suggests_keywords
from offline_rl.core.names import Names
from offline_rl.core.options import read_toml
from offline_rl.core.tasks import tasks_of, without_task
from offline_rl.models.config import ModelConfig
from offline_rl.models.model import Model, build_model
from offline_rl.runs import migrations, tensor_files, trust

IMITATION_RETURN = "evaluation/imitation_return"
OF_TASKS = "evaluation/tasks/"
FROZEN = "frozen.safetensors"
IMPROVEMENT = "improvement.json"
NAMES = "names.json"
SAMPLE = "sample.safetensors"
RANKING = "ranking.json"
"""That of a sweep."""
Checkpoint = Literal["best", "last"] | int
Row = dict[str, Any]


class Run:
    """A run folder that `train` or `improve` wrote, with its options, metrics and checkpoints.

    The folder holds every file that loading needs, so you can move it. A `Run` is accepted wherever its path is.

    Args:
        path: The run folder.
        trust: Allow a run that someone else made to import the Python modules that its `config.toml` names.

    Attributes:
        path: The run folder, as a `Path`.
        options: The value of every option, as nested dicts.
        settings: The table `[run]` of `config.toml`, with the algorithm, the environment, the seed and the steps.

    Example:
        ```python
        run = offline_rl.Run("run")
        row, metric = run.best()
        print(f"The best checkpoint by {metric} is that of step {row['steps']}.")
        ```
    """

    def __init__(self, path: "str | os.PathLike[str]", trust: bool = False) -> None:
        files.refuse_uri(path)
        self.path = Path(path).expanduser()
        self.trust: bool = trust or getattr(path, "trust", False)
        if not is_run(self.path):
            if member := _first_seed(self.path):
                raise OfflineRLError(f"{self.path} holds one run per seed. Give one of them, such as {member}.")
            if advice := _choice_in_sweep(self.path):
                raise OfflineRLError(f"{self.path} holds a sweep. Give one of its runs, such as {advice}.")
            problem = "has no config.toml of a run" if self.path.exists() else "does not exist"
            raise OfflineRLError(f"{self.path} {problem}. Give the folder that `train --out` made.")
        self.options = migrations.upgraded_options(private.with_paths(read_toml(self.path / "config.toml")))
        self.settings: dict[str, Any] = self.options.pop("run")
        if (version := self.settings.get("format_version")) not in range(1, migrations.FORMAT_VERSION + 1):
            raise OfflineRLError(f"{self.path} has format version {version}. Upgrade offline-rl to open it.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @functools.cached_property
    def spaces(self) -> tuple[Space, Space]:
        """The observation space and the action space. For a policy with several tasks, the first has an entry for the
        task."""
        try:
            described = json.loads((self.path / "spaces.json").read_bytes())
            return spaces.from_json(described["observation_space"]), spaces.from_json(described["action_space"])
        except (OSError, ValueError, KeyError) as error:
            raise OfflineRLError(f"{self.path / 'spaces.json'} is missing or damaged ({error}).") from None

    @functools.cached_property
    def names(self) -> Names:
        """Of the inputs and the actions, as `obs` and `actions`, and the `labels` of those that are text."""
        path = self.path / NAMES
        try:
            names = Names.from_json(json.loads(path.read_bytes())) if path.exists() else Names()
        except (ValueError, TypeError, AttributeError) as error:
            raise OfflineRLError(f"{path} is damaged ({error}). Copy the run again.") from None
        for own, space in zip((names.obs, names.actions), map(without_task, self.spaces)):
            if own and (space.shape is None or len(own) != math.prod(space.shape)):
                raise OfflineRLError(f"{path} has {len(own)} names for {space}. Copy the run again.")
        return names

    @property
    def known_tasks(self) -> list[str]:
        """Those that its policy is told, or else the only one that its demonstrations had, if they named any."""
        shown = list(self.settings.get("demos_tasks", ()))
        return tasks_of(self.spaces[0]) or (shown if len(shown) == 1 else [])

    @functools.cached_property
    def improvement(self) -> dict[str, Any]:
        """The verdict, the gain and the candidates that `improve` found. It is empty for a run that `train` made."""
        path = self.path / IMPROVEMENT
        try:
            return private.with_paths(json.loads(path.read_bytes())) if path.exists() else {}
        except ValueError as error:
            raise OfflineRLError(f"{path} is damaged ({error}). Copy the run again.") from None

    def sample(self) -> dict[str, Any]:
        """What `runs.sample` kept of the logs, if anything."""
        return tensor_files.load(self.path / SAMPLE) if (self.path / SAMPLE).exists() else {}

    @property
    def has_custom_policy(self) -> bool:
        return "model" not in self.options

    def check_trust(self, names: Iterable[trust.Named] | None = None, named_by_user: Collection[Any] = ()) -> None:
        """To be called before importing these `names` from its config, by default all."""
        if not self.trust:
            names = trust.all_names(self.settings, self.options) if names is None else names
            trust.require(self.path / "config.toml", names, named_by_user)

    # Metrics and checkpoints

    def metrics(self) -> list[Row]:
        """Read the run's `metrics.jsonl`. The run may still be training.

        Returns:
            One dict for each row of metrics, the oldest first. Each has `steps` and `seconds`.
        """
        path = self.path / "metrics.jsonl"
        try:
            *lines, _torn = path.read_text(encoding="utf-8").split("\n")
            return [json.loads(line) for line in lines if line.strip()]
        except (OSError, ValueError) as error:
            raise OfflineRLError(f"{path} is missing or damaged ({error}). Copy the run again.") from None

    def best(self) -> tuple[Row, str]:
        """Find the best checkpoint. Of equally good ones, the earliest is chosen.

        Returns:
            Its row of metrics, and the name of the metric that chose it. The name is "steps" if the run has nothing to
            compare by, and the row is then the last.
        """
        rows = self.metrics()
        if not rows:
            raise OfflineRLError(f"{self.path} has no checkpoint yet. Let the run go on for longer.")
        if self.options.get("select_by") == "fqe" and (judged := [row for row in rows if row.get("fqe") is not None]):
            return max(judged, key=lambda row: row["fqe"]), "fqe"
        if imitating := [row for row in rows if row.get(IMITATION_RETURN) is not None]:
            return max(imitating, key=lambda row: row[IMITATION_RETURN]), IMITATION_RETURN
        # An environment whose reward ignores the task would favour a policy that ignores what it is told.
        success, by_evaluation = "evaluation/success_rate", not self.settings.get("tasks_in_turn")
        if by_evaluation and migrations.ranks_by_success(self.settings) and any(success in row for row in rows):
            evaluated = [row for row in rows if row.get("evaluation/return_mean") is not None]
            return max(evaluated, key=lambda row: (row.get(success, 0), row["evaluation/return_mean"])), success
        # A flow's loss on held-out episodes rises while its policy still improves, so it chooses no checkpoint.
        plans = self.options.get("model", {}).get("chunks", {}).get("length")
        for measure, sign in [("evaluation/return_mean", -1)] * by_evaluation + [("validation_loss", 1)] * (not plans):
            if scored := [(sign * row[measure], i) for i, row in enumerate(rows) if row.get(measure) is not None]:
                return rows[min(scored)[1]], measure
        return rows[-1], "steps"

    def checkpoints(self) -> list[int]:
        """List the saved checkpoints. There is one for each row of metrics, and one where the run was interrupted.

        Returns:
            Their step counts, in rising order.
        """
        return sorted(
            int(path.stem[5:]) for path in self.path.glob("checkpoints/step-*.safetensors") if path.stem[5:].isdecimal()
        )

    def steps_of(self, checkpoint: Checkpoint) -> int:
        if not (known := self.checkpoints()):
            raise OfflineRLError(f"{self.path} has no checkpoint. Let the run go on for longer, or copy it again.")
        if checkpoint == "best" and self.metrics() and (best := self.best())[1] != "steps":
            return best[0]["steps"]
        if checkpoint in ("best", "last"):
            return max(known + [row["steps"] for row in self.metrics()])
        if checkpoint not in known + [row["steps"] for row in self.metrics()]:
            raise OfflineRLError(f"{self.path} has no checkpoint {checkpoint}. Choose best, last or one of {known}.")
        return int(checkpoint)

    def weights(self, checkpoint: Checkpoint = "best") -> Any:
        """Load the tensors of a checkpoint.

        Args:
            checkpoint: "best", "last" or a step count.

        Returns:
            The state dict of each of the algorithm's networks, by the name of its attribute, such as "model" or
            "critic". For a user-written policy, "policy" holds the result of its `get_weights`.
        """
        return tensor_files.load(checkpoint_path(self.path, self.steps_of(checkpoint)), self.path / FROZEN)

    # Policies

    def load_model(self, checkpoint: Checkpoint = "best") -> Model:
        """Load the network of a checkpoint, to inspect it or to train it in a loop of your own.

        Args:
            checkpoint: "best", "last" or a step count.

        Returns:
            The model, on the CPU and in evaluation mode.
        """
        if self.has_custom_policy:
            raise OfflineRLError(f"{self.path} holds a user-written policy, not a model. Use load_policy.")
        self.check_trust(trust.model_names(self.options))
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            model = build_model(*self.spaces, ModelConfig.build(self.options["model"]), self.names)
        try:
            model.load_state_dict(self.weights(checkpoint)["model"])
        except RuntimeError as error:
            raise OfflineRLError(
                f"The weights in {self.path} do not fit the model in its config.toml: {error}"
            ) from None
        return model

    def environment(self, env: EnvLike | None = None, env_args: Mapping[str, Any] | None = None) -> Environment:
        """`env`, by default the one that it trained in or its data came from. That one keeps its other keywords."""
        settings, recorded = self.settings, self.settings.get("demos_env_id")
        own, args = settings.get("env"), settings.get("env_args", {})
        if own is None and recorded:
            own, args = recorded, settings.get("demos_env_args", {})
            if env is None and (obstacle := self._obstacle_to_recorded_env()):
                raise OfflineRLError(f"{self.path} learned from {obstacle}. Name the environment to use with --env.")
            args = args if isinstance(args, dict) else {}
        if env is None:
            if own is None:
                raise OfflineRLError(f"{self.path} was trained without an environment. Name one with --env.")
            self.check_trust([(own, args)])
            env = own
        elif not is_same_env(env, own):
            args = {}
        return Environment(env, args | dict(env_args or {}))

    def _obstacle_to_recorded_env(self) -> str | None:
        name, wrappers = self.settings["demos_env_id"], self.settings.get("demos_env_wrappers")
        if self.settings.get("demos_env_varies"):
            return "recordings of several environments, or of one with different keywords"
        if wrappers:
            return f"a recording of {name} with other wrappers than that id gives ({', '.join(map(str, wrappers))})"
        if not isinstance(self.settings.get("demos_env_args", {}), dict):
            return f"a recording of {name} with keywords that the run does not hold"
        return None if is_registered(name) else f"a recording of {name}, which is not registered here"

    def load_policy(self, checkpoint: Checkpoint = "best", *, warm_up: bool = True) -> Agent:
        """Load the policy of a checkpoint, as the function `load_policy` does.

        Args:
            checkpoint: "best", "last" or a step count.
            warm_up: Whether to trace the policy while loading, so that its first step is as fast as later ones.

        Returns:
            A callable from one observation to one action, whose `reset` starts an episode.
        """
        if not self.has_custom_policy:
            acting = ModelPolicy(self.load_model(checkpoint), patience=0)
            if warm_up:
                acting.warm_up()
            agent = acting.agent(self.sample().get("ranges"))
            agent.known_tasks = self.known_tasks
            return agent
        self.check_trust([(self.settings["algorithm"], self.options["policy_config"])])
        policy = imports.resolve(self.settings["algorithm"])(*self.spaces, **self.options["policy_config"])
        policy.set_weights(self.weights(checkpoint)["policy"])
        return Agent(policy, *self.spaces, inputs=Inputs(self.spaces[0], self.names, allows_nan=True))


def _first_seed(group: Path) -> Path | None:
    return next(filter(is_run, sorted(group.glob("seed-*"))), None)


def _choice_in_sweep(sweep: Path) -> str | None:
    """The run to name in place of a sweep, in words."""
    try:
        first = json.loads((sweep / RANKING).read_bytes())["runs"][0]
        return "the best, " * bool(first["rank"]) + str(_first_seed(sweep / first["run"]) or sweep / first["run"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def checkpoint_path(run: Path, steps: int) -> Path:
    return run / "checkpoints" / f"step-{steps:09d}.safetensors"


def is_run(path: Path) -> bool:
    """Other programs have a config.toml with a table `[run]` too."""
    settings = read_toml(path / "config.toml").get("run") if (path / "config.toml").is_file() else None
    return isinstance(settings, dict) and {"format_version", "algorithm", "steps", "seed"} <= settings.keys()


@suggests_keywords
def load_policy(run: str | os.PathLike[str], checkpoint: Checkpoint = "best", *, trust: bool = False) -> Agent:
    """Load a run's policy, to control an environment or a real system.

    Args:
        run: The run folder.
        checkpoint: "best", "last" or a step count.
        trust: Allow a run that someone else made to import the Python modules that its `config.toml` names.

    Returns:
        The policy. `policy.reset()` starts an episode, `policy(obs)` gives the deterministic action for a raw
        observation, and `policy.predict(table)` gives actions for many unrelated observations.

    Example:
        ```python
        import gymnasium

        env, policy = gymnasium.make("CartPole-v1"), offline_rl.load_policy("run")
        obs, info = env.reset()
        policy.reset()
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        ```
    """
    return Run(run, trust).load_policy(checkpoint)
