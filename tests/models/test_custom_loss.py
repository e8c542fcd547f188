import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import offline_rl
from offline_rl import ImitationModel, Model, ModelConfig, OfflineRLError
from offline_rl.algorithms import ALGORITHMS
from offline_rl.learning.learner import Learner
from tests.learners import VECTOR, batch_for, demos_for, flat, make_algorithm, tiny

EVERY_ALGORITHM = pytest.mark.parametrize("name", ALGORITHMS)


class Hooked(Model):
    """Its custom loss is whatever function a test gives it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extra, self.calls, self.hook = torch.nn.Parameter(torch.ones(())), [], lambda losses, batch: losses

    def custom_loss(self, losses, batch):
        self.calls.append((set(losses), set(batch), self.training))
        return self.hook(losses, batch)


class OwnOptimizer(Hooked):
    def custom_optimizers(self):
        return {"extra": torch.optim.SGD([self.extra], lr=0.25)}


def hooked(name, kind=Hooked, **options):
    return make_algorithm(name, {"model.custom_model": f"{__name__}:{kind.__name__}", **options})


@EVERY_ALGORITHM
def test_the_hook_runs_once_per_update_in_training_mode_with_every_loss(name):
    algorithm = hooked(name)
    learner, batch = Learner(algorithm, 1000), batch_for(algorithm)
    for _ in range(3):
        learner.update(batch)
    assert algorithm.model.calls == [(set(learner.adams), set(batch), True)] * 3
    assert {"obs", "actions", "rewards", "new_obs", "terminateds"} <= set(batch)
    assert not algorithm.model.training


@EVERY_ALGORITHM
def test_a_loss_can_have_its_own_optimizer(name):
    algorithm = hooked(name, OwnOptimizer)
    algorithm.model.hook = lambda losses, batch: {**losses, "extra": algorithm.model.extra**2}
    batch = batch_for(algorithm)
    assert Learner(algorithm, 1000).update(batch).metrics["loss/extra"] > 0
    assert algorithm.model.extra.item() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda losses, batch: {**losses, "extra": losses["policy"]}, "no optimizer minimises"),
        (lambda losses, batch: list(losses.values()), "must return a dict"),
        (lambda losses, batch: {**losses, "policy": batch["obs"]}, "scalar tensor"),
    ],
)
def test_mistakes_in_the_hook_are_named(hook, message):
    ppo = hooked("ppo")
    ppo.model.hook = hook
    with pytest.raises(OfflineRLError, match=message):
        Learner(ppo, 1000).update(batch_for(ppo))


@pytest.mark.parametrize("name", ["ppo", "a3c", "ddpg"])
def test_the_imitation_term_reaches_the_policy_once_and_the_critic_never(name):
    """A3C sums over steps, so there the term is scaled by their number."""
    found = []
    for weight in (0.0, 10.0):
        algorithm = make_algorithm(name, {"imitation.weight": weight})
        batch, demos = batch_for(algorithm), demos_for(algorithm.model)
        learner = Learner(algorithm, 1000, demos, seed=5)
        gradients, metrics, _ = learner.gradients(batch)
        found.append(gradients)
    imitation_loss = ImitationModel(algorithm.model, demos, seed=5).imitation_loss()
    expected = 10 * (batch.count if name == "a3c" else 1) * learner.adams["policy"].gradient(imitation_loss)
    torch.testing.assert_close(found[1]["policy"] - found[0]["policy"], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found[1]["value"], found[0]["value"])
    assert metrics["model/imitation_loss"] == imitation_loss


def test_the_wrapper_mixes_as_rllibs_example_does_with_a_fresh_batch_each_time():
    model = make_algorithm("bc", {"model.weight_init": "xavier"}).model
    demos_for(model).save("demos.jsonl")
    wrapper = ImitationModel(model, input_files="demos.jsonl", batch_size=4, seed=0)
    assert wrapper.metrics() == {}
    seen = []
    for _ in range(2):
        losses = wrapper.custom_loss({"policy": torch.tensor(2.0), "value": torch.tensor(3.0)}, offline_rl.Batch())
        metrics = wrapper.metrics()
        assert (losses["policy"], losses["value"]) == (2 + 10 * metrics["imitation_loss"], 3)
        assert torch.is_tensor(metrics["policy_loss"]) and metrics["policy_loss"] == 2
        seen.append(metrics["imitation_loss"])
    assert seen[0] != seen[1]


def test_a_pass_over_demonstrations_leaves_earlier_outputs_alone():
    ppo = make_algorithm("ppo")
    batch, wrapper = batch_for(ppo), ImitationModel(ppo.model, demos_for(ppo.model))
    output = wrapper(batch)
    keys = set(batch)
    wrapper.imitation_loss()
    torch.testing.assert_close(output.value, ppo.model(batch).value)
    assert set(batch) == keys


@pytest.mark.parametrize(
    ("space", "uniform_nll"),
    [
        (Discrete(3, start=-1), np.log(3)),
        (MultiDiscrete([2, 5], start=[1, -2]), np.log(10)),
        (MultiDiscrete([[2, 3], [2, 2]]), np.log(24)),
        (MultiBinary([2, 2]), np.log(16)),
        (Dict(a=Discrete(2), b=Tuple([MultiBinary(1), Discrete(3)])), np.log(12)),
    ],
    ids=str,
)
def test_imitation_loss_is_the_negative_log_likelihood(space, uniform_nll):
    model = Model(Dict(x=VECTOR, y=Tuple([Discrete(2)])), space)
    for parameter in model.head.parameters():
        torch.nn.init.zeros_(parameter)
    assert ImitationModel(model, demos_for(model)).imitation_loss().item() == pytest.approx(uniform_nll)


def test_a_deterministic_policy_is_cloned_by_squared_error_in_normalised_units():
    model = Model(VECTOR, Box(0, 20, (2,)), ModelConfig(action_distribution="deterministic"))
    torch.nn.init.zeros_(model.head.parts[0].mean.weight)
    demos = demos_for(model).with_columns(actions=np.tile(np.float32([20, 5]), (20, 1)))
    assert ImitationModel(model, demos).imitation_loss().item() == (1**2 + 0.5**2) / 2


@pytest.mark.parametrize("name", ["ppo", "a3c", "ddpg"])
def test_the_hook_is_handed_means_and_a_term_changes_the_step(name):
    moved = []
    for weight in (0, 100):
        algorithm = hooked(name)
        model = algorithm.model
        model.hook = lambda losses, batch, w=weight, m=model: {**losses, "policy": losses["policy"] + w * m.extra}
        Learner(algorithm, 1000).update(batch_for(algorithm))
        moved.append(flat([model.extra])[0] != 1)
    assert moved == [False, True]


class ReadsInfos(Model):
    def custom_loss(self, losses, batch):
        # The environment's observation is its step count before the step, and its info the count after it.
        self.misalignment = batch.sum((batch.info("t") - 1 - batch["obs"][..., 0]).abs())
        self.rank = batch.info("t").ndim
        return losses

    def metrics(self):
        return {"misalignment": self.misalignment, "rank": self.rank}


@pytest.mark.parametrize("name", ["ppo", "a3c", "td3"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_infos_arrive_aligned_with_observations(name, recurrent):
    options = tiny(name, **{"model.custom_model": ReadsInfos, "model.use_lstm": recurrent, "model.max_seq_len": 3})
    run = offline_rl.train(name, env="tests.envs:Counter", steps=32, out="run", workers=0, options=options)
    row = run.metrics()[-1]
    assert (row["model/misalignment"], row["model/rank"]) == (0, 1 + recurrent)


class NeedsInfos(Model):
    def custom_loss(self, losses, batch):
        demos = self.make_reader(demos_for(Model(self.observation_space, self.action_space))).next()
        assert batch["infos"].shape == batch["rewards"].shape
        assert not batch.info("absent").any() and demos.info("absent", 2).tolist() == [2] * demos.count
        return losses


@pytest.mark.parametrize("name", ["bc", "marwil", "td3bc", "iql", "cql"])
def test_data_without_infos_gives_empty_ones(name):
    demos, options = demos_for(make_algorithm(name).model), {"model.custom_model": NeedsInfos}
    assert offline_rl.train(name, demos=demos, steps=1, out="run", options=options).metrics()[0]["updates"] == 1


@EVERY_ALGORITHM
@pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")
def test_a_term_on_the_value_trains_it(name):
    algorithm = hooked(name)
    model, before = algorithm.model, flat(algorithm.model.value_head.parameters())
    model.hook = lambda losses, batch: {key: x + model(batch).value.mean() for key, x in losses.items()}
    Learner(algorithm, 1000).update(batch_for(algorithm))
    assert flat(model.value_head.parameters())[-1] != before[-1]


def test_a_term_that_trains_nothing_is_refused():
    td3 = hooked("td3")
    td3.model.hook = lambda losses, batch: {**losses, "policy": losses["policy"] + td3.model(batch).value.mean()}
    with pytest.raises(offline_rl.OfflineRLError, match=r"model.value_head, .* losses\['value'\]"):
        Learner(td3, 1000).update(batch_for(td3))


def test_a_parameter_whose_data_the_hook_replaces_goes_on_learning():
    bc = hooked("bc")

    def hook(losses, batch):
        bc.model.extra.data = bc.model.extra.data.clamp(max=0.5)
        return {"policy": losses["policy"] + bc.model.extra}

    bc.model.hook, learner = hook, Learner(bc, 1000)
    for _ in range(3):
        learner.update(batch_for(bc))
    assert bc.model.extra.item() == pytest.approx(0.5 - 3 * bc.config.lr)


class HalfFrozen(torch.nn.Sequential):
    def __init__(self, observation_space):
        frozen = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4, affine=False))
        super().__init__(frozen.requires_grad_(False), torch.nn.BatchNorm1d(4))


@EVERY_ALGORITHM
def test_only_the_frozen_part_of_an_encoder_keeps_its_statistics(name):
    algorithm = hooked(name, HalfFrozen)
    Learner(algorithm, 1000).update(batch_for(algorithm))
    norms = [part for part in algorithm.modules() if isinstance(part, torch.nn.BatchNorm1d)]
    assert not any(norm.running_mean.any() for norm in norms if not norm.affine)
    assert algorithm.model.actor.encoder[1].running_mean.any()
