"""Building a run's learner: scale the model to the data, then start it from another run or as a clone."""

import logging
import time

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC, BCConfig
from offline_rl.algorithms.config import OnlineConfig
from offline_rl.algorithms.q_learning import QLearning
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos import Demos
from offline_rl.learning.learner import Learner
from offline_rl.models.model import Model, build_model
from offline_rl.training.averages import Averages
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


def clone(plan: Plan, model: Model, demos: Demos) -> dict[str, float]:
    """Fit the policy to the demonstrations alone. Gives the loss over the last tenth, and the seconds spent."""
    config, started = plan.config.imitation, time.perf_counter()
    log.info("Cloning the demonstrations for %s updates.", f"{config.clone_updates:,}")
    cloning = BCConfig(
        lr=config.clone_lr,
        final_lr_fraction=0.0,
        observation_noise=config.observation_noise,
        fixed_spread=config.exploration_std > 0,
        bfloat16=plan.config.bfloat16,
    )
    learner, averages = Learner(BC(cloning, model), config.clone_updates, hooks=False), Averages()
    reader = model.make_reader(demos, seed=derive_seed(plan.seed, "clone"))
    for update in range(config.clone_updates):
        learner.advance(update)
        loss = learner.update(reader.next()).metrics.get("policy_loss")
        if loss is not None and update >= 0.9 * (config.clone_updates - 1):
            averages.add({"clone_loss": loss})
    return averages.take() | {"seconds": time.perf_counter() - started - learner.compile_seconds}


def build_algorithm(plan: Plan, model: Model) -> Algorithm:
    return ALGORITHMS[plan.algorithm](plan.config, model).to(model.device).eval()


def prepare_learner(plan: Plan, model: Model) -> Learner:
    algorithm = build_algorithm(plan, model)
    if plan.init and carry_critic(algorithm, plan.init) and isinstance(algorithm, QLearning):
        algorithm.update_target(1.0)
    seed = derive_seed(plan.seed, "imitation")
    return Learner(algorithm, plan.task.steps, plan.task.demos, seed, compile=plan.compile, team=plan.team)
