"""Building a run's learner: scale the model to the data, then start it from another run or as a clone."""

import logging
import time
from collections.abc import Sequence

from offline_rl.algorithms.base import Algorithm, batch_shape
from offline_rl.algorithms.config import OnlineConfig
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos.gathering import Demos
from offline_rl.learning.learner import Learner
from offline_rl.models.frozen_features import with_features
from offline_rl.models.model import Model, build_model
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.hindsight import Hindsight
from offline_rl.readers.reader import Reader
from offline_rl.training import chunks
from offline_rl.training.averages import Averages
from offline_rl.training.plan import Plan
from offline_rl.training.transfer import carry_critic, carry_policy

log = logging.getLogger(__name__)


def prepare_model(plan: Plan, demos: Demos | None) -> Model:
    model = build_model(*plan.spaces, plan.config.model, plan.names)
    if plan.init:
        carry_policy(model, plan.init)
    elif demos is not None:  # the scales stay fixed from here on: moving them would shift the inputs under a clone
        model.fit_scales(sample(demos))
    if demos is not None and model.config.chunks.length and not model.head.chosen_length:
        chunks.fit_head(model, demos)
    if demos is not None and isinstance(plan.config, OnlineConfig) and (std := plan.config.imitation.exploration_std):
        model.head.set_exploration(model.turned_actions(sample(demos)), std)
    return model.to(plan.device)


def pretrain(
    algorithm: Algorithm, updates: int, demos: Demos, seed: int, hindsight: Hindsight | None = None
) -> dict[str, float]:
    """Fit the policy to the demonstrations alone. Gives the loss over the last tenth, and the seconds spent."""
    log.info("Cloning the demonstrations for %s updates.", f"{updates:,}")
    started, averages = time.perf_counter(), Averages()
    algorithm.to(algorithm.model.device).eval()
    algorithm.fit(demos)
    learner = Learner(algorithm, updates, demos, derive_seed(seed, "imitation"), hooks=False)
    reader = reader_for(algorithm, demos, algorithm.config.train_batch_size, derive_seed(seed, "clone"))
    reader.relabel(hindsight)
    for update in range(updates):
        learner.advance(0, rates_at=update)
        loss = learner.update(reader.next()).metrics.get("policy_loss")
        if loss is not None and update >= 0.9 * (updates - 1):
            averages.add({"clone_loss": loss})
    return averages.take() | {"seconds": time.perf_counter() - started - learner.compile_seconds}


def reader_for(algorithm: Algorithm, demos: Demos, batch_size: int, seed: int, further: Sequence[str] = ()) -> Reader:
    """Of recorded steps as the algorithm's losses take them."""
    prepares = getattr(algorithm, "prepares", type(algorithm).prepare is not Algorithm.prepare)
    model, prepare = algorithm.model, algorithm.prepare if prepares else None  # that needs whole episodes in memory
    columns = (*algorithm.columns, *further, *("rewards",) * model.is_recurrent)
    return Reader(
        demos,
        batch_size,
        seed=seed,
        device=model.device,
        shape=batch_shape(algorithm),
        columns=columns,
        prepare=with_features(model, prepare),
        transform=algorithm.batch_transform(),
    )


def build_algorithm(plan: Plan, model: Model) -> Algorithm:
    return plan.kind(plan.config, model).to(model.device).eval()


def prepare_learner(plan: Plan, model: Model, demos: Demos | None) -> Learner:
    algorithm = build_algorithm(plan, model)
    if demos is not None:
        algorithm.fit(demos)
        if (normalizer := getattr(algorithm, "reward_normalizer", None)) and plan.config.demo_fraction:
            normalizer.start_from(demos)
    if plan.init:
        carry_critic(algorithm, plan.init)
    seed = derive_seed(plan.seed, "imitation")
    return Learner(algorithm, plan.task.steps, demos, seed, compile=plan.compile, replicas=plan.replicas)
