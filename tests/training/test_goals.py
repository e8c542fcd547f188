"""Hindsight: relabelled batches hold what the environment would have given under their new goal."""

import contextlib
import logging

import gymnasium
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import BatchShape, Dataset, OfflineRLError, Reader
from offline_rl.core.goals import GoalRules
from offline_rl.models.config import ModelConfig
from offline_rl.models.preprocessing import Preprocessor
from offline_rl.readers.hindsight import Hindsight
from offline_rl.training.loops import make_loop
from tests.goal_envs import Bits, Continuing, Dense, Drift, Point, StatedEnd, Tolled, doubled, path
from tests.helpers import refused
from tests.learners import batch_for, make_algorithm, tiny
from tests.runs.test_resume import assert_same_run, stop_after

SHARE = "hindsight.share"
NO_UPDATES = {"num_steps_sampled_before_learning_starts": 10_000, "imitation.clone_updates": 0}
MEMORY = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 3, "model.burn_in": 2}
pytestmark = pytest.mark.filterwarnings("ignore:The option .* has no effect")


def recorded(env, episodes=30):
    offline_rl.record(env, "random", episodes=episodes, out="demos.parquet", overwrite=True)
    return offline_rl.load("demos.parquet")


def without(data, *columns):
    return Dataset.from_arrays(data.batch.without(*columns), data.observation_space, data.action_space)


def loop_of(name, steps=1, options=None, **arguments):
    trainer = offline_rl.Trainer(name, steps=steps, out="run", options=options, **arguments)
    with contextlib.closing(make_loop(trainer._plan)) as loop:
        while loop.remaining > 0 and trainer._plan.kind.source.is_online:
            loop.iterate()
    return loop


def explained(name, env, options=None, **arguments):
    return offline_rl.train(name, env=env, steps=1000, options=options, explain=True, **arguments)


def last_steps(*observations):
    """By episode, the time of its last stored step."""
    return {
        int(episode): int(t) for episode, t in sorted(np.concatenate([x["observation"] for x in observations]).tolist())
    }


def assert_as_played(batch, env, last, n_step=3, gamma=0.5):
    """Plays each row again with its new goal. Gives the kinds of row that occurred."""
    made, kinds = env(), set()
    for row in map(batch.rows, range(batch.count)):
        (episode, t), goal = map(int, row["obs"]["observation"]), row["obs"]["desired_goal"].numpy()
        made.reset(seed=0)
        made.unwrapped.episode, made.unwrapped.t, made.unwrapped.goal = episode, t, goal
        total, discount = 0.0, 1.0
        for _ in range(min(n_step, last[episode] - t + 1)):
            obs, reward, terminated, _, _ = made.step(np.zeros(1))
            total, discount = total + discount * reward, gamma * discount * (not terminated)
            if terminated:
                break
        assert (row["rewards"].item(), row["discounts"].item()) == pytest.approx((total, discount), abs=1e-5)
        assert {key: x.tolist() for key, x in row["new_obs"].items()} == {key: x.tolist() for key, x in obs.items()}
        if is_new := goal[0] % 1 == 0:
            assert goal[0] in path(episode)[t + 1 : last[episode] + 2]
        kinds.add((bool(is_new), bool(terminated)))
    return kinds


@pytest.mark.parametrize("env", [StatedEnd, Drift, Continuing, Dense, Tolled, doubled])
def test_replayed_and_demonstrated_rows_are_what_the_new_goal_would_have_given(env):
    """The ring has wrapped, and three episodes are interleaved and unfinished."""
    options = {"replay_buffer_config.capacity": 150, "num_envs": 3, "rollout_fragment_length": 2, "gamma": 0.5}
    demos = recorded(env)
    loop = loop_of("td3", 400, NO_UPDATES | options | {"train_batch_size": 600}, env=env, demos=demos)
    ((batch, _),) = loop.sample()
    last = last_steps(loop.replay.steps.columns["obs"], demos["obs"])
    assert len(assert_as_played(batch, env, last)) == 4
    for part in (slice(450), slice(450, None)):
        assert (batch["obs"]["desired_goal"][part] % 1 == 0).float().mean() == pytest.approx(0.8, abs=0.1)
    assert (loop.replay.steps.columns["obs"]["desired_goal"] % 1 == 0.25).all()


@pytest.mark.parametrize("env", [StatedEnd, Drift])
def test_the_old_goal_ends_nothing_and_a_crash_still_does(env):
    """Under a goal that no episode achieves."""
    steps = recorded(env).batch
    rules, achieved = GoalRules(env(), steps), steps["new_obs"]["achieved_goal"]
    rules.observe(steps)
    ends = rules.terminateds(achieved, achieved + 50, None, steps["new_obs"]["desired_goal"], steps["terminateds"])
    assert ends.tolist() == (achieved[:, 0] == -3).tolist()
    assert 0 < ends.sum() < steps["terminateds"].sum()


class NeverStepped(StatedEnd):
    def step(self, action):
        raise AssertionError("An offline run took a step.")


@pytest.mark.parametrize(("name", "dropped"), [("iql", ()), ("td3bc", ("rewards",)), ("cql", ())])
def test_offline_critics_take_rewards_from_the_environment_without_stepping_it(name, dropped):
    demos, options = recorded(StatedEnd), {SHARE: 0.5, "evaluation_interval": 0, "gamma": 0.5, "n_step": 3}
    loop = loop_of(name, options=options, env=NeverStepped, demos=without(demos, *dropped))
    assert len(assert_as_played(loop.reader.next(), StatedEnd, last_steps(demos["obs"]))) == 4
    loop.iterate()


def test_a_last_step_whose_outcome_was_not_logged_is_never_judged_by_a_new_goal():
    demos = recorded(StatedEnd)
    hindsight = Hindsight(1.0, GoalRules(StatedEnd(), demos.batch))
    reader = Reader(without(demos, "new_obs"), 500, seed=0, shape=BatchShape(n_step=3, gamma=0.5), transform=hindsight)
    batch, last = reader.next(), last_steps(demos["obs"])
    is_last = torch.tensor([t == last[episode] for episode, t in batch["obs"]["observation"].tolist()])
    assert is_last.any() and torch.equal(batch["obs"]["desired_goal"][:, 0] % 1 > 0, is_last)
    assert not batch["discounts"][is_last].any()
    assert_as_played(batch.rows(~is_last), StatedEnd, {episode: t - 1 for episode, t in last.items()})


def test_a_sequence_has_one_goal_from_its_burn_in_on_and_shows_the_rewards_of_that():
    options = NO_UPDATES | MEMORY | {SHARE: 1.0, "model.lstm_use_prev_reward": True}
    ((batch, _),) = loop_of("sac", 200, options, env=Continuing).sample()
    goals = batch["obs"]["desired_goal"][:, :1]
    for part in (batch["obs"], batch["new_obs"], batch["burn_in"]["obs"]):
        assert (part["desired_goal"] == goals).all()
    shown = (batch["mask"] > 0) & ~batch["is_first"]
    was_reached = (batch["obs"]["achieved_goal"] == goals)[..., 0]
    assert torch.equal(batch["prev_rewards"][shown], was_reached[shown].float() - 1)


def test_a_chunk_and_its_history_have_one_goal_and_a_cloned_sequence_leads_up_to_its_own():
    demos = without(recorded(Continuing), "rewards")
    batch = loop_of("flow", options={SHARE: 1.0}, demos=demos).reader.next()
    goals = batch["obs"]["desired_goal"]
    assert (goals % 1 == 0).all() and (batch["past_obs"]["desired_goal"] == goals[:, None]).all()
    batch, last = loop_of("bc", options=MEMORY | {SHARE: 1.0}, demos=demos).reader.next(), last_steps(demos["obs"])
    for (episode, t), goal in zip(batch["obs"]["observation"][:, 0].int().tolist(), batch["obs"]["desired_goal"][:, 0]):
        assert goal.item() in path(episode)[min(t + 2, last[episode]) + 1 :]


@pytest.mark.parametrize("relabels", [False, True])
def test_cloning_and_the_imitation_term_relabel_if_asked(relabels, monkeypatch):
    shares, draw = [], Reader.draw

    def watched(reader, rows):
        batch = draw(reader, rows)
        shares.append(bool((batch["obs"]["desired_goal"] % 1 == 0).any()))
        return batch

    monkeypatch.setattr(Reader, "draw", watched)
    options = {"hindsight.in_imitation": relabels, "imitation.clone_updates": 1}
    loop_of("td3", options=NO_UPDATES | options, env=Drift, demos=recorded(Drift)).learner.reader.next()
    assert shares == [relabels, relabels]


@pytest.mark.parametrize(("name", "env"), [("ddpg", Drift), ("td3", Drift), ("sac", Drift), ("dqn", Bits)])
def test_it_is_the_default_of_learners_from_replay(name, env):
    found = explained(name, env)
    assert (found["recipe"], found["options"][SHARE]["value"]) == ("goals", 0.8)
    assert explained(name, env, {SHARE: 0})["recipe"] == "from-scratch"
    assert SHARE not in explained(name, env, recipe="none")["options"]


def test_the_discount_follows_the_time_limit():
    for env, gamma in ((lambda: gymnasium.wrappers.TimeLimit(Bits(400), 200), 0.99), (Bits, 0.98)):
        assert explained("dqn", env)["options"]["gamma"]["value"] == gamma


def test_a_clone_relabels_random_play_and_leaves_a_teacher_s_goals():
    assert explained("bc", None, demos=recorded(Point))["recipe"] == "play"
    offline_rl.record(Point, lambda obs: obs["desired_goal"] - obs["achieved_goal"], episodes=30, out="taught.parquet")
    assert explained("bc", None, demos="taught.parquet")["recipe"] == "none"


class Penalised(gymnasium.Wrapper):
    after = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.after -= 1
        return obs, reward - 0.5 * (self.after < 0), *rest


class OwnGoal(Continuing):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, np.float32([9]), info)


class Unstopped(StatedEnd):
    ends_at_goal = False


class OtherSignature(Continuing):
    def compute_terminated(self):
        return False


def in_other_units():
    env = Drift()
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: {key: x / 2 for key, x in obs.items()}, env.observation_space
    )


UNSOUND = [
    (lambda: Penalised(Drift()), {}, "a step has the reward -1.5 where compute_reward gives -1"),
    (in_other_units, {}, "TransformObservation changes the goals"),
    (OwnGoal, {}, "the same at a goal"),
    (Unstopped, {}, "goes on where compute_terminated ends it"),
    (OtherSignature, {}, "The environment failed with TypeError"),
    (Drift, {"model.obs_keys": ["observation", "desired_goal"]}, "Keep both in model.obs_keys"),
]


@pytest.mark.parametrize(("env", "options", "cause"), UNSOUND)
def test_where_it_would_be_wrong_it_is_off_and_is_refused_if_asked_for(env, options, cause):
    assert SHARE not in explained("td3", env, options)["options"]
    with pytest.raises(OfflineRLError, match=cause):
        explained("td3", env, options | {SHARE: 0.8})


def test_a_disagreement_that_the_trial_misses_stops_the_run():
    class Late(Penalised):
        after = 60

    with pytest.raises(OfflineRLError, match="where compute_reward gives"):
        loop_of("td3", 100, NO_UPDATES, env=lambda: Late(Drift()))


def test_logs_that_cannot_be_relabelled_are_refused():
    demos, asked = recorded(Dense), {SHARE: 0.8}
    assert "Name one with --env" in refused(
        "train", "iql", "--demos", "demos.parquet", "--steps", 1, "--out", "run", "--set", f"{SHARE}=0.8"
    )
    for name, env, data, cause in [
        ("iql", Drift, demos, "In the logs, a step has the reward"),
        ("iql", Tolled, without(demos, "infos"), "have no infos"),
        ("td3", Tolled, without(demos, "infos"), "have no infos"),
        ("sac", "Pendulum-v1", None, "lack the arrays achieved_goal and desired_goal"),
    ]:
        with pytest.raises(OfflineRLError, match=cause):
            explained(name, env, asked, demos=data)


def test_demonstrations_with_other_rewards_get_the_environment_s(caplog):
    with caplog.at_level(logging.INFO):
        loop = loop_of("td3", options=NO_UPDATES, env=Drift, demos=recorded(Dense))
    assert set(loop.plan.task.demos["rewards"]) == {-1, 0} and "get the environment's rewards" in caplog.text


def test_a_rounded_goal_at_the_threshold_is_no_disagreement():
    steps = recorded(Drift).batch.rows([0])
    steps["new_obs"]["achieved_goal"], steps["rewards"] = steps["new_obs"]["desired_goal"] + 0.501, np.zeros(1)
    assert GoalRules(Drift(), steps).disagreement(steps) is None


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_with_infos_priorities_and_a_wrapped_ring_resumes(workers):
    options = tiny("ddpg", evaluation_interval=0, gamma=0.5) | {"replay_buffer_config.capacity": 50}
    options["replay_buffer_config.prioritized_replay_alpha"] = 0.6
    arguments = {"env": Tolled, "workers": workers, "options": options}
    assert offline_rl.train("ddpg", steps=80, out="run", **arguments).metrics()[-1]["updates"] > 50
    trainer = offline_rl.Trainer("ddpg", steps=88, out="run", resume=True, **arguments | {"workers": 0})
    with contextlib.closing(make_loop(trainer._plan)) as loop:
        loop.load_state_dict(trainer._state["loop"])
        loop.iterate()
    assert_as_played(loop.replay.sample(200)[0], Tolled, last_steps(loop.replay.steps.columns["obs"]))


def test_a_resumed_offline_run_equals_the_uninterrupted_one():
    options = tiny("iql", report_interval=4, evaluation_interval=0) | {SHARE: 0.8}
    arguments = {"env": Drift, "demos": recorded(Drift), "steps": 8, "options": options}
    stop_after(1, "iql", out="stopped", **arguments)
    resumed = offline_rl.train("iql", out="stopped", resume=True, **arguments)
    assert_same_run(resumed, offline_rl.train("iql", out="whole", **arguments))


def test_random_actions_are_not_cloned_under_their_logged_goals():
    batch = loop_of("bc", options={SHARE: 0.5}, demos=recorded(Drift)).reader.next()
    assert torch.equal(batch["step_weights"], (batch["obs"]["desired_goal"][:, 0] % 1 == 0).float())


def test_values_are_capped_only_where_no_reward_is_positive():
    capped = [explained("td3", env)["options"].get("cap_values") is not None for env in (Drift, doubled, Tolled)]
    assert capped == [True, False, False]
    assert "cap_values" not in explained("sac", Drift, {"backup_entropy": True})["options"]
    steps = offline_rl.Batch(rewards=-torch.ones(2), discounts=torch.full((2,), 0.5))
    td3 = make_algorithm("td3", {"cap_values": True})
    assert td3.bootstrapped(steps, torch.tensor([-4.0, 4.0])).tolist() == [-3, -1]


def test_the_actor_pays_for_large_actions():
    plain, paying = (make_algorithm("td3", {"action_l2": x}) for x in (0.0, 3.0))
    batch = batch_for(plain)
    cost = 3 * (plain.model.distribution(batch).mode() / 2).square().mean()
    torch.testing.assert_close(paying.losses(batch).losses["policy"], plain.losses(batch).losses["policy"] + cost)


def test_a_relative_goal_is_the_way_left_to_go_and_arriving_stays_zero():
    preprocessor = Preprocessor(Point.observation_space, ModelConfig(relative_goal=True))
    achieved = np.float32([[0, 0], [0.25, -0.5]])
    preprocessor.fit({"achieved_goal": achieved, "desired_goal": achieved + 0.5})
    achieved = torch.from_numpy(achieved)
    seen = preprocessor({"achieved_goal": achieved, "desired_goal": achieved + torch.tensor([0, 0.5])})
    torch.testing.assert_close(seen["desired_goal"], torch.tensor([[0.0, 1.0]] * 2), atol=0, rtol=0.01)


def test_a_clone_of_random_play_without_rewards_reaches_goals():
    run = offline_rl.train("bc", demos=without(recorded(Point, 60), "rewards"), steps=300, out="run")
    assert offline_rl.evaluate(run, Point, episodes=20).success_rate >= 0.9


def test_dqn_learns_to_flip_bits():
    run = offline_rl.train("dqn", env=lambda: Bits(6), steps=1200, out="run", options={"evaluation_interval": 0})
    assert offline_rl.evaluate(run, lambda: Bits(6), episodes=20).success_rate >= 0.8
