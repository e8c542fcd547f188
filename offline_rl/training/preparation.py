"""Building a run's learner: scale the model to the data, then start it from another run or as a clone."""

import logging

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC, BCConfig
from offline_rl.algorithms.config import ImitationConfig, OnlineConfig
from offline_rl.algorithms.ddpg import DDPG
from offline_rl.data.demos import Demos
from offline_rl.models.model import Model, build_model
from offline_rl.seeding import derive_seed
from offline_rl.training.learner import Learner
from offline_rl.training.metrics import Averages
from offline_rl.training.optimizers import FlatAdam
from offline_rl.training.plan import Plan
from offline_rl.training.transfer import carry_critic, carry_policy

log = logging.getLogger(__name__)


def prepare_model(plan: Plan, demos: Demos | None) -> Model:
    config = plan.config
    model = build_model(*plan.spaces, config.model)
    if plan.init:
        carry_policy(model, plan.init)
    elif demos is not None:
        # These stay fixed from here on: moving them would shift the inputs under the clone.
        model.head.fit(demos["actions"])
        if config.model.normalize_observations:
            model.preprocess.update(demos["obs"])
    if demos is not None and isinstance(config, OnlineConfig) and config.imitation.exploration_std:
        model.head.set_exploration(demos["actions"], config.imitation.exploration_std)
    return model.to(plan.device)


def clone(model: Model, demos: Demos, config: ImitationConfig, seed: int) -> dict[str, float]:
    """Fit the policy to the demonstrations alone, and give the mean loss of the last tenth of the updates."""
    log.info("Cloning the demonstrations for %s updates.", f"{config.clone_updates:,}")
    fixed_spread = config.exploration_std > 0
    noise = config.observation_noise
    bc = BC(
        BCConfig(lr=config.clone_lr, final_lr_fraction=0.0, observation_noise=noise, fixed_spread=fixed_spread), model
    )
    reader = model.make_reader(demos, seed=derive_seed(seed, "clone"))
    adam, averages = FlatAdam(bc.parameter_groups()["policy"]), Averages()
    model.train()
    for update in range(config.clone_updates):
        adam.lr.fill_(bc.learning_rates(update, config.clone_updates)["policy"])
        loss = bc.losses(reader.next()).losses["policy"]
        adam.step(adam.gradient(loss))
        if update >= 0.9 * (config.clone_updates - 1):
            averages.add({"clone_loss": loss.detach()})
    model.eval()
    return averages.take()


def build_algorithm(plan: Plan, model: Model) -> Algorithm:
    return ALGORITHMS[plan.algorithm](plan.config, model).to(model.device).eval()


def prepare_learner(plan: Plan, model: Model) -> Learner:
    algorithm = build_algorithm(plan, model)
    if plan.init and carry_critic(algorithm, plan.init) and isinstance(algorithm, DDPG):
        algorithm.update_target(1.0)
    return Learner(algorithm, plan.task.steps, plan.task.demos, derive_seed(plan.seed, "imitation"))
