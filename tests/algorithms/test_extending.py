"""What docs/extending.md offers to someone outside the package."""

import inspect
import shutil

import pytest
import torch

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.algorithms import ALGORITHMS, BC, Algorithm, Objective, OffPolicy, ParameterGroup, Source
from offline_rl.algorithms.losses import td_loss, td_target
from offline_rl.learning.learner import Learner
from tests.helpers import ROOT, process
from tests.learners import batch_for, flat, make_algorithm, tiny
from tests.models.test_custom_loss import hooked

DEMOS = ROOT / "datasets/pendulum-noisy.parquet"


class Sarsa(OffPolicy):
    @classmethod
    def defaults(cls, task):
        recipe = {"demo_fraction": 0.25, "imitation.clone_updates": 3, "imitation.weight": 2.0}
        return super().defaults(task) | (recipe if task.demos is not None else {})

    def postprocess(self, collected):
        return offline_rl.Batch(collected, rewards=0 * collected["rewards"] + 1)

    def prepare(self, episodes):
        return episodes.with_columns(rewards=0 * episodes["rewards"] + 3)

    def losses(self, batch, wanted=()):
        with torch.no_grad():
            following = offline_rl.Batch(obs=batch["new_obs"])
            next_values = self.target_values(following, self.model.distribution(following).sample())
        errors = self.model.critic_values(batch) - td_target(batch["rewards"], batch["discounts"], next_values)
        improving = -self.model.critic_values(batch, self.model.distribution(batch).sample())[0]
        losses = {"value": batch.mean(td_loss(errors)), "policy": batch.mean(improving)}
        return Objective(losses, {"reward": batch.mean(batch["rewards"])})


@pytest.mark.parametrize("workers", [0, 1])
def test_an_off_policy_learner_is_one_class_with_or_without_a_registration(workers, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "sarsa", Sarsa)
    task = {"env": "Pendulum-v1", "demos": DEMOS, "out": "run", "workers": workers, "options": tiny("sarsa")}
    algorithm = Sarsa if workers else "sarsa"
    offline_rl.train(algorithm, steps=16, **task)
    first, *_, last = offline_rl.train(algorithm, steps=32, resume=True, **task).metrics()
    assert first["clone_loss"] and (last["steps"], last["imitation_weight"], last["replay_size"]) == (32, 2, 32)
    assert last["reward"] == pytest.approx(0.75 * 1 + 0.25 * 3)
    assert offline_rl.export("run", "policy.pt2")["outputs"][0]["shape"] == ["batch", 1]


@pytest.mark.parametrize("name", ["td3", "iql", "cql"])
def test_the_hook_can_train_the_critics(name):
    found = []
    for weight in (0, 1):
        algorithm = hooked(name)
        model, batch = algorithm.model, batch_for(algorithm)
        model.hook = lambda x, batch, w=weight, m=model: {**x, "value": x["value"] + w * m.critic_values(batch).mean()}
        found.append(Learner(algorithm, 10).gradients(batch).gradients["value"])
    assert model.critic_values(batch).shape == (2, batch.count)
    expected = flat(torch.autograd.grad(model.critic_values(batch).mean(), list(algorithm.critic.parameters())))
    assert (found[1] - found[0])[: len(expected)].numpy() == pytest.approx(expected, abs=1e-5)
    assert not any("critic" in key for key in model.state_dict())


def test_without_critics_the_hook_is_told_so():
    ppo = make_algorithm("ppo")
    with pytest.raises(OfflineRLError, match="Q-networks"):
        ppo.model.critic_values(batch_for(ppo))


def test_train_spells_out_the_arguments_of_the_trainer():
    ours, theirs = (dict(inspect.signature(x).parameters) for x in (offline_rl.train, offline_rl.Trainer))
    assert ours.pop("seeds") and ours.pop("sweep") and ours.pop("explain") and ours == theirs


def test_an_algorithm_has_few_members():
    members = {name for name in dir(Algorithm) if not name.startswith("_")} - set(dir(torch.nn.Module))
    assert len(members) <= 18


def test_the_earlier_name_of_frozen_groups_is_refused():
    with pytest.raises(OfflineRLError, match="frozen_groups"):
        type("Old", (BC,), {"resting_groups": lambda self, steps, updates: set()})


@pytest.mark.parametrize("batches", [Source.LOGS, Source.ROLLOUTS, Source.FRAGMENTS, Source.REPLAY])
def test_a_direct_subclass_gets_the_options_of_its_source(batches):
    class Direct(Algorithm):
        source = batches

        class Config(Algorithm.Config):
            rate: float = 0.01

        def parameter_groups(self):
            return {"policy": ParameterGroup(list(self.model.parameters()))}

        def learning_rates(self, steps, total_steps):
            return {"policy": self.config.rate}

        def losses(self, batch, wanted=()):
            loss = -batch.mean(self.model.distribution(batch).log_prob(batch["actions"]))
            return Objective({"policy": loss}, {"loss": loss})

    options = {"rate": 0.02, "evaluation_interval": 0}
    options |= {"num_steps_sampled_before_learning_starts": 0} if batches is Source.REPLAY else {}
    run = offline_rl.train(Direct, env="Pendulum-v1", demos=DEMOS, steps=8, out="run", workers=0, options=options)
    last = run.metrics()[-1]
    assert last["cur_lr"] == 0.02 and last["updates"] and run.load_policy()([1, 0, 0]).shape == (1,)


def test_a_subclass_of_bc_prepares_its_episodes():
    class Still(BC):
        def prepare(self, episodes):
            return episodes.with_columns(actions=0 * episodes["actions"] + 1.5)

    run = offline_rl.train(Still, demos=DEMOS, steps=150, out="run", options={"lr": 0.01})
    assert run.load_policy()([1, 0, 0])[0] == pytest.approx(1.5, abs=0.3)


def test_the_command_line_trains_and_resumes_the_example_and_its_policy_needs_no_code():
    shutil.copy(ROOT / "examples/awac.py", "awac.py")
    done = process("train", "awac:AWAC", "--demos", DEMOS, "--steps", 4, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert offline_rl.load_policy("run")([1, 0, 0]).shape == (1,)
    run = offline_rl.train("awac:AWAC", steps=8, out="run", resume=True)
    assert (run.metrics()[-1]["steps"], run.settings["recipe"]) == (8, "long-window")
