"""Each check fails where its evidence shows, in files, frames and streams, and passes random sound data."""

import runpy
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl
from offline_rl import DataError, Dataset
from tests.envs import Spaces
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")


def saved(**arrays):
    np.savez("a.npz", **arrays)
    return "a.npz"


def last_rows(lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)


def walks(lengths, rng, width=3):
    """Slow drifts, from a new start in each episode."""
    return np.concatenate([rng.normal(size=width) + 0.03 * rng.normal(size=(n, width)).cumsum(0) for n in lengths])


def streamed(path, **options):
    return Dataset.concatenate(list(offline_rl.stream(path, limits={"memory_bytes": 8000}, **options)))


def ends(data):
    return int(data["terminateds"].sum()), int(data["truncateds"].sum())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sound_episode(rng, kind, length, width):
    """Its observations, with the final one, and its actions."""
    actions = rng.normal(size=(length, width))
    if kind == "noise":
        obs = rng.normal(size=(length + 1, width))
    elif kind == "rest":  # from rest, to rest at zero
        share = np.linspace(0, 1.3, length + 1).clip(max=1)[:, None]
        obs = rng.normal(size=width) * (1 - 3 * share**2 + 2 * share**3)
        actions = np.gradient(obs, axis=0)[:-1] * (share[:-1] > 0)
    else:
        actions = rng.standard_t(1.5, (length, width)) if kind == "heavy tails" else actions
        actions[0] *= kind != "idle start"
        obs = rng.normal(size=width) + 0.1 * np.vstack([np.zeros(width), actions]).cumsum(axis=0)
    if kind == "gripper":
        closed = np.arange(length + 1) >= length // 2
        obs, actions = np.column_stack([obs, closed]), np.column_stack([actions, closed[1:]])
    return obs, actions


@pytest.mark.parametrize("seed", range(20))
def test_random_sound_data_passes_every_check(seed):
    for rng in np.random.default_rng(seed).spawn(15):
        kind = rng.choice(["noise", "walk", "rest", "heavy tails", "gripper", "idle start"])
        marker = rng.choice(["id", "both", "terminal", "done"])
        lengths = rng.integers(15, 80, rng.integers(4, 25))
        lengths[:] = lengths[0] if marker != "done" and rng.random() < 0.4 else lengths
        width = rng.integers(1, 6)
        episodes = [sound_episode(rng, kind, length, width) for length in lengths]
        steps, last = lengths.sum(), last_rows(lengths)
        t = np.concatenate([np.arange(length) for length in lengths])
        arrays = {"obs": np.concatenate([obs[:-1] for obs, _ in episodes])}
        arrays["actions"] = np.concatenate([actions for _, actions in episodes])
        arrays |= {
            "id": {"episode": np.repeat(range(len(lengths)), lengths)},
            "both": {"terminated": last, "truncated": np.zeros(steps, bool)},
            "terminal": {"terminals": last},
            "done": {"done": last},
        }[marker]
        optional = {
            "next_obs": np.concatenate([obs[1:] for obs, _ in episodes]),
            "rewards": [rng.normal(size=steps), 1.0 * last, np.ones(steps)][rng.integers(3)],
            "timestamp": 0.1 * t + rng.normal(0, 0.01, steps),
            "stage": t // 10,
            "mode": rng.integers(3, size=steps),
            "hour": np.arange(steps) % 24,
            "env_id": np.repeat(rng.integers(4, size=len(lengths)), lengths),
        }
        arrays |= {name: column for name, column in optional.items() if rng.random() < 0.5}
        if kind != "rest" and rng.random() < 0.2:
            arrays["actions"] = rng.integers(rng.choice([2, 100, 1000]), size=steps)
        data = Dataset.from_arrays(arrays)
        assert data.lengths.tolist() == lengths.tolist()
        assert ends(data) == (0 if marker == "id" else len(lengths), 0)
        assert ("has_new_obs" in data) == ("next_obs" not in arrays)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [([150] * 6, (0, 6)), ([12, 31, 18, 44, 23] * 3 + [100] * 5, (15, 5)), ([1] * 50, (50, 0)), ([4] * 50, (50, 0))],
)
def test_a_lone_done_that_piles_up_at_the_greatest_length_is_a_time_limit(lengths, expected, rng):
    steps = sum(lengths)
    path = saved(obs=walks(lengths, rng), actions=rng.normal(size=(steps, 1)), done=last_rows(lengths))
    assert ends(offline_rl.load(path)) == ends(streamed(path)) == expected
    assert ends(offline_rl.load(path, assume="as-is")) == (len(lengths), 0)


def test_a_lone_done_at_one_short_length_has_two_readings(rng):
    path = saved(obs=walks([60] * 6, rng), actions=rng.normal(size=(360, 1)), done=last_rows([60] * 6))
    for read in (offline_rl.load, streamed):
        with pytest.raises(DataError, match=r"--horizon 60.*--assume terminal"):
            read(path)
    assert ends(offline_rl.load(path, horizon=60)) == (0, 6)
    assert ends(offline_rl.load(path, assume="terminal")) == (6, 0)


@pytest.mark.parametrize("sign", ["reward", "clock"])
def test_a_game_of_one_length_terminates(sign, rng):
    obs, last = rng.normal(size=(600, 2)), last_rows([30] * 20)
    rewards = last * rng.choice([-1.0, 0, 1], 600) if sign == "reward" else rng.normal(size=600)
    obs[:, 0] = np.arange(600) % 30 / 30 if sign == "clock" else obs[:, 0]
    steps = {"obs": obs, "actions": rng.integers(3, size=600), "rewards": rewards}
    assert ends(offline_rl.load(saved(**steps, done=last))) == (20, 0)
    assert ends(offline_rl.load(saved(**steps, terminated=last, truncated=last))) == (20, 20)


def test_a_terminal_flag_that_is_set_at_every_timeout(rng):
    last = last_rows([40] * 5)
    path = saved(obs=walks([40] * 5, rng), actions=rng.normal(size=(200, 1)), terminals=last, timeouts=last)
    with pytest.raises(DataError, match=r"time limit.*--map dones="):
        offline_rl.load(path)
    assert ends(offline_rl.load(path, columns={"dones": "terminals"})) == (0, 5)


def test_episodes_that_run_together_at_an_unmarked_time_limit(rng):
    lengths = [70, 70, 25, 70, 70, 70, 70, 41]
    terminals = last_rows(lengths) & np.repeat(np.array(lengths) < 70, lengths)
    path = saved(obs=walks(lengths, rng), actions=rng.normal(size=(486, 1)), terminals=terminals)
    with pytest.raises(DataError, match="--horizon 70"):
        offline_rl.load(path)
    assert offline_rl.load(path, horizon=70).lengths.tolist() == lengths


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_start_of_the_next_episode_is_no_final_observation(env):
    envs = gymnasium.make_vec(env, 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=25)
    obs, rows = envs.reset(seed=0)[0], []
    envs.action_space.seed(0)
    for _ in range(200):
        new_obs, *outcome, _ = envs.step(actions := envs.action_space.sample())
        rows.append((obs, actions, new_obs, *outcome))
        obs = new_obs
    path = saved(**dict(zip(("obs", "actions", "next_obs", "rewards", "terminated", "truncated"), zip(*rows))))
    for data in (offline_rl.load(path), streamed(path)):
        assert_same(~data["has_new_obs"], data["terminateds"] | data["truncateds"])


def test_a_log_that_is_cut_into_episodes_keeps_its_final_observations(rng):
    obs, cuts = walks([201], rng), last_rows([20] * 10)
    data = offline_rl.load(saved(obs=obs[:-1], next_obs=obs[1:], actions=rng.normal(size=(200, 1)), timeouts=cuts))
    assert_same(data["new_obs"], obs[1:])


@pytest.mark.parametrize("time_first", [True, False])
def test_drift_shows_the_axis_of_time(time_first, rng):
    arrays = {"obs": walks([40] * 8, rng).reshape(8, 40, 3), "actions": rng.normal(size=(8, 40, 2))}
    arrays["rewards"] = rng.normal(size=(8, 40))
    data = offline_rl.load(saved(**{name: x.swapaxes(0, int(time_first)) for name, x in arrays.items()}))
    assert data.lengths.tolist() == [40] * 8
    assert_same(data["obs"], arrays["obs"].reshape(-1, 3))


@pytest.mark.parametrize(("fill", "flagged"), [(0, True), (0, False), (-1, True)])
def test_padding_without_a_mask(fill, flagged, rng):
    real = np.arange(30) < np.array([[9], [30], [17], [12]])
    steps = {"obs": 3 + walks([30] * 4, rng).reshape(4, 30, 3), "actions": rng.normal(size=(4, 30, 2))}
    steps = {name: np.where(real[..., None], x, fill) for name, x in steps.items()}
    path = saved(**steps, rewards=1.0 * real, terminals=flagged & (np.arange(30) == real.sum(1, keepdims=True) - 1))
    with pytest.raises(DataError, match="--assume padded"):
        offline_rl.load(path)
    assert offline_rl.load(path, assume="padded").lengths.tolist() == [9, 30, 17, 12]


def test_a_mask_for_value_targets_is_no_padding(rng):
    last = last_rows([5, 8, 7])
    assert offline_rl.load(saved(obs=walks([20], rng), actions=rng.random(20), dones=last, masks=~last)).steps == 20


def two_units(rng, column, order):
    times = pd.date_range("2026-05-30", periods=60, freq="h").strftime("%d/%m/%Y %H:%M")
    units = [
        pd.DataFrame({"When": times, column: name, "obs": level + walks([60], rng, 1)[:, 0], "action": rng.random(60)})
        for name, level in (("north", 20), ("south", 60))
    ]
    table = pd.concat(units)
    return {"blocks": table, "turns": table.sort_index(kind="stable")}[order].reset_index(drop=True)


@pytest.mark.parametrize("column", ["Tank", "Source"])
@pytest.mark.parametrize("order", ["blocks", "turns"])
def test_rows_of_two_units_are_not_joined(column, order, rng):
    table = two_units(rng, column, order)
    table.to_csv("a.csv", index=False)
    for read, source in ((offline_rl.load, "a.csv"), (Dataset.from_pandas, table)):
        with pytest.raises(DataError, match=f"--map eps_id={column}"):
            read(source, episode_per_file=True)
        assert read(source, columns={"eps_id": column}).lengths.tolist() == [60, 60]
    with pytest.raises(DataError, match=f"--map agent_index={column}"):
        Dataset.from_pandas(table.assign(episode=0))
    assert Dataset.from_pandas(table.assign(episode=0), columns={"agent_index": column}).lengths.tolist() == [60, 60]


def test_a_units_end_flags_still_end_its_episodes(rng):
    table = two_units(rng, "Tank", "blocks").assign(terminated=np.arange(120) % 60 == 39)
    assert Dataset.from_pandas(table, columns={"eps_id": "Tank"}).lengths.tolist() == [40, 20, 40, 20]


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M", "%Y-%m-%dT%H:%M:%S.%f", "%b %d, %Y %H:%M", "stamps", "seconds"])
def test_newest_row_first(form, rng):
    times = pd.date_range("2026-05-30", periods=90, freq="20min")
    times = times if form == "stamps" else 0.5 * np.arange(90) if form == "seconds" else times.strftime(form)
    table = pd.DataFrame({"timestamp": times, "episode": np.arange(90) // 30, "obs": rng.random(90), "action": 0.5})
    assert Dataset.from_pandas(table).steps == 90
    table[::-1].to_parquet("a.parquet", index=False)
    for read, source in ((offline_rl.load, "a.parquet"), (Dataset.from_pandas, table[::-1])):
        with pytest.raises(DataError, match="--time timestamp"):
            read(source)


def test_episode_numbers_that_start_again(rng):
    table = pd.DataFrame({"trial": np.repeat(["a", "b"], 90), "episode": np.tile(np.repeat(range(3), 30), 2)})
    table = table.assign(obs=rng.random(180), action=rng.random(180))
    table.to_csv("a.csv", index=False)
    for read in (offline_rl.load, streamed):
        with pytest.raises(DataError, match="episode 0 comes back"):
            read("a.csv")
        for options in ({"assume": "reused-ids"}, {"columns": {"eps_id": ["trial", "episode"]}}):
            assert read("a.csv", **options).lengths.tolist() == [30] * 6
    table["next_obs"] = table["obs"].shift(-1, fill_value=0).where(~last_rows([30] * 6), 2.0)
    assert Dataset.from_pandas(table.drop(columns="trial")).lengths.tolist() == [30] * 6


def test_a_pattern_observes_nothing_that_follows_the_action(rng):
    names = ["u_level", "u_flow", "u_level_next", "u_flow_next", "u_valve", "u_cost"]
    table = pd.DataFrame(rng.random((20, 6)), columns=names).assign(episode=np.arange(20))
    columns = {"obs": "u_*", "actions": "u_valve", "rewards": "u_cost"}
    for pattern in ("u_*", "*"):
        data = Dataset.from_pandas(table, columns=columns | {"obs": pattern})
        assert data.names.obs == ("u_flow", "u_level")
        assert_same(data["new_obs"], table[["u_flow_next", "u_level_next"]].to_numpy())
    with pytest.raises(DataError, match="u_valve is both observed and the action"):
        Dataset.from_pandas(table, columns=columns | {"obs": "u_level,u_valve"})


@pytest.mark.parametrize("path", ["a.parquet", "a.jsonl", "a.hdf5"])
def test_map_on_our_own_files_takes_the_next_observation_along(path):
    space = Dict(arm=Dict(pose=Box(-1, 1, (2,)), grip=Box(0, 1, (1,))), goal=Box(-5, 5, (3,)))
    offline_rl.record(lambda: Spaces(space, Discrete(2), length=6), episodes=3, out="own.parquet")
    with warnings.catch_warnings(action="ignore"):  # HDF5 holds no spaces
        offline_rl.convert("own.parquet", path)
    whole = offline_rl.load(path)
    obs = "observations" if path == "a.hdf5" else "obs"
    pose = offline_rl.load(path, columns={"obs": f"{obs}/arm/pose"})
    both = offline_rl.load(path, columns={"obs": f"{obs}.arm.grip,{obs}.goal"})
    for name in ("obs", "new_obs"):
        assert_same(pose[name], whole[name]["arm"]["pose"])
        assert_same(both[name], np.column_stack([whole[name]["arm"]["grip"], whole[name]["goal"]]))
    assert (pose.observation_space.shape, both.observation_space.shape) == ((2,), (4,))


def test_a_column_joins_our_own_observation(rng):
    recorded = Dataset.from_arrays(
        {
            "obs": rng.random((8, 2)),
            "next_obs": rng.random((8, 2)),
            "actions": rng.random(8),
            "episode": [0] * 4 + [1] * 4,
        }
    )
    recorded.with_columns(load=np.repeat([1.5, 2.5], 4), wind=np.arange(8.0)).save("a.parquet")
    steady = offline_rl.load("a.parquet", columns={"obs": "obs,load"})
    assert_same(steady["new_obs"], np.column_stack([recorded["new_obs"], np.repeat([1.5, 2.5], 4)]))
    varying = offline_rl.load("a.parquet", columns={"obs": "obs,wind"})
    assert varying["new_obs"][varying["has_new_obs"], 2].tolist() == [1, 2, 3, 5, 6, 7]


def test_an_entry_is_renamed(rng):
    path = saved(**{"obs.arm": rng.random((4, 2)), "obs.eye": rng.random((4, 5))}, actions=rng.random(4), t=range(4))
    obs = offline_rl.load(path, columns={"obs.images.top": "obs.eye"})["obs"]
    assert (obs.keys(), obs["images"]["top"].shape) == ({"arm", "images"}, (4, 5))


def test_probabilities_become_logarithms():
    table = pd.DataFrame({"obs": [0.5, 1.5], "action": [0, 1], "episode": [0, 1], "p": [0.25, 1.0]})
    mapped = Dataset.from_pandas(table, columns={"action_prob": "p"})
    for data in (mapped, Dataset.from_pandas(table.rename(columns={"p": "action_prob"}))):
        assert_same(data["action_logp"], np.log([0.25, 1.0]))
    for odd in (0.0, 25.0, -1.4):
        with pytest.raises(DataError, match="no probability"):
            Dataset.from_pandas(table.assign(p=odd), columns={"action_prob": "p"})


@pytest.mark.parametrize("kind", ["offset", "steps of five", "smooth"])
def test_whole_set_points_are_not_taken_for_choices(kind, rng):
    smooth = np.rint(50 + 50 * np.sin(np.arange(200) / 20))
    actions = {"offset": rng.integers(60, 75, 200), "steps of five": 5 * rng.integers(21, size=200)}.get(kind, smooth)
    path = saved(obs=rng.random(200), actions=actions, episode=np.arange(200) // 50)
    with pytest.raises(DataError, match="--actions continuous"):
        offline_rl.load(path)
    assert isinstance(offline_rl.load(path, actions="continuous").action_space, Box)


def test_a_reward_left_blank_on_each_reset_row(rng):
    table = pd.DataFrame({"episode": np.arange(12) // 4, "obs": rng.random(12), "action": rng.random(12)})
    table.assign(reward=np.where(np.arange(12) % 4, 1.0, np.nan)).to_parquet("a.parquet")
    with pytest.raises(DataError, match=r"Only the first rows.*--assume previous-action"):
        offline_rl.load("a.parquet")
    assert offline_rl.load("a.parquet", assume="previous-action").returns.tolist() == [3, 3, 3]


def test_pickled_rewards_are_not_passed_over(rng):
    path = saved(obs=rng.random(3), actions=rng.random(3), t=range(3), rewards=np.array([1.0, 2.0, 3.0], object))
    with pytest.raises(DataError, match="rewards holds pickled objects"):
        offline_rl.load(path)


def test_episodes_are_unfinished_only_where_the_file_has_end_flags(rng):
    steps = {"obs": rng.random(6), "actions": rng.random(6), "episode": [0, 0, 0, 1, 1, 1]}
    assert offline_rl.validate(saved(**steps))["valid"]
    offline_rl.convert(saved(**steps), "copy.parquet")
    assert offline_rl.validate("copy.parquet")["valid"] and offline_rl.inspect("copy.parquet")["unfinished"] == 0
    assert offline_rl.validate(saved(**steps, done=np.arange(6) == 2))["counts"] == {"missing end": 1}


def test_copies_of_an_episode_stay_on_one_side_of_a_split(rng):
    once = Dataset.from_arrays({"obs": rng.random(60), "actions": rng.random(60), "episode": np.arange(60) // 3})
    rest, held_out = Dataset.concatenate([once, once]).split(0.25)
    assert held_out.episodes == 10 and set(rest["obs"].ravel()).isdisjoint(held_out["obs"].ravel())
    assert [part.episodes for part in once.select([0, 0, 0, 0]).split(0.25)] == [3, 1]


def test_the_manual_lists_every_check():
    tool = runpy.run_path(str(Path(__file__).parents[3] / "tools/write_checks.py"))
    assert all(path.read_text() == text for path, text in tool["pages"]()), "Run python tools/write_checks.py"
