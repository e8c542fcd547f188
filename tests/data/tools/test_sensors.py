import json
import shlex

import numpy as np
import pytest

import offline_rl
from offline_rl.data.statistics import signals
from offline_rl.data.tools.sensors import sensor_faults
from tests.data.tools.arms import episode, filmed, recording
from tests.helpers import ROOT, cli

SENSORS = [{}, {"noise": 0.002}, {"noise": 0.001, "units": 1000}, {"noise": 3e-4, "tick": 0.002}]


def faults(data):
    """The kind, episode, step and entries of each."""
    pool = signals.signals_of(data, 0, {})
    return [(x.kind, x.episode, x.row - data.offsets[x.episode], x.entries) for x in sensor_faults(pool)]


def arm(seed=0, episodes=8, **options):
    rng = np.random.default_rng(seed)
    return [episode(rng, 10, 10, **options) for _ in range(episodes)]


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("rows", [slice(25, 50), slice(35, None), slice(0, None), slice(0, 45)], ids=str)
def test_a_stuck_joint_is_found(sensor, rows):
    episodes = arm(**sensor)
    episodes[5][0][rows, 1] = episodes[5][0][rows.start, 1]
    assert faults(recording(episodes)) == [("frozen", 5, pytest.approx(rows.start, abs=1), ["obs[1] (lift)"])]


# A joint that stops for good at its greatest value in a lone episode may have reached its limit.
@pytest.mark.parametrize(("episodes", "rows"), [(1, slice(25, 50)), (8, slice(25, 50)), (8, slice(35, None))], ids=str)
def test_a_stuck_joint_is_found_without_a_command_to_compare_it_with(episodes, rows):
    recorded = arm(episodes=episodes, control="velocity", noise=0.002)
    recorded[0][0][rows, 2] = recorded[0][0][rows.start, 2]
    assert faults(recording(recorded)) == [("frozen", 0, rows.start, ["obs[2] (elbow)"])]


@pytest.mark.parametrize("blur", [0, 1])
@pytest.mark.parametrize("rows", [slice(25, 50), slice(0, None)], ids=str)
def test_a_camera_that_repeats_a_frame_is_found(rows, blur):
    episodes = arm(episodes=4, noise=0.001)
    cameras = [filmed(states) for states, _ in episodes]
    assert not faults(recording(episodes, cameras))
    frozen = cameras[2][rows]
    frozen[:] = frozen[0] + np.random.default_rng(0).integers(blur + 1, size=frozen.shape)
    assert faults(recording(episodes, cameras)) == [("frozen", 2, rows.start, ["obs.top"])]


def test_a_camera_that_never_changes_is_found_and_a_picture_of_the_goal_is_sound():
    episodes = arm(episodes=3)
    goals = [filmed(states)[np.full(len(states), -1)] for states, _ in episodes]
    assert not faults(recording(episodes, goals))
    assert [fault[:2] for fault in faults(recording(episodes, [x * 0 for x in goals]))] == [
        ("frozen", i) for i in range(3)
    ]


@pytest.mark.parametrize("sensor", SENSORS)
def test_spikes_and_motionless_episodes_are_found(sensor):
    episodes, units = arm(**sensor), sensor.get("units", 1)
    episodes[1][0][40, 0] += 5 * units
    episodes[2][1][7, 2] = -40 * units
    episodes[6] = tuple(x[:rows] for x, rows in zip(episode(np.random.default_rng(1), 50, **sensor), (41, 40)))
    spikes = [("spike", 1, 40, ["obs[0] (pan)"]), ("spike", 2, 7, ["actions[2] (elbow)"])]
    assert faults(recording(episodes)) == [("motionless", 6, 0, []), *spikes]


def sound_episode(rng, habits):
    """An arm among everything that may rightly hold still or leap."""
    steps, pauses = rng.integers(30, 120), rng.choice([0, 5, 40], 2)
    states, actions = episode(rng, *pauses, steps, habits["control"], **habits["sensor"])
    rows, count = np.arange(len(states)), len(states)
    walk = rng.normal(size=(count, 3)).cumsum(0)
    touched, released = np.sort(rng.integers(count, size=2))
    others = [
        np.full(count, rng.normal()),  # a goal
        np.where(rows < touched, *rng.normal(size=2)),  # one that changes
        walk[rows.clip(touched, released), 0] * (rng.random() < 0.7),  # an object, which may never be touched
        (0.5 + 0.1 * walk[:, 1]).clip(0, 1),  # a valve
        np.maximum(np.sin(rows / 9 + rng.uniform(0, 6)) + rng.normal(), 0) * (rng.random() < 0.9),  # a gripper
        walk[rows // habits["period"] * habits["period"], 2],  # a slow sensor
        np.round(20 + 0.03 * walk[:, 2], 1),  # a coarse one
        *np.eye(3)[np.cumsum(rng.random(count) < 0.05) % 3].T,  # a mode
        rng.integers(5, size=count),
        rng.lognormal(size=count) * (rng.random(count) < 0.1),  # a contact force
        (rng.uniform(-3, 3) + 0.1 * rows + np.pi) % (2 * np.pi) - np.pi,  # an angle
        rng.normal() * 0.6**rows + 1,  # what comes to rest
    ]
    return np.column_stack([states, *others]), actions


def sound_recording(seed):
    rng = np.random.default_rng(seed)
    habits = {
        "control": rng.choice(["position", "velocity"]),
        "sensor": SENSORS[seed % 4],
        "period": rng.integers(2, 30),
    }
    return recording([sound_episode(rng, habits) for _ in range(rng.choice([1, 2, 5, 12, 40]))])


@pytest.mark.parametrize("seed", range(40))
def test_random_sound_recordings_pass(seed):
    assert not faults(sound_recording(seed))


@pytest.mark.parametrize("seed", range(8))
def test_sound_cameras_pass_though_they_are_slow_or_the_arm_pauses(seed):
    rng, period = np.random.default_rng(seed), [1, 3, 15][seed % 3]
    episodes = [episode(rng, *rng.choice([0, 60], 2), **SENSORS[seed % 2]) for _ in range(1 + seed % 4)]
    cameras = [filmed(states, 24)[np.arange(len(states)) // period * period] for states, _ in episodes]
    assert not faults(recording(episodes, cameras))


def test_an_observation_that_is_constant_by_design_or_discrete_is_not_motionless():
    rng = np.random.default_rng(0)
    contexts = [(np.tile(rng.normal(size=2), (21, 1)), rng.normal(size=(20, 1))) for _ in range(6)]
    cells = [(np.eye(4)[rng.integers(size, size=21)], np.zeros((20, 1))) for size in (4, 4, 1, 4)]
    assert not faults(recording(contexts)) and not faults(recording(cells))


@pytest.mark.parametrize("name", ["cartpole-expert.parquet", "mountaincar-noisy.jsonl", "pendulum-noisy.parquet"])
def test_the_samples_pass(name):
    assert offline_rl.validate(ROOT / "datasets" / name)["drop"] == []


@pytest.mark.parametrize("pool_size", [signals.POOL_SIZE, 3000])
def test_validate_gives_the_command_that_removes_the_faults(monkeypatch, pool_size):
    monkeypatch.setattr(signals, "POOL_SIZE", pool_size)
    episodes = arm(episodes=12, noise=0.002)
    episodes[3][0][20:60, 0] = episodes[3][0][20, 0]
    episodes[11][0][30, 2] = 99
    data = recording(episodes)
    data.with_columns(eps_id=data["eps_id"] + 100).save("my arm.jsonl")
    flags = "--limit", "memory_bytes=1", "--map", "obs=obs", "--assume", "as-is"
    result = cli("validate", "my arm.jsonl", *flags)
    assert result.exit_code == 1 and "line 4: episode 3 (eps_id 103), step 20: obs[0]" in result.stdout
    command = shlex.split(result.stdout.splitlines()[-1])
    assert command[:5] == ["offline-rl", "filter", "my arm.jsonl", "--drop", "3,11"] and {*flags} <= {*command}
    assert cli(*command[1:]).exit_code == 0 and offline_rl.validate("clean.parquet")["valid"]
    spike = json.loads(cli("validate", "my arm.jsonl", "--json").stdout)["faults"][1]
    assert (spike["kind"], spike["episode"], spike["step"], spike["entries"]) == ("spike", 11, 30, ["obs[2] (elbow)"])


def test_no_numbers_are_given_while_the_data_does_not_load():
    episodes = arm(noise=0.002)
    episodes[4][0][30, 2] = 99
    data = recording(episodes)
    data["actions"][3] = np.nan
    data.save("a.parquet")
    result = offline_rl.validate("a.parquet")
    assert result["counts"] == {"not finite": 1, "spike": 1} and result["drop"] is None
    assert "validate again" in cli("validate", "a.parquet").stdout
