"""Other libraries' layouts. Each holds the same three episodes, of which the second meets a time limit."""

import json
import re
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from offline_rl.data.decoding.fragments import nested
from tests.envs import Spaces
from tests.helpers import assert_same, cli_json, refused

pytestmark = pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")
LENGTHS = [4, 7, 5]
RNG = np.random.default_rng(0)
SEEN = [np.float32(RNG.normal(size=(length + 1, 3))) for length in LENGTHS]
OBS, NEW_OBS = np.concatenate([x[:-1] for x in SEEN]), np.concatenate([x[1:] for x in SEEN])
ACTIONS, REWARDS = np.float32(RNG.normal(size=(16, 2))), np.arange(1.0, 17)
ENDS = np.cumsum(LENGTHS)
LAST, TIMEOUT = np.isin(np.arange(16), ENDS - 1), np.arange(16) == 10
STEPS = {"obs": OBS, "actions": ACTIONS, "rewards": REWARDS}
WHOLE = STEPS | {"next_obs": NEW_OBS, "terminated": LAST & ~TIMEOUT, "truncated": TIMEOUT}
ARRAYS = ["npz", "h5", "npy", "zarr"]
TABLES = ["parquet", "jsonl"]


def write(kind, arrays):
    path = f"a.{kind}"
    if kind == "npz":
        np.savez(path, **arrays)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif kind == "npy":
        Path(path := "arrays").mkdir(exist_ok=True)
        for name, values in arrays.items():
            np.save(f"arrays/{name.replace('/', '.')}.npy", values)
    elif kind == "zarr":
        root = pytest.importorskip("zarr").open_group(path, mode="w")
        for name, values in arrays.items():
            root.create_array(name, data=np.asarray(values))
    else:
        rows = [
            nested({name: x[i].tolist() for name, x in arrays.items()}) for i in range(len(next(iter(arrays.values()))))
        ]
        if kind == "jsonl":
            Path(path).write_text("\n".join(map(json.dumps, rows)))
        else:
            pd.DataFrame(rows).to_parquet(path)
    return path


def check(path, whole=True, **options):
    """In one piece, and when streamed a few rows at a time."""
    expected = {"obs": OBS, "actions": ACTIONS, "rewards": REWARDS}
    expected |= {"new_obs": NEW_OBS, "terminateds": LAST & ~TIMEOUT, "truncateds": TIMEOUT} if whole else {}
    parts = list(offline_rl.stream(path, limits={"memory_bytes": 500}, **options))
    for dataset in (offline_rl.load(path, **options), offline_rl.Dataset.concatenate(parts)):
        assert dataset.lengths.tolist() == LENGTHS
        assert not [name for name in dataset.columns if "$" in name]
        for name, values in expected.items():
            np.testing.assert_array_equal(dataset[name], values, name)
    return dataset


def asked(path, words, **options):
    """It is refused, whole and streamed, and `validate` says the same. Gives it as it is."""
    with pytest.raises(DataError, match=words):
        offline_rl.load(path, **options)
    with pytest.raises(DataError, match=words):
        list(offline_rl.stream(path, limits={"memory_bytes": 4000}, **options))
    assert any(re.search(words, fault["message"]) for fault in offline_rl.validate(path, **options)["faults"])
    return offline_rl.load(path, **options | {"assume": ["as-is", *filter(None, [options.get("assume")])]})


def padded(arrays, fill=0, left=False):
    def pad(episode):
        room = (8 - len(episode), 0) if left else (0, 8 - len(episode))
        widths = [room] + [(0, 0)] * (episode.ndim - 1)
        constant = fill if episode.dtype.kind == "f" else 0
        return np.pad(episode, widths, "edge") if fill is None else np.pad(episode, widths, constant_values=constant)

    return {name: np.stack([pad(x) for x in np.split(values, ENDS[:-1])]) for name, values in arrays.items()}


MASK = padded({"mask": np.ones(16, bool)})["mask"]


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize(
    "bounds",
    [{"episode_ends": ENDS}, {"traj_lengths": LENGTHS}, {"episode_starts": [0, 4, 11]}, {"offsets": [0, 4, 11, 16]}],
)
def test_offsets_and_lengths(kind, bounds):
    check(write(kind, STEPS | bounds), whole=False)


def test_offsets_with_final_observations_and_in_other_files():
    arrays = WHOLE | {"obs": np.concatenate(SEEN), "episode_lengths": LENGTHS}
    del arrays["next_obs"]
    check(write("npz", arrays))
    check(write("h5", {f"data/{name}": x for name, x in STEPS.items()} | {"meta/episode_ends": ENDS}), whole=False)
    Path("a.json").write_text(json.dumps({name: x.tolist() for name, x in (STEPS | {"episode_ends": ENDS}).items()}))
    check("a.json", whole=False)


@pytest.mark.parametrize("fill", [0, np.nan, -10, None])
@pytest.mark.parametrize("marks", [{"mask": MASK}, {"padding_mask": ~MASK}, {"lengths": LENGTHS}])
def test_padding_that_is_marked_is_left_out(fill, marks):
    check(write("npz", padded(WHOLE, fill) | marks))


def test_padding_in_other_shapes():
    check(write("h5", padded(WHOLE | {"valid": np.ones(16)}, left=True)))
    flattened = {name: x.reshape(24, *x.shape[2:]) for name, x in (padded(STEPS) | {"mask": MASK}).items()}
    with pytest.warns(OfflineRLWarning, match="marks as padding are left out"):
        check(write("npz", flattened | {"truncated": np.zeros(24, bool)}), whole=False)
    rows = {name: x.tolist() for name, x in (padded(WHOLE) | {"mask": MASK}).items()}
    pd.DataFrame(rows).to_parquet("a.parquet")
    check("a.parquet")
    finals = np.stack([np.pad(x, [(0, 9 - len(x)), (0, 0)]) for x in SEEN])
    arrays = padded(WHOLE) | {"obs": finals, "mask": MASK}
    del arrays["next_obs"]
    check(write("npz", arrays))
    unpaid = write("npz", padded({"obs": OBS, "actions": ACTIONS}) | {"mask": MASK})
    assert offline_rl.load(unpaid).lengths.tolist() == LENGTHS


def test_padding_that_is_not_plain_is_asked_about():
    asked(write("npz", padded(WHOLE)), "--assume padded", assume="time-second")
    check("a.npz", assume=["padded", "time-second"])
    noisy = padded(WHOLE)
    noisy["obs"][~MASK], noisy["next_obs"][~MASK] = RNG.normal(size=(2, 8, 3))
    assert asked(write("npz", noisy | {"mask": MASK}), "--map is_step=mask").steps == 24
    check("a.npz", columns={"is_step": "mask"})
    with pytest.raises(DataError, match="inside an episode"):
        offline_rl.load(write("npz", STEPS | {"episode": np.zeros(16, int), "is_step": ~TIMEOUT}))


def test_masks_that_are_the_opposite_of_terminations():
    arrays = STEPS | {"next_observations": NEW_OBS, "masks": 1.0 - (LAST & ~TIMEOUT), "dones_float": 1.0 * LAST}
    check(write("npz", arrays))
    check(write("npz", STEPS | {"next_state": NEW_OBS, "not_done": 1.0 - (LAST & ~TIMEOUT), "timeouts": TIMEOUT}))


def by_environment(arrays, axis=1):
    """Two environments, the second with the negated numbers of the first."""
    return {name: np.stack([x, x if x.dtype == bool else -x], axis) for name, x in arrays.items()}


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("axis", [0, 1])
def test_next_observations_show_which_axis_is_time(kind, axis):
    for limits in ({}, {"memory_bytes": 2000}):
        dataset = offline_rl.load(write(kind, by_environment(WHOLE, axis)), limits=limits)
        assert dataset.lengths.tolist() == 2 * LENGTHS
        assert_same(dataset["new_obs"], np.concatenate([NEW_OBS, -NEW_OBS]))


def test_axes_that_nothing_shows_are_asked_about():
    arrays = by_environment({name: x[:15] for name, x in WHOLE.items() if name != "next_obs"})
    asked(write("npz", arrays), "--assume time-second.*--assume time-first")
    assert cli_json("inspect", "a.npz", "--assume", "time-first")["episodes"] == 6
    assert offline_rl.load("a.npz", assume="time-first").lengths.tolist() == [4, 7, 4] * 2
    assert "Did you mean 'time-first'" in refused("inspect", "a.npz", "--assume", "timefirst")
    assert "no effect" in refused("inspect", write("jsonl", WHOLE), "--assume", "time-first")


def test_interleaved_environments_are_asked_about():
    rows = {name: x.reshape(32, *x.shape[2:]) for name, x in by_environment(WHOLE).items()}
    asked(path := write("parquet", rows | {"env_id": np.arange(32) % 2}), "--map eps_id=env_id")
    assert sorted(offline_rl.load(path, columns={"eps_id": "env_id"}).lengths) == sorted(2 * LENGTHS)


def unfilled(arrays):
    return {name: np.concatenate([x, np.zeros((30, *x.shape[1:]), x.dtype)]) for name, x in arrays.items()}


@pytest.mark.parametrize("kind", ARRAYS)
def test_buffers_give_their_filled_rows_oldest_first(kind):
    check(write(kind, unfilled(WHOLE) | {"size": 16}))
    check(write(kind, {name: np.roll(x, 6, 0) for name, x in WHOLE.items()} | {"size": 16, "ptr": 6}))


def test_stable_baselines_replay_arrays():
    arrays = {"observations": OBS, "next_observations": NEW_OBS, "actions": ACTIONS, "rewards": REWARDS}
    arrays = {name: x[:, None] for name, x in unfilled(arrays | {"dones": 1.0 * LAST, "timeouts": TIMEOUT}).items()}
    asked(write("npz", arrays | {"pos": 16, "full": False}), "--action-units")
    check("a.npz", action_units="env")
    write("npz", arrays | {"actions": np.tanh(arrays["actions"]), "pos": 16, "full": False})
    restored = offline_rl.load("a.npz", env=lambda: Spaces(Box(-9, 9, (3,)), Box(0, 10, (2,))))
    np.testing.assert_allclose(restored["actions"], 5 + 5 * np.tanh(ACTIONS), atol=1e-5)


def test_buffers_that_do_not_say_how_full_they_are():
    asked(write("npz", unfilled(WHOLE)), "unfilled rows.*--assume padded")
    check("a.npz", assume="padded")
    assert offline_rl.load("a.npz", assume="as-is").steps == 46
    assert asked(write("npz", WHOLE | {"size": 5}), "only 5 of its 16 rows").steps == 16
    assert offline_rl.load("a.npz", assume="padded").steps == 5


TORCHRL = {"observation": OBS, "action": ACTIONS, "next/observation": NEW_OBS, "next/reward": REWARDS[:, None]}
for flag, after in {"done": LAST, "terminated": LAST & ~TIMEOUT, "truncated": TIMEOUT}.items():
    TORCHRL |= {flag: np.zeros((16, 1), bool), f"next/{flag}": after[:, None]}


@pytest.mark.parametrize("kind", ARRAYS + TABLES)
def test_torchrl(kind):
    dataset = check(write(kind, TORCHRL))
    assert not {"done", "terminated", "truncated"} & set(dataset.columns)


def test_a_replay_buffer_that_torchrl_dumped():
    described = {}
    for name, values in unfilled(TORCHRL).items():
        (path := Path("buffer/storage", f"{name}.memmap")).parent.mkdir(parents=True, exist_ok=True)
        values.tofile(path)
        described.setdefault(path.parent, {})[path.stem] = {"shape": values.shape, "dtype": f"torch.{values.dtype}"}
    for folder, entries in described.items():
        (folder / "meta.json").write_text(json.dumps(entries | {"_type": "<class 'tensordict._td.TensorDict'>"}))
    Path("buffer/storage/storage_metadata.json").write_text('{"len": 16}')
    Path("buffer/buffer_metadata.json").write_text('{"batch_size": null}')
    check("buffer")
    Path("buffer/storage/action.memmap").write_bytes(bytes(8))
    assert "action.memmap is cut off" in refused("inspect", "buffer")


def test_torchrl_batches_and_other_keys():
    check(write("h5", padded(TORCHRL) | {"collector/mask": MASK}))
    assert offline_rl.load(write("h5", by_environment(TORCHRL, 0))).lengths.tolist() == 2 * LENGTHS
    check(write("h5", TORCHRL | {"pose": OBS, "next/pose": NEW_OBS, "observation": -OBS}), columns={"obs": "pose"})
    one_hot = write("npz", TORCHRL | {"action": np.eye(3, dtype=int)[np.arange(16) % 3]})
    fitted = offline_rl.load(one_hot, env=lambda: Spaces(Box(-9, 9, (3,)), Discrete(3)))
    assert_same(fitted["actions"], np.arange(16) % 3)


def with_a_row_per_observation(at):
    """Zeros go in before the rows `at` of the actions and the rewards."""
    last = np.isin(np.arange(19), ENDS + np.arange(3))
    arrays = {"observation": np.concatenate(SEEN), "action": np.insert(ACTIONS, at, 0, 0)}
    arrays |= {"reward": np.insert(REWARDS, at, 0), "is_first": np.roll(last, 1), "is_last": last}
    return arrays | {"is_terminal": last & (np.arange(19) != 12)}


RLDS, DREAMER = with_a_row_per_observation(ENDS), with_a_row_per_observation([0, 4, 11])


@pytest.mark.parametrize("kind", ARRAYS + TABLES)
def test_rlds(kind):
    assert "has_new_obs" not in check(write(kind, RLDS))


def test_rlds_episodes_hold_their_steps():
    episodes = [{name: x[rows] for name, x in RLDS.items()} for rows in np.split(np.arange(19), [5, 13])]
    check(write("h5", {f"{i}/steps/{name}": x for i, each in enumerate(episodes) for name, x in each.items()}))
    rows = [{"steps": pd.DataFrame({k: x.tolist() for k, x in each.items()}).to_dict("records")} for each in episodes]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet("a.parquet")
    check("a.jsonl")
    check("a.parquet")


def test_a_reward_on_the_last_row_is_never_lost():
    dataset = asked(write("npz", RLDS | {"reward": 1.0 * (np.arange(19) == 4)}), "is_last rows have a reward")
    assert (dataset.lengths.tolist(), dataset.returns.tolist()) == ([5, 7, 5], [1, 0, 0])
    assert offline_rl.load("a.npz", columns={"dones": "is_last"}).lengths.tolist() == [5, 8, 6]


def test_actions_that_led_to_their_row():
    asked(write("npz", DREAMER), "--assume previous-action")
    check("a.npz", assume="previous-action")
    Path("drq").mkdir()
    for i, rows in enumerate(np.split(np.arange(19), [5, 13])):
        episode = {name: DREAMER[name][rows] for name in ("observation", "action", "reward")}
        np.savez(f"drq/{i}.npz", **episode, discount=1.0 - DREAMER["is_terminal"][rows, None])
    asked("drq", "dummy.*--assume previous-action", episode_per_file=True)
    assert check("drq", episode_per_file=True, assume="previous-action")["t"][:5].tolist() == [0, 1, 2, 3, 0]


def test_a_person_who_starts_at_rest_is_no_dummy():
    at_rest = np.isin(np.arange(16), [0, 1, 4, 5, 11, 12])[:, None]
    assert offline_rl.load(write("npz", {"obs": OBS, "actions": ACTIONS * ~at_rest, "episode_ends": ENDS})).steps == 16


@pytest.mark.parametrize("kind", ["npz", "jsonl"])
def test_rows_on_which_an_environment_only_resets(kind):
    at = ENDS[:-1]
    resets = {"obs": NEW_OBS[at - 1], "next_obs": OBS[at], "actions": 0.5}
    path = write(kind, {name: np.insert(x, at, resets.get(name, 0), 0) for name, x in WHOLE.items()})
    asked(path, "--assume autoreset")
    check(path, assume="autoreset")


def test_resets_show_in_the_rewards_unless_every_episode_begins_unpaid():
    arrays = {name: np.tile(x.T, 3).T for name, x in WHOLE.items() if name != "next_obs"}
    starts = np.roll(np.tile(LAST, 3), 1)
    assert offline_rl.load(write("npz", arrays | {"rewards": 1.0 - starts})).episodes == 9
    starts[0] = False
    asked(write("npz", arrays | {"rewards": 1.0 - starts}), "--assume autoreset")


def test_terminations_at_the_time_limit():
    episodes = [{"obs": np.ones((201, 3)).tolist(), "acts": [[0.5]] * 200, "rews": [-1] * 200, "terminal": True}]
    pd.DataFrame(episodes).to_parquet("a.parquet")
    dataset = offline_rl.load("a.parquet", env="Pendulum-v1")
    assert dataset["truncateds"][-1] and not dataset["terminateds"].any()
    write("npz", STEPS | {"episode": np.repeat(range(3), LENGTHS), "terminal": LAST})
    asked("a.npz", "--map dones=", horizon=7)
    assert_same(offline_rl.load("a.npz", horizon=7, columns={"dones": "terminal"})["truncateds"], TIMEOUT)


def test_a_step_number_that_is_a_clock():
    path = write("npz", STEPS | {"episode_ends": ENDS, "timestep": 20 * np.arange(16)})
    assert not asked(path, "jumps from 0 to 20.*--map clock=")["has_new_obs"].any()
    assert_same(offline_rl.load(path, columns={"clock": "timestep"})["has_new_obs"], ~LAST)


def groups(prefix):
    rows = np.split(np.arange(16), ENDS[:-1])
    return {f"{prefix}_{i}/{name}": x[rows[i]] for i in range(3) for name, x in WHOLE.items()}


@pytest.mark.parametrize("prefix", ["episode", "episodes/run", "data/demo"])
def test_notes_beside_a_group_per_episode(prefix):
    side = "data/" * prefix.startswith("data")
    with pytest.warns(OfflineRLWarning, match="left out: config, returns"):
        check(write("h5", groups(prefix) | {f"{side}returns": [1, 2, 3], f"{side}config/seed": 1}))


@pytest.mark.parametrize("kind", ["h5", "npz", "zarr"])
def test_map_reaches_into_groups_of_arrays(kind):
    frames = RNG.integers(256, size=(16, 8, 8, 3), dtype=np.uint8)
    arrays = {"robot/arm/pose": OBS, "robot/command": ACTIONS, "robot/top": frames, "reward": REWARDS}
    path = write(kind, arrays | {"episode_ends": ENDS})
    check(path, whole=False, columns={"obs": "robot/arm/pose", "actions": "robot.command"})
    both = offline_rl.load(path, columns={"obs": "robot/arm/pose,robot/top", "actions": "robot/command"})
    assert_same(both["obs"], {"robot": {"arm": {"pose": OBS}, "top": frames}})


def test_robomimic_splits():
    splits = {"mask/train": [b"demo_0", b"demo_2"], "mask/valid": [b"demo_1"], "mask/fast": [b"demo_0"]}
    assert check(write("h5", groups("data/demo") | splits))["split"][ENDS - 1].tolist() == [
        "fast,train",
        "valid",
        "train",
    ]


def test_the_order_of_flattened_keys():
    space = Dict([("speed", Box(-9, 9, (1,))), ("gear", Discrete(2)), ("goal", Box(-9, 9, (2,)))])
    flat = [gymnasium.spaces.flatten(space, {"speed": [i], "gear": 1, "goal": [7, 8]}) for i in range(3)]
    write("npz", {"obs": flat, "actions": [0, 1, 0], "episode": [0, 0, 0]})
    obs = offline_rl.load("a.npz", env=lambda: Spaces(space, Discrete(2)), assume="gymnasium-order")["obs"]
    assert [obs[key][2].tolist() for key in space] == [[2], 1, [7, 8]]
    with pytest.raises(DataError, match="gymnasium-order"):
        offline_rl.load("a.npz", env=lambda: Spaces(space, Discrete(2)))


def test_minari_keeps_an_environments_settings():
    settings = {"g": 2.0, "max_episode_steps": 20}
    offline_rl.record("Pendulum-v1", env_args=settings, episodes=2, out="a.parquet")
    with pytest.warns(OfflineRLWarning) as caught:
        offline_rl.convert("a.parquet", "swing", file_format="minari")
    assert any("swing-v0" in str(each.message) for each in caught)
    assert json.loads(Path("swing/data/metadata.json").read_text())["dataset_id"] == "swing-v0"
    assert offline_rl.load("swing").metadata == {"env_args": settings}
    assert offline_rl.evaluate(offline_rl.train("bc", demos="swing", steps=1, out="run"), episodes=1).lengths == [20]
