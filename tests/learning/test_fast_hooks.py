"""Users' code on the fast paths computes what it does on the plain one."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import offline_rl
from offline_rl import Model, OfflineRLWarning
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.numpy_actor import NumpyActor
from offline_rl.core.batch import object_column
from offline_rl.core.imports import name_of
from offline_rl.learning.learner import Learner
from offline_rl.learning.step import Step
from offline_rl.tracing import acceleration
from tests.helpers import ROOT
from tests.learners import TORQUE, VECTOR, batch_for, demos_for, flat, make_algorithm
from tests.training.test_conformance import MEMORY

DEMOS = ROOT / "datasets/pendulum-noisy.parquet"


def adding(losses, term):
    return {**losses, "policy": losses["policy"] + term}


class Counting(Model):
    calls = 0

    def custom_loss(self, losses, batch):
        self.calls += 1
        scaled = {name: loss * (1 + self.calls % 3) for name, loss in losses.items()}
        return adding(scaled, self(batch).features.square().mean()) if losses["policy"].item() > -9 else scaled


class Mixing(Model):
    def custom_loss(self, losses, batch):
        return {**losses, "policy": losses["policy"] * losses["value"], "value": losses["value"] + losses["policy"]}


class PenalisingGradients(Model):
    def custom_loss(self, losses, batch):
        slopes = torch.autograd.grad(losses["policy"], list(self.actor.parameters()), create_graph=True)
        return adding(losses, sum(slope.square().sum() for slope in slopes))


class Replacing(Model):
    def custom_loss(self, losses, batch):
        self.value_head.bias.data = self.value_head.bias.data + 0.1
        return losses


class Listening(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.actor.register_forward_hook(lambda module, inputs, outputs: setattr(self, "heard", outputs[0]))

    def custom_loss(self, losses, batch):
        return adding(losses, self.heard.square().mean())


class Reading(Model):
    traceable = True

    def custom_loss(self, losses, batch):
        if not hasattr(self, "reader"):
            self.reader = self.make_reader(demos_for(self), 8, seed=0)
        first, second = self.reader.next(), self.reader.next()
        self.term = (self(first).features - self(second).features).square().mean()
        return adding(losses, self.term)

    def metrics(self):
        return {"term": self.term, "constant": 2.0}


class ReadingFromTheStart(Reading):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reader = self.make_reader(DEMOS, 8, seed=0)


class Normalising(nn.Sequential):
    traceable = True

    def __init__(self, space):
        # A bias here would have no gradient but rounding, which Adam would enlarge.
        super().__init__(nn.Linear(space.shape[0], 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh())


class FalselyCounting(Model):
    traceable, calls = True, 0

    def custom_loss(self, losses, batch):
        self.calls += 1
        return adding(losses, (self.calls > 6) * self(batch).features.sum())


class FalselyBranching(Model):
    traceable = True

    def custom_loss(self, losses, batch):
        return adding(losses, self(batch).features.sum()) if batch["obs"][0, 0] > 0 else losses


class FalselyInNumPy(Model):
    traceable = True

    def custom_loss(self, losses, batch):
        return adding(losses, self(batch).features.sum() * float(batch["obs"].numpy()[0, 0]))


class FalselyInformed(Model):
    traceable = True

    def custom_loss(self, losses, batch):
        return adding(losses, self(batch).features.sum() * batch.info("flag").sum())


def trained(name, model, plain=False):
    algorithm = make_algorithm(name, {"model.custom_model": name_of(model), "imitation.weight": 0.5}, VECTOR, TORQUE)
    batch, learner = batch_for(algorithm), Learner(algorithm, 10, demos_for(algorithm.model))
    if plain:
        learner.step = Step(algorithm, learner.optimizers, learner.imitation, hooks=True)
        learner.advance(0)
    for step in range(10):
        batch["infos"] = object_column([{"flag": step > 7}] * batch.count)
        learner.update(batch.rows(np.random.default_rng(step).permutation(batch.count)))
    return learner, flat(x for x in algorithm.state_dict().values() if x.is_floating_point())


@pytest.fixture(autouse=True)
def trace_soon(monkeypatch):
    monkeypatch.setattr(acceleration, "CALLS_BEFORE_TRACING", 1)


@pytest.mark.parametrize("name", ["ppo", "a3c", "sac"])
@pytest.mark.parametrize("model", [Counting, Mixing, PenalisingGradients, Replacing, Reading, Normalising])
@pytest.mark.filterwarnings("error:.*trace")
def test_the_fast_update_is_the_plain_one(name, model):
    learner, weights = trained(name, model)
    assert learner.accelerator._replays
    assert weights == pytest.approx(trained(name, model, plain=True)[1], abs=2e-5)


@pytest.mark.parametrize("model", [Normalising, ReadingFromTheStart])
@pytest.mark.filterwarnings("error:.*trace")
def test_a_resumed_run_rounds_as_the_uninterrupted_one(model):
    options = {"model.custom_model": name_of(model), "final_lr_fraction": 1, "validation_fraction": 0}
    arguments = {"demos": DEMOS, "options": options}
    whole = offline_rl.train("bc", steps=12, out="whole", **arguments)
    offline_rl.train("bc", steps=6, out="parts", **arguments)
    parts = offline_rl.train("bc", steps=12, out="parts", resume=True)
    assert (flat(whole.load_model().parameters()) == flat(parts.load_model().parameters())).all()


def test_a_hook_with_state_runs_once_per_update():
    assert trained("td3", Counting)[0].algorithm.model.calls == 10


def test_networks_that_someone_listens_to_run_as_written():
    learner, _ = trained("ppo", Listening)
    assert learner.accelerator is None and not NumpyActor.supports(learner.algorithm.model)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (FalselyCounting, "model.calls changes"),
        (FalselyBranching, "looks at a tensor's values"),
        (FalselyInNumPy, "result differs"),
        (FalselyInformed, "reads `infos`"),
    ],
)
def test_a_false_declaration_is_named_and_changes_nothing(model, reason):
    with pytest.warns(OfflineRLWarning, match=f"does not hold.*{reason}"):
        _, weights = trained("ppo", model)
    assert (weights == trained("ppo", model, plain=True)[1]).all()


def test_numpy_acts_for_a_model_that_only_adds_a_loss():
    model = make_algorithm("ppo", {"model.custom_model": name_of(Counting)}, VECTOR, TORQUE).model
    assert NumpyActor.supports(model)
    model.actor.post = nn.Sequential(model.actor.post, nn.ELU())
    assert not NumpyActor.supports(model)


@pytest.mark.parametrize(
    ("name", "options"), [("bc", MEMORY), ("bc", {"model.custom_model": Normalising}), ("flow", {})]
)
@pytest.mark.filterwarnings("error:.*trace")
def test_a_traced_policy_acts_as_the_plain_one_and_can_be_copied(name, options):
    run = offline_rl.train(name, demos=DEMOS, steps=2, out="run", options=options)
    policy, plain, observations = run.load_policy(), ModelPolicy(run.load_model()), offline_rl.load(DEMOS)["obs"][:20]
    plain._accelerator = plain._numpy_actor = None
    agent, expected = plain.agent(), [policy(obs) for obs in observations]
    assert np.array([agent(obs) for obs in observations]) == pytest.approx(np.array(expected), abs=1e-6)
    around_encoder = policy.policy._numpy_actor
    assert (around_encoder.accelerator if around_encoder else policy.policy._accelerator)._replays
    for other in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        other.reset()
        assert np.array_equal([other(obs) for obs in observations], expected)


@pytest.mark.parametrize("options", [{}, MEMORY])
def test_episodes_side_by_side_are_those_played_one_by_one(options):
    options = options | {"evaluation_duration": 5, "evaluation_interval": 2, "report_interval": 2}
    arguments = {"env": "CartPole-v1", "demos": ROOT / "datasets/cartpole-expert.parquet", "steps": 2}
    rows = [
        offline_rl.train("bc", out=f"run{count}", options=options | {"evaluation_envs": count}, **arguments).metrics()
        for count in (1, 3, 0)
    ]
    assert len({(row["evaluation/return_mean"], row["evaluation/return_std"]) for *_, row in rows}) == 1
