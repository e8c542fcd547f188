"""What the trainer asks of a loop, and what the loops of the built-in algorithms share."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from torch import Tensor

from offline_rl.acting.evaluation import Evaluation
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import Agent, TrainablePolicy
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.on_policy import OnPolicy
from offline_rl.algorithms.sources import Source
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.seeding import derive_seed
from offline_rl.learning.learner import Learner
from offline_rl.models.frozen_features import encoded
from offline_rl.models.model import Model, build_model
from offline_rl.models.targets import Targets
from offline_rl.training import chunks, goals
from offline_rl.training.averages import Averages
from offline_rl.training.collectors import Share, start_collecting
from offline_rl.training.plan import Plan
from offline_rl.training.preparation import prepare_learner, prepare_model, pretrain

log = logging.getLogger(__name__)


class Loop:
    saved: tuple[str, ...] = ("steps", "seconds", "episodes", "latest", "averages", "recent_episodes")
    """The attributes that it takes to go on: plain values, or parts with a `state_dict`."""
    gather: Callable[[int], Share]
    """Takes so many steps in the environments, in a loop that collects."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config
        self.steps = 0
        self.seconds = 0.0
        """Time spent training."""
        self.starts_trained = plan.init is not None
        self.trained_on = plan.task.demos
        """The demonstrations that it learns from, without any that it holds out."""
        self.averages = Averages()
        self.latest: dict[str, float] = {}
        """Metrics that are reported as they stand, not averaged."""
        self.episodes = 0
        self.recent_episodes: list[tuple[float, int]] = []
        self.resources = contextlib.ExitStack()
        self.close = self.resources.close

    @property
    def remaining(self) -> int:
        return self.plan.task.steps - self.steps

    @property
    def compile_seconds(self) -> float:
        """The part of the time in `iterate` that went into tracing and compiling."""
        return 0.0

    def iterate(self) -> None:
        """Do the smallest unit of work, and move `steps` on."""
        raise NotImplementedError

    def agent(self) -> Agent:
        raise NotImplementedError

    def finish(self, evaluate: Callable[[], Evaluation] | None) -> None:
        """Before the last row, make the choices that need no training, with an environment if there is one."""

    def weights(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        raise NotImplementedError

    def frozen(self) -> list[Tensor]:
        """Weights that are not expected to change, and so are stored once."""
        return []

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in self.saved}
        return {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.starts_trained = False
        for name in self.saved:
            if hasattr(part := getattr(self, name), "state_dict"):
                part.load_state_dict(state[name])
            elif part is not None:
                setattr(self, name, state[name])

    def collect(self, steps: int) -> Batch:
        collected, finished = self.gather(min(steps, self.remaining))
        self.count_episodes(finished)
        return collected

    def count_episodes(self, finished: list[tuple[float, int]]) -> None:
        self.episodes += len(finished)
        self.recent_episodes = [*self.recent_episodes, *finished][-100:]

    def report(self) -> dict[str, float]:
        """The metrics since the last report."""
        metrics = self.averages.take() | self.latest
        if self.episodes:
            returns, lengths = np.mean(self.recent_episodes, axis=0).tolist()
            metrics |= {"episodes": self.episodes, "episode_reward_mean": returns, "episode_len_mean": lengths}
        return metrics


class LearnerLoop(Loop):
    saved = (*Loop.saved, "learner")
    learner: Learner

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.hindsight = goals.open_hindsight(plan, self.resources)

    @property
    def compile_seconds(self) -> float:
        return self.learner.compile_seconds

    @property
    def acting_model(self) -> Model:
        """The one that is evaluated and saved."""
        return getattr(self.learner.algorithm, "acting_model", self.learner.algorithm.model)

    def agent(self) -> Agent:
        return ModelPolicy(self.acting_model).agent()

    def finish(self, evaluate: Callable[[], Evaluation] | None) -> None:
        if self.config.model.chunks.length and not self.config.model.chunks.executed:
            chunks.choose_executed(self.learner.algorithm.model, self.acting_model, evaluate)

    def weights(self) -> dict[str, Any]:
        parts = dict(self.learner.algorithm.named_children()) | {"model": self.acting_model}
        return {name: part.state_dict() for name, part in parts.items() if not isinstance(part, Targets)}

    def frozen(self) -> list[Tensor]:
        return [parameter for parameter in self.learner.algorithm.model.parameters() if not parameter.requires_grad]

    def report(self) -> dict[str, float]:
        return {"updates": self.learner.updates, "compile_seconds": self.compile_seconds} | super().report()


class OnlineLoop(LearnerLoop):
    """Clones first if it is asked to, and says when each later phase begins."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        demos = plan.task.demos
        self.model = prepare_model(plan, demos)
        in_imitation = None
        if self.hindsight and self.config.hindsight.in_imitation:
            in_imitation = dataclasses.replace(self.hindsight, share=1.0)
        if demos is not None and plan.resumed_at is None and (first := plan.kind.pretraining(self.config, self.model)):
            algorithm, updates = first
            cloning = pretrain(algorithm, updates, demos, plan.seed, in_imitation)
            self.seconds, self.starts_trained = cloning.pop("seconds"), True
            self.averages.add(cloning)
        elif demos is not None and plan.resumed_at is None and plan.task.given.get("imitation.clone_updates"):
            warn(f"The option 'imitation.clone_updates' has no effect, because {plan.algorithm} has no pretraining.")
        self.learner = prepare_learner(plan, self.model, demos)
        if self.learner.imitation:
            self.learner.reader.relabel(in_imitation)
        if plan.kind.source is not Source.REPLAY and self.learner.algorithm.batch_transform():
            raise OfflineRLError(f"{plan.algorithm} draws no stored steps for a batch_transform. Use postprocess.")
        self.latest = self.learner.advance(0)
        self._phase = ""

    def advance_schedules(self) -> None:
        self.latest |= self.learner.advance(self.steps)
        if "policy" in self.learner.algorithm.frozen_groups(self.steps, 0):
            phase = "Warming up the critic"
        elif self.latest.get("imitation_weight"):
            phase = "Learning from rewards and demonstrations"
        else:
            phase = "Learning from rewards"
        if phase != self._phase:
            log.info("%s, from step %s.", phase, f"{self.steps:,}")
            self._phase = phase

    def start_collecting(self, keeps_infos: bool = False) -> None:
        plan, keeps_infos = self.plan, keeps_infos or self.model.reads_whole_batch
        self.explorer = plan.kind.explorer(self.config, self.model, derive_seed(plan.acting_seed, "policy"))
        for_workers = functools.partial(_explorer, plan.kind, plan.spaces, self.config)
        self.gather = start_collecting(plan, self.explorer, for_workers, keeps_infos, self.resources)

    def collect(self, steps: int) -> Batch:
        if hasattr(self.explorer, "advance"):
            self.latest |= self.explorer.advance(self.steps)
        collected = self.encoded(super().collect(steps))
        self.track_rewards(collected)
        return collected

    def encoded(self, steps: Batch) -> Batch:
        return encoded(self.model, steps, scales_move=tracks_observations(self.plan))

    def track_rewards(self, batch: Batch) -> None:
        if isinstance(self.learner.algorithm, OnPolicy):
            self.learner.algorithm.observe(batch)

    def track_observations(self, batch: Batch) -> None:
        if tracks_observations(self.plan):
            self.model.preprocess.update(batch["obs"])


def tracks_observations(plan: Plan) -> bool:
    """A skilled policy keeps the statistics that it was trained with."""
    return plan.config.model.normalize_observations and not plan.task.starts_skilled


def _explorer(kind: type[Algorithm], both: tuple[Space, Space], config: Any, seed: int) -> TrainablePolicy:
    return kind.explorer(config, build_model(*both, config.model), seed)
