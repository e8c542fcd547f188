"""The phases of learning in an environment: clone, warm up the critic, then learn with a fading imitation term."""

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC, BCConfig
from offline_rl.algorithms.config import OnlineConfig, Task
from offline_rl.core import spaces
from offline_rl.data.demos.gathering import Demos
from offline_rl.models.imitation import ImitationTerm
from offline_rl.models.model import Model
from offline_rl.readers.demonstrations import sample


class Online(Algorithm):
    config: OnlineConfig

    @classmethod
    def fit_model(cls, config: OnlineConfig, model: Model, demos: Demos, is_new: bool) -> None:
        super().fit_model(config, model, demos, is_new)
        if config.imitation.exploration_std:
            model.head.set_exploration(model.turned_actions(sample(demos)), config.imitation.exploration_std)

    @classmethod
    def pretraining(cls, config: OnlineConfig, model: Model) -> tuple[Algorithm, int] | None:
        imitation = config.imitation
        cloning = BCConfig(
            lr=imitation.clone_lr,
            train_batch_size=imitation.batch_size,
            final_lr_fraction=0.0,
            observation_noise=imitation.observation_noise,
            fixed_spread=imitation.exploration_std > 0,
            bfloat16=config.bfloat16,
        )
        return (BC(cloning, model), imitation.clone_updates) if imitation.clone_updates else None

    def imitation(self) -> ImitationTerm:
        config = self.config.imitation
        return ImitationTerm(config.weight, config.batch_size, fixed_spread=config.exploration_std > 0)


def smoothing_for_cloning(task: Task) -> float:
    """Noise that follows the observations' spacing: sparse data needs a smooth clone, and dense data a sharp one."""
    assert task.demos is not None
    return round(0.19 * task.demos.steps ** (-1 / spaces.flat_size(task.observation_space)), 2)
