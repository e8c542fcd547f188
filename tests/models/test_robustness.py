"""Faulty demonstrations give the right result or a refusal by their cause, and sound ones are left as they are."""

import functools
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import offline_rl
from offline_rl import DataError, Dataset, OfflineRLError, OfflineRLWarning, Reader
from offline_rl.data.demos.gathering import gather, unbroken
from offline_rl.models.preprocessing import Preprocessor
from offline_rl.readers.steps import BatchShape
from tests.envs import Spaces

ROWS = np.arange(1000)
WAVE = np.float32(np.sin(ROWS / 9))
LINE = Box(-1, 1, (1,))


def logs(**changes):
    columns = {"obs": WAVE[:, None].copy(), "actions": -WAVE[:, None], "rewards": WAVE**2, "eps_id": ROWS // 100}
    return Dataset.from_arrays(columns | changes)


def train(name, demos, **more):
    return offline_rl.train(name, demos=demos, steps=more.pop("steps", 1), out="run", **more)


@pytest.mark.parametrize("value", [20, -4321, 7e8])
@pytest.mark.parametrize("column", ["obs", "actions", "rewards"])
def test_spikes_are_left_out_and_set_no_bounds(column, value):
    clean = logs()
    values = clean[column].copy()
    values[[250, 251, 630]] = value
    data = logs(**{column: values})
    data.save("logs.parquet")
    with pytest.warns(OfflineRLWarning, match=rf"3 spikes .* {column}.* in episode 2 at t=50"):
        mended = gather("logs.parquet", removes_spikes=True)
    for name in ("obs", "new_obs", "actions", "rewards"):
        np.testing.assert_allclose(mended[name], clean[name], atol=0.35)
    assert mended.action_space == clean.action_space


def test_a_run_on_a_spike_resumes_and_leaves_the_dataset_alone():
    data = logs(actions=np.where(ROWS == 321, 4321, WAVE)[:, None])
    with pytest.warns(OfflineRLWarning):
        assert train("bc", data).spaces[1].high < 1.01
        assert train("bc", data, steps=2, resume=True).metrics()[-1]["steps"] == 2
    assert data["actions"].max() == 4321
    assert train("bc", data, options={"model.remove_spikes": False}, overwrite=True).spaces[1].high == 4321


@pytest.mark.parametrize("seed", range(10))
def test_sound_signals_have_no_spikes(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(0, 1e-3, 1000)
    signals = [
        rng.standard_t(3, 1000),
        rng.lognormal(size=1000),
        (ROWS > 550) + noise,  # a gripper that closes once
        ROWS == 77,  # a rare flag
        (ROWS % 97 == 5) + noise,  # one that recurs, on a noisy line
        np.where((ROWS > 420) & (ROWS < 440), WAVE, 0) + noise,  # a robot at rest
    ]
    data = logs(obs=np.column_stack(signals), rewards=noise - 100.0 * (ROWS == 299))  # one episode ends badly
    assert gather(data, removes_spikes=True)["obs"] is data["obs"]


def test_a_stuck_sensor_does_not_set_the_scale_and_a_rare_flag_still_shows():
    def seen(stuck):
        obs = np.c_[np.where((ROWS > 500) & (ROWS < 508), stuck, WAVE), ROWS == 77]
        preprocess = Preprocessor(Box(-np.inf, np.inf, (2,)))
        preprocess.fit(obs)
        return preprocess(torch.tensor([[0.5, 1.0]]))[0].tolist()

    assert seen(65535) == pytest.approx(seen(0), abs=0.1) and seen(0)[1] == 10


def test_an_offset_that_float32_rounds_away_is_refused_and_a_simulators_jitter_is_not():
    with pytest.raises(OfflineRLError, match=r"Input 1 varies by 0\.07.* Subtract"):
        train("bc", logs(obs=np.c_[WAVE, 1e7 + 0.1 * np.float64(WAVE)]))
    train("bc", logs(obs=np.c_[1e7 + 100 * np.float64(WAVE), 1 + 1e-9 * np.float64(WAVE)]), overwrite=True)


@pytest.mark.parametrize(
    "shape", [BatchShape(history=3, chunk=4), BatchShape(seq_len=4, burn_in=2), BatchShape(n_step=3)], ids=str
)
def test_nothing_spans_a_gap_in_t(shape):
    t = np.r_[0:6, 50:56]
    side = np.float32(t > 20)
    columns = {"obs": side[:, None], "new_obs": side[:, None], "actions": side, "rewards": side, "t": t}
    with warnings.catch_warnings(action="ignore"):
        (batch,) = Reader(Dataset.from_arrays(columns | {"eps_id": 0 * t}), shape=shape).sweep()
    parts = [batch[name] for name in ("obs", "new_obs", "past_obs", "future_actions") if name in batch]
    parts += [batch["burn_in"]["obs"]] if shape.burn_in else []
    rows = torch.cat([part.flatten(1) for part in parts], 1)
    assert (rows.amin(1) == rows.amax(1)).all() and not batch["rewards"][rows[:, 0] == 0].any()


def test_steps_that_are_numbered_in_strides_have_no_gap():
    data = logs().with_columns(t=5 * (ROWS % 100) + 5 * (ROWS > 950))
    assert unbroken(data).lengths.tolist() == [100] * 9 + [51, 49]


@pytest.mark.parametrize("actions", [100 * WAVE, 57.3 * WAVE * (ROWS % 100 < 10), 2 * WAVE])
def test_actions_in_other_units_are_refused(actions):
    env = functools.partial(Spaces, LINE, LINE)
    logs(actions=actions[:, None]).save("logs.parquet")
    with pytest.raises(DataError, match=r"other units.*--assume as-is"):
        train("bc", "logs.parquet", env=env)
    with pytest.warns(OfflineRLWarning, match="clipped"):
        train("bc", offline_rl.stream("logs.parquet", assume="as-is"), env=env, options={"evaluation_interval": 0})


def test_commands_that_overshoot_a_little_are_clipped():
    with pytest.warns(OfflineRLWarning, match="clipped"):
        assert gather(logs(actions=1.15 * WAVE[:, None]), (LINE, LINE), checks_units=True)["actions"].max() == 1


def test_a_set_without_rewards_is_named_where_they_are_needed():
    data = logs()
    Dataset(data.batch.without("rewards"), data.offsets, data.header).save("bare.parquet")
    with pytest.raises(DataError, match=r"there are none in .*bare\.parquet"):
        train("iql", [data, "bare.parquet"])
    with pytest.warns(OfflineRLWarning, match="without rewards"):
        train("bc", [data, "bare.parquet"])


def test_rewards_that_values_cannot_learn_from_are_refused():
    last = ROWS % 10 == 9
    np.savez("a.npz", obs=WAVE[:, None], actions=ROWS % 2, rewards=1.0 * last, terminals=ROWS < 0, timeouts=last)
    with pytest.raises(DataError, match=r"100% .* last steps .*--assume terminal"):
        train("cql", "a.npz")
    for word in ("terminal", "as-is"):
        train("cql", offline_rl.stream("a.npz", assume=word), overwrite=True)


@pytest.mark.parametrize("actions", [ROWS % 5, np.c_[ROWS % 5, ROWS % 3]])
def test_whole_number_controls_are_named_as_the_cause(actions):
    with pytest.raises(OfflineRLError, match=r"whole numbers.*--actions continuous"):
        train("td3bc", logs(actions=actions))


def test_obs_keys_choose_nested_entries_of_data_and_environments():
    space = Dict(arm=Dict(left=LINE, right=LINE), spare=LINE)
    data = logs(obs={"arm": {"left": WAVE[:, None], "right": WAVE[:, None]}, "spare": WAVE[:, None]})
    env, options = functools.partial(Spaces, space, LINE), {"model.obs_keys": ["arm.left"], "evaluation_duration": 1}
    run = train("bc", data, env=env, options=options)
    assert run.spaces[0] == Dict(arm=Dict(left=LINE))
    assert len(offline_rl.evaluate(run, env, episodes=1).lengths) == 1
    with pytest.raises(OfflineRLError, match=r"have no 'arm\.lft'"):
        train("bc", data, options={"model.obs_keys": ["spare", "arm.lft"]}, overwrite=True)
    with pytest.raises(OfflineRLError, match="--map obs="):
        train("bc", logs(), options={"model.obs_keys": ["spare"]}, overwrite=True)


def test_a_burn_in_beyond_the_sequence_is_idle_only_if_the_default_is_too():
    with warnings.catch_warnings(action="error", category=OfflineRLWarning):
        train("bc", logs(), options={"model.use_lstm": True, "model.burn_in": 30})
    with pytest.warns(OfflineRLWarning, match="burn_in' has no effect"):
        train(
            "bc", logs(), options={"model.use_lstm": True, "model.burn_in": 30, "model.max_seq_len": 5}, overwrite=True
        )
