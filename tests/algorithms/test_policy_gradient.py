import numpy as np
import pytest
import torch

from offline_rl import Batch, OfflineRLError
from offline_rl.acting.collector import Collector
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms.on_policy import explained_variance
from offline_rl.learning.learner import Learner
from tests.envs import Counter
from tests.learners import batch_for, collect, make_algorithm

LSTM = {"model.use_lstm": True, "model.lstm_use_prev_action": True, "model.lstm_use_prev_reward": True}


def targets_with_value_ten(terminates, **options):
    """Six steps of reward 1, where episodes last four and every state is said to be worth 10."""
    options = {"gamma": 0.5, "lambda": 1.0, "normalize_rewards": False} | options
    a3c = make_algorithm("a3c", options, Counter.observation_space, Counter.action_space)
    torch.nn.init.zeros_(a3c.model.value_head.weight)
    torch.nn.init.constant_(a3c.model.value_head.bias, 10)
    return a3c.postprocess(Collector(lambda: Counter(4, terminates), ModelPolicy(a3c.model), 1, 0).collect(6))


@pytest.mark.parametrize("use_gae", [True, False])
def test_time_limits_and_fragment_ends_bootstrap_and_traces_stop_there(use_gae):
    batch = targets_with_value_ten(terminates=False, use_gae=use_gae)
    assert batch["value_targets"].tolist() == [2.5, 3, 4, 6, 4, 6]
    assert batch["advantages"].tolist() == [-7.5, -7, -6, -4, -6, -4]  # and A3C does not standardise them
    assert batch["vf_preds"].tolist() == [10] * 6


def test_terminations_do_not_bootstrap():
    assert targets_with_value_ten(terminates=True)["value_targets"].tolist() == [1.875, 1.75, 1.5, 1, 4, 6]


def test_without_a_critic_advantages_are_returns_and_targets_zero():
    batch = targets_with_value_ten(terminates=False, use_gae=False, use_critic=False)
    assert batch["advantages"].tolist() == [1.875, 1.75, 1.5, 1, 1.5, 1]
    assert not batch["value_targets"].any()
    with pytest.raises(OfflineRLError, match="use_gae needs a critic"):
        make_algorithm("a3c", {"use_critic": False})


def test_a_recurrent_bootstrap_continues_from_the_state():
    a3c = make_algorithm("a3c", LSTM | {"lambda": 0.0, "normalize_rewards": False})
    whole = a3c.postprocess(collect(a3c.model, 8))
    cut = a3c.postprocess(whole.rows(slice(2)))
    np.testing.assert_allclose(cut["value_targets"], whole["value_targets"][:2], rtol=1e-5)


@pytest.mark.parametrize("options", [{}, LSTM | {"model.max_seq_len": 3}])
def test_the_first_update_sees_the_policy_that_acted(options):
    ppo = make_algorithm("ppo", options | {"kl_coeff": 0.2})
    batch = batch_for(ppo)
    assert float(ppo.losses(batch).metrics["kl"].detach()) == pytest.approx(0, abs=1e-6)
    assert float(batch.mean(batch["advantages"])) == pytest.approx(0, abs=1e-6)
    assert float(batch.mean(batch["advantages"] ** 2)) == pytest.approx(1, abs=1e-5)


def test_large_value_errors_still_train_the_critic():
    ppo = make_algorithm("ppo")
    batch = batch_for(ppo)
    batch["value_targets"] += 500
    assert Learner(ppo, 1).update(batch).metrics["value_grad_gnorm"] > 100  # reported before clipping, too


def test_the_kl_coefficient_adapts():
    ppo = make_algorithm("ppo", {"kl_coeff": 0.2, "kl_target": 0.01})
    assert [
        ppo.after_round(0, [{"kl": torch.tensor(kl)}])["cur_kl_coeff"] for kl in (0.021, 0.01, 0.004)
    ] == pytest.approx([0.3, 0.3, 0.15])


def test_schedules_are_piecewise_linear_and_hold_their_last_value():
    options = {"lr_schedule": [[0, 1e-3], [100, 1e-4]], "entropy_coeff_schedule": [[0, 0.1], [200, 0]]}
    learner = Learner(make_algorithm("a3c", options), 1000)
    assert learner.advance(50) == pytest.approx({"cur_lr": 5.5e-4, "entropy_coeff": 0.075})
    assert float(learner.adams["policy"].lr) == pytest.approx(5.5e-4)
    assert float(learner.algorithm.entropy_coeff) == pytest.approx(0.075)
    assert learner.advance(900) == pytest.approx({"cur_lr": 1e-4, "entropy_coeff": 0})


def test_explained_variance_ignores_padding_and_survives_constant_targets():
    padded = Batch(value_targets=torch.tensor([[1.0, 3, 99]]), mask=torch.tensor([[1.0, 1, 0]]))
    assert explained_variance(padded, torch.tensor([[1.5, 2.5, 0]])) == 0.75
    assert explained_variance(padded, torch.tensor([[30.0, -30, 0]])) == -1
    assert explained_variance(Batch(value_targets=torch.ones(3)), torch.arange(3.0)) == 0
