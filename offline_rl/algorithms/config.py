"""Options that several algorithms share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from offline_rl.algorithms.recipes import FITTED, ONLINE_FITTED, Parts, Recipe, choose, worked_out
from offline_rl.algorithms.task import Task
from offline_rl.core.options import Fraction, Options, Points, dotted
from offline_rl.models.config import ModelConfig, has_vectors
from offline_rl.models.imitation import ImitationTerm


def idle_if(condition: object, reason: str, *keys: str) -> dict[str, str]:
    """For `idle_options`: these keys with the reason, if the condition holds."""
    return dict.fromkeys(keys, reason) if condition else {}


class RunConfig(Options):
    fitted: ClassVar[Parts] = ()
    """The options that follow the spaces and units of a task, whatever the recipe."""
    recipes: ClassVar[Sequence[Recipe]] = ()
    """The first whose test holds is taken."""
    for_many_copies: ClassVar[Parts] = ()
    """Those that follow the number of environments. Their task's `given` holds what every option is otherwise."""
    learns_chunks: ClassVar[bool] = False
    """Whether the algorithm can train a policy that plans several actions at once."""

    report_interval: PositiveInt = 1000
    """The number of steps between rows of metrics. Each row also saves a checkpoint. The default is a twentieth of
    `--steps`."""
    evaluation_interval: NonNegativeInt = 0
    """The number of steps between evaluations in the environment. 0 turns evaluation off. The default is a tenth of
    `--steps` for online algorithms, and a twentieth for offline algorithms that have `--env`."""
    evaluation_duration: PositiveInt = 20
    """The number of episodes in each evaluation. Every evaluation of a run uses the same seeds."""
    evaluation_envs: NonNegativeInt = 0
    """The number of environment copies that run the evaluation episodes in parallel, at most one per episode. 0 chooses
    up to 20 for Gymnasium's own environments, up to 256 with `vector_env`, and otherwise 1."""
    evaluation_share: float = Field(default=0.0, ge=0, lt=1)
    """The largest fraction of all environment steps that evaluation may take, where one step of all parallel evaluation
    copies counts once. Evaluations beyond it are skipped, but the first and the last always take place, and a run may
    always spend 20,000 such steps. 0 skips none. The default is 0.2 for online algorithms unless you set
    `evaluation_interval`, and otherwise 0."""
    select_by: Literal["auto", "fqe"] = "auto"
    """How the best checkpoint is chosen. `auto` goes by evaluation in the environment, or else by the validation loss,
    or else takes the last checkpoint. `fqe`, for offline algorithms, goes by the return that fitted Q evaluation
    estimates from the logs."""
    fqe_updates: PositiveInt = 4000
    """The number of updates of fitted Q evaluation for each checkpoint, when `select_by` is `fqe`."""
    num_threads: NonNegativeInt = 0
    """The number of CPU threads that torch uses. 0 chooses 1 for small networks, and up to 8 for images or for layers
    of 512 units or more."""

    @classmethod
    def for_task(cls, task: Task) -> dict[str, tuple[Any, str]]:
        """The value of each option that follows the task, with the reason."""
        rows = worked_out(cls.fitted, task) | worked_out(choose(cls.recipes, task).options, task)
        for part in cls.for_many_copies if "num_envs" in task.given else ():
            so_far = dotted(cls.build({key: value for key, (value, _) in rows.items()}, task.given).as_dict())
            scaled = worked_out([part], dataclasses.replace(task, given=so_far))
            rows |= {key: row for key, row in scaled.items() if row[0] != so_far[key] and key not in task.given}
        return rows

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Those options of a run to start from that give this one the same networks."""
        return {}

    def idle_options(self, task: Task) -> dict[str, str]:
        """Keys, or beginnings of keys, that have no effect here, each with the reason."""
        of_evaluating = ("evaluation_duration", "evaluation_envs", "evaluation_share")
        idle = idle_if(not self.evaluation_interval, "evaluation is off", *of_evaluating)
        return idle | idle_if(self.select_by != "fqe", "select_by is not fqe", "fqe_updates")


class AlgorithmConfig(RunConfig):
    fitted = FITTED

    bfloat16: bool = False
    """Compute convolutions and wide matrix products in bfloat16 during updates. Weights and losses stay in float32.
    This is faster only on hardware with native bfloat16."""
    model: ModelConfig = ModelConfig()

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        options = dotted({"model": ModelConfig.build(earlier["model"]).as_dict()})
        if not options["model.chunks.length"]:
            options = {key: value for key, value in options.items() if not key.startswith("model.chunks.")}
        del options["model.vf_share_layers"], options["model.weight_init"], options["model.remove_spikes"]
        options["model.squash_actions"] |= options["model.action_distribution"] == "squashed"
        if options["model.action_distribution"] in ("gaussian", "squashed", "deterministic"):  # they share weights
            del options["model.action_distribution"]
        return options

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_options(task.observation_space, task.action_space)
        idle |= idle_if(task.initialized, "the statistics come from --init", "model.normalize_observations")
        idle |= idle_if(task.initialized, "the angles come from --init", "model.wrap_angles")
        if self.model.action_distribution == "beta" and not (self.model.lstm_use_prev_action or self.critic_widths):
            idle["model.normalize_actions"] = "a Beta distribution is stretched over the bounds"
        return idle

    @property
    def imitation_term(self) -> ImitationTerm | None:
        """What demonstrations add to the policy's loss."""
        return None

    @property
    def critic_widths(self) -> list[int]:
        return getattr(self, "critic_hiddens", [])


class RewardConfig(Options):
    reward: Literal["environment", "nearest"] = "environment"
    """The reward to learn from. `environment` is the environment's or the logged reward. `nearest` is a reward for
    being close to demonstrated states, and the environment's reward is then only reported."""
    ending: Literal["good", "bad", "demonstrated"] = "bad"
    """How the `nearest` reward treats termination. `good` makes every step cost, so that the policy ends episodes
    early. `bad` makes every step earn, so that the policy avoids termination. `demonstrated` is `good` with a penalty
    for terminating far from where the demonstrations did. By default the run chooses, by comparing the demonstrations
    with random or logged episodes."""

    def idle_for_reward(self) -> dict[str, str]:
        keys = ("imitation.ending", "imitation.examples")
        return idle_if(self.reward == "environment", "imitation.reward is not nearest", *keys)


class ImitationConfig(RewardConfig):
    """The options under `imitation.`, which say how an online algorithm uses `--demos`."""

    use_teacher: bool = True
    """Learn from the demonstrations. Unless you set this option, the run first tests them in the environment, and turns
    the option off if they are no better than random actions."""
    use_rewards: bool = True
    """Let an algorithm with a replay buffer learn values from the demonstrations' rewards. Unless you set this option,
    the run first compares those rewards with the environment's, and turns the option off if they disagree."""
    weight: NonNegativeFloat | Points = 0.0
    """The weight of the imitation loss that is added to the policy loss, as a constant or a schedule `[[step, weight],
    ...]`. 0 turns the imitation loss off."""
    batch_size: PositiveInt = 256
    """The number of demonstrated steps in each update of behaviour cloning, and in each imitation loss."""
    clone_updates: NonNegativeInt = 0
    """The number of behaviour cloning updates before the first step in the environment. 0 skips this pretraining."""
    clone_lr: PositiveFloat = 1e-3
    """The initial learning rate of the behaviour cloning that precedes online training. It decays linearly to 0."""
    observation_noise: NonNegativeFloat = 0.0
    """The standard deviation of the Gaussian noise that is added to standardised observations in the behaviour cloning
    that precedes online training."""
    exploration_std: NonNegativeFloat = 0.0
    """The initial standard deviation of a Gaussian policy, as a fraction of the standard deviation of the demonstrated
    actions. Imitation then fits only the mean. With 0, imitation fits the standard deviation too."""

    def idle_options(self, task: Task, model: ModelConfig) -> dict[str, str]:
        if task.demos is None:
            kept = {*RewardConfig.model_fields, *([] if self.use_teacher else ["use_teacher"])}
            of_cloning = (f"imitation.{key}" for key in self.dotted_keys() if key not in kept)
            reason = "there are no demonstrations with actions" if self.use_teacher else "imitation.use_teacher is off"
            return dict.fromkeys(of_cloning, reason) | self.idle_for_reward()
        weights = [value for _, value in self.weight] if isinstance(self.weight, list) else [self.weight]
        imitates = any(weights) or self.clone_updates
        idle = idle_if(not imitates, "imitation.weight and imitation.clone_updates are 0", "batch_size")
        idle |= idle_if(not has_vectors(task.observation_space), "the observations hold no vector", "observation_noise")
        idle |= idle_if(not self.clone_updates, "imitation.clone_updates is 0", "clone_lr", "observation_noise")
        idle |= idle_if(not model.has_gaussian(task.action_space), "the policy has no Gaussian", "exploration_std")
        return {f"imitation.{key}": reason for key, reason in idle.items()} | self.idle_for_reward()


class OnlineConfig(AlgorithmConfig):
    fitted = ONLINE_FITTED

    gamma: Fraction = 0.99
    """The discount factor on future rewards, per step."""
    num_envs: PositiveInt = 1
    """The number of environment copies in each process that collects. It does not apply if `env` is a function that
    returns a vector environment."""
    vector_env: bool = False
    """Make the environment with `gymnasium.make_vec`, as one vector environment with `num_envs` copies. `--env` must be
    a Gymnasium id."""
    critic_warmup_steps: NonNegativeInt = 0
    """The number of environment steps at the start in which only the critic is updated, so that an untrained critic
    does not degrade a pretrained policy."""
    imitation: ImitationConfig = ImitationConfig()

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | self.imitation.idle_options(task, self.model)

    @property
    def imitation_term(self) -> ImitationTerm:
        return ImitationTerm(self.imitation.weight, self.imitation.batch_size, self.imitation.exploration_std > 0)
