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
    """Steps between rows of metrics, each with a checkpoint. By default a twentieth of the run."""
    evaluation_interval: NonNegativeInt = 0
    """Steps between evaluations; 0 turns them off. By default every second row online, every row offline."""
    evaluation_duration: PositiveInt = 20
    """Episodes per evaluation, from the same seeds every time."""
    evaluation_envs: NonNegativeInt = 0
    """Copies of the environment that play them side by side. 0 means 1, or up to 20 of Gymnasium's own."""
    evaluation_share: float = Field(default=0.0, ge=0, lt=1)
    """Skip evaluations beyond this share of all steps; 0 skips none. Online 0.2, unless you set the interval."""
    select_by: Literal["auto", "fqe"] = "auto"
    """What chooses the best checkpoint. `fqe` is for the offline learners: a value estimated from the logs."""
    fqe_updates: PositiveInt = 4000
    """Training length of that estimate, at each row."""
    num_threads: NonNegativeInt = 0
    """Torch's threads on the CPU; 0 chooses by the size of the model."""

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
    """Run wide matrix products in bfloat16 during updates. It pays only on hardware that has that type."""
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
    """`nearest` learns from closeness to demonstrated states. The environment's reward is then only reported."""
    ending: Literal["good", "bad", "demonstrated"] = "bad"
    """Whether that reward hastens termination, puts it off, or hastens only the demonstrated kind. The run judges."""

    def idle_for_reward(self) -> dict[str, str]:
        keys = ("imitation.ending", "imitation.examples")
        return idle_if(self.reward == "environment", "imitation.reward is not nearest", *keys)


class ImitationConfig(RewardConfig):
    """The options under `imitation.`: how an online learner uses `--demos`."""

    use_teacher: bool = True
    """Learn from the demonstrations. By default a trial in the environment drops those no better than random play."""
    use_rewards: bool = True
    """Learn from their rewards. By default that trial drops rewards that contradict the environment's."""
    weight: NonNegativeFloat | Points = 0.0
    """Weight of the imitation loss: a constant, or `[[step, weight], ...]`."""
    batch_size: PositiveInt = 256
    """Demonstrated steps per update, in cloning and in the imitation loss."""
    clone_updates: NonNegativeInt = 0
    """Updates of behaviour cloning before the first step in the environment."""
    clone_lr: PositiveFloat = 1e-3
    """Their learning rate, which decays to 0."""
    observation_noise: NonNegativeFloat = 0.0
    """Deviation of the noise on standardised observations while cloning."""
    exploration_std: NonNegativeFloat = 0.0
    """A Gaussian's starting deviation, as a fraction of that of the demonstrated actions; 0 lets imitation fit it."""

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
    """Discount."""
    num_envs: PositiveInt = 1
    """Environments per process. A function that gives a vector environment decides this itself."""
    vector_env: bool = False
    """Take the id's vector environment from `gymnasium.make_vec`, with `num_envs` copies."""
    critic_warmup_steps: NonNegativeInt = 0
    """Steps at the start during which only the critic learns, so that its first guesses do not spoil a clone."""
    imitation: ImitationConfig = ImitationConfig()

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | self.imitation.idle_options(task, self.model)

    @property
    def imitation_term(self) -> ImitationTerm:
        return ImitationTerm(self.imitation.weight, self.imitation.batch_size, self.imitation.exploration_std > 0)
