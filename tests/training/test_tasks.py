"""One policy for several tasks, from the data to evaluation."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl
from offline_rl import Dataset, OfflineRLError
from offline_rl.algorithms.bc import BC
from offline_rl.data.demos.tasks import told
from tests.goal_envs import Bits, Point
from tests.learners import tiny

GOALS = {"go east": (1, 0), "go north": (0, 1), "go west": (-1, 0)}
KNOWN = "'go east', 'go north', 'go west'"
START = np.zeros(2, np.float32)


class Errands(gymnasium.Env):
    """A point that starts at 0, and does not see where it should go.

    Its task is "asked" for in `options`, "drawn" at random, or "silent", which is always to go east without saying so.
    """

    observation_space, action_space = Box(-9, 9, (2,)), Box(-1, 1, (2,))

    def __init__(self, mode="asked"):
        self.mode = mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        drawn = list(GOALS)[self.np_random.integers(3)]
        self.task = {"asked": (options or {}).get("task", drawn), "drawn": drawn, "silent": "go east"}[self.mode]
        self.place, self.steps = START, 0
        return self.place, {} if self.mode == "silent" else {"task": self.task}

    def step(self, action):
        self.place, self.steps = np.float32(self.place + 0.25 * action), self.steps + 1
        distance = float(np.linalg.norm(self.place - GOALS[self.task]))
        return self.place, -distance, False, self.steps == 8, {"is_success": distance < 0.2}


def demonstrations(each=6, tasks=tuple(GOALS)):
    env, rows, rng = Errands(), [], np.random.default_rng(0)
    for task in tasks * each:
        obs, truncated = env.reset(options={"task": task})[0], False
        while not truncated:
            action = np.float32(np.clip(2 * (GOALS[task] - obs) + rng.normal(size=2) * 0.1, -1, 1))
            new_obs, reward, _, truncated, _ = env.step(action)
            rows.append((obs, action, reward, new_obs, False, truncated, task))
            obs = new_obs
    names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "task")
    return Dataset.from_arrays(dict(zip(names, map(list, zip(*rows)))), env.observation_space, env.action_space)


def without_column(data):
    return Dataset(data.batch.without("task"), data.offsets, data.header)


def train(algorithm="bc", demos=None, steps=2, out="run", **more):
    return offline_rl.train(algorithm, demos=demonstrations() if demos is None else demos, steps=steps, out=out, **more)


def first_actions(policy):
    return [policy.predict(START[None], task=task)[0] for task in policy.tasks]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    options = {"evaluation_interval": 150, "evaluation_duration": 3}
    return train(steps=300, out=tmp_path_factory.mktemp("tasks") / "run", env=Errands, options=options)


@pytest.mark.parametrize("mode", ["asked", "drawn"])
def test_one_clone_does_each_of_three_tasks_from_the_same_start(clone, mode):
    found = offline_rl.evaluate(clone, env_args={"mode": mode}, episodes=15)
    assert {task: own.success_rate for task, own in found.by_task.items()} == dict.fromkeys(GOALS, 1.0)
    assert [row["task"] for row in found.as_dict()["tasks"]] == list(GOALS)
    one = offline_rl.evaluate(clone, env_args={"mode": mode}, episodes=4, task="go west")
    assert one.tasks == 4 * ["go west"] and one.success_rate == 1


def test_tasks_take_turns_where_the_environment_names_none(clone):
    rows = offline_rl.evaluate(clone, env_args={"mode": "silent"}, episodes=6).as_dict()["tasks"]
    assert [(row["episodes"], row["success_rate"]) for row in rows] == [(2, 1), (2, 0), (2, 0)]


def test_an_environment_that_names_no_task_chooses_no_checkpoint():
    silent = {"env": Errands, "env_args": {"mode": "silent"}, "options": {"evaluation_duration": 3}}
    assert train(**silent).best()[1] == "validation_loss"
    run = train(out="east", task="go east", **silent)
    assert run.best()[1] == "evaluation/success_rate"
    assert offline_rl.evaluate(run, episodes=2).tasks == 2 * ["go east"]


def test_the_policy_takes_plain_observations_and_a_task(clone):
    policy = offline_rl.load_policy(clone)
    assert policy.tasks == list(GOALS) and policy.observation_space == Errands.observation_space
    for task, goal in GOALS.items():
        policy.reset(task=task)
        assert np.allclose(policy(START), goal, atol=0.3)
        assert np.allclose(policy.predict(START[None]), goal, atol=0.3)
    assert np.allclose(policy.predict(np.zeros((3, 2)), task=list(GOALS)), list(GOALS.values()), atol=0.3)


def test_a_missing_or_unknown_task_is_refused_with_the_list(clone):
    policy = offline_rl.load_policy(clone)
    for call in (
        policy.reset,
        lambda: policy(START),
        lambda: policy.predict(START[None]),
        lambda: policy.reset(task="go south"),
        lambda: offline_rl.evaluate(clone, task="go south"),
        lambda: train(env=Errands, task="go south"),
        lambda: train(demos=demonstrations().with_columns(task=["go south"] * 144), init=clone),
        lambda: train(demos=without_column(demonstrations()), init=clone),
        lambda: train(demos=[demonstrations(), without_column(demonstrations(1))]),
        lambda: train("td3", env=Errands, env_args={"mode": "silent"}),
    ):
        with pytest.raises(OfflineRLError, match=KNOWN):
            call()


def test_a_constant_task_changes_nothing():
    data = demonstrations(tasks=("go west",))
    named, plain = (
        offline_rl.load_policy(train(demos=x, out=str(i))) for i, x in enumerate([data, without_column(data)])
    )
    named.reset()
    named.reset(task="go west")
    assert named.tasks == [] and np.array_equal(named(START), plain(START))
    with pytest.raises(OfflineRLError, match="knows 'go west'"):
        named.reset(task="go east")
    with pytest.raises(OfflineRLError, match="no input for a task"):
        train(init="0")


def test_ids_are_refused_and_the_remedy_works():
    data = demonstrations(8)
    data.with_columns(task=[f"job {x}" for x in data["eps_id"]]).save("jobs.parquet")
    with pytest.raises(OfflineRLError, match="--map note=task"):
        train(demos="jobs.parquet")
    assert offline_rl.load_policy(train(demos=offline_rl.stream("jobs.parquet", columns={"note": "task"}))).tasks == []


@pytest.mark.parametrize(
    ("column", "tasks"),
    [
        (np.arange(144) // 8 % 2, ["0", "1"]),
        (np.arange(144) / 7, []),
        (np.ones((144, 2)) * np.arange(144)[:, None], []),
    ],
)
def test_whole_numbers_name_tasks_and_other_numbers_do_not(column, tasks):
    assert offline_rl.load_policy(train(demos=demonstrations().with_columns(task=column))).tasks == tasks


def test_a_task_that_changes_inside_an_episode_is_learned_by_the_step():
    signs = np.tile([1, 1, -1, -1], 10)
    columns = {
        "obs": np.zeros((40, 2), np.float32),
        "actions": np.float32(signs[:, None]),
        "eps_id": np.arange(40) // 4,
    }
    data = Dataset.from_arrays(columns | {"task": ["lift" if sign > 0 else "lower" for sign in signs]})
    assert np.allclose(first_actions(offline_rl.load_policy(train(demos=data, steps=100))), [[1], [-1]], atol=0.3)


def test_named_columns_keep_their_names():
    data = demonstrations()
    frame = pd.DataFrame({"x": data["obs"][:, 0], "y": data["obs"][:, 1], "push": data["actions"][:, 0]})
    frame = frame.assign(task=data["task"], episode=data["eps_id"])
    table = Dataset.from_pandas(frame, columns={"obs": "x,y", "actions": "push"})
    policy = offline_rl.load_policy(train(demos=table, steps=100))
    assert policy.predict(frame[:24:8])["push"].round().tolist() == [1, 0, -1]
    policy.reset(task="go west")
    assert policy({"y": 0, "x": 0}) < -0.5


def test_data_on_disk_is_told_as_data_in_memory_is():
    demonstrations().save("all.parquet")
    small = offline_rl.stream("all.parquet", limits={"memory_bytes": 4000})
    runs = [train(demos="all.parquet"), train(demos=small, out="spooled")]
    assert runs[0].spaces == runs[1].spaces and runs[0].settings["demos_digest"] == runs[1].settings["demos_digest"]


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ("flow", {}),
        ("marwil", {}),
        ("td3bc", {}),
        ("iql", {}),
        ("cql", {}),
        ("world", {"options": {"window": 1}}),
        ("bc", {"options": {"model.use_lstm": True}}),
        ("td3", {"env": Errands, "options": {"imitation.clone_updates": 2}}),
        ("sac", {"env": Errands, "env_args": {"mode": "silent"}, "task": "go east", "recipe": "none"}),
        ("ddpg", {"env": Errands, "options": {"imitation.clone_updates": 2}}),
        ("a3c", {"env": Errands, "workers": 1, "options": {"imitation.clone_updates": 2}}),
        ("ppo", {"env": Errands, "workers": 1, "options": {"imitation.clone_updates": 2}}),
    ],
)
def test_every_learner_is_told_the_task_and_resumes(algorithm, more):
    demonstrations().save("all.parquet")
    steps = 40 if "env" in more else 2
    train(algorithm, "all.parquet", steps, **more)
    policy = offline_rl.load_policy(offline_rl.train(algorithm, steps=steps + 2, out="run", resume=True), "last")
    assert len({action.tobytes() for action in first_actions(policy)}) == 3


@pytest.mark.parametrize(("algorithm", "env"), [("dqn", Bits), ("td3", Point), ("bc", Point)])
def test_hindsight_goes_with_tasks(algorithm, env):
    for seed, task in enumerate("ab"):
        offline_rl.record(env, task=task, episodes=3, seed=10 * seed, out=f"{task}.parquet")
    online = {} if algorithm == "bc" else {"imitation.clone_updates": 2, "num_steps_sampled_before_learning_starts": 20}
    options = tiny(algorithm, **online, **{"hindsight.share": 0.8})
    run = train(algorithm, ["a.parquet", "b.parquet"], 30, env=env, task="b", options=options)
    assert run.metrics()[-1]["updates"] > 0 and run.load_policy().tasks == ["a", "b"]
    assert offline_rl.evaluate(run, episodes=1, task="a").tasks == ["a"]


def test_a_policy_of_init_keeps_its_tasks(clone):
    fewer = train(demos=demonstrations(tasks=("go west",)), init=clone)
    online = offline_rl.train("ppo", env=Errands, init=clone, steps=16, out="online")
    for run in (fewer, online):
        assert np.allclose(first_actions(offline_rl.load_policy(run)), list(GOALS.values()), atol=0.4)


def test_ope_judges_policies_with_and_without_tasks(clone):
    logs, plain = demonstrations(8), train(demos=without_column(demonstrations()))
    judged = [clone, offline_rl.load_policy(clone), plain, lambda obs: np.float32([1, 0]) - obs]
    results = offline_rl.ope(judged, logs, estimators=["fqe"], fqe_updates=5)["runs"]
    values = [each["estimates"]["fqe"] for each in results if each["run"] in (str(clone.path), "Agent")]
    assert len(results) == 4 and values[0] == values[1]


def test_the_report_has_a_row_per_task(clone):
    offline_rl.report([clone.path], "report.html")
    table = Path("report.html").read_text().partition("By task")[2].partition("</table>")[0]
    assert all(task in table for task in GOALS)
    assert all(clone.metrics()[-1][f"evaluation/tasks/{task}/success_rate"] == 1 for task in GOALS)


def test_success_once_counts_a_goal_that_was_left_again():
    data = without_column(demonstrations())
    run = train(demos=data.with_columns(actions=np.tile(np.float32([1, 0]), (144, 1))), steps=100)
    found = offline_rl.evaluate(run, Errands, env_args={"mode": "silent"}, episodes=2).as_dict()
    assert (found["success_rate"], found["success_once_rate"]) == (0, 1)
    assert "tasks" not in found


def test_a_spreadsheets_title_names_the_column_too():
    rows = [f"{i % 4},{i // 4 % 2 - 0.5},{i // 4}, {('wipe', 'stack')[i // 4 % 2]}" for i in range(16)]
    Path("log.csv").write_text("\n".join(["Obs,Action,Episode,Task", *rows]) + "\n")
    assert offline_rl.load_policy(train(demos="log.csv")).tasks == ["stack", "wipe"]


@pytest.mark.parametrize("seed", range(4))
def test_every_task_keeps_an_episode_to_learn_from(seed):
    data = Dataset.concatenate([demonstrations(1), demonstrations(5, ("go east",))])
    options = {"validation_fraction": 0.5, "best_fraction": 0.5}
    kept, _ = BC.episodes_to_learn(BC.Config(**options), told(data, list(GOALS)), seed)
    assert set(kept["task"]) == set(GOALS)


def test_recording_tells_a_run_its_task_and_writes_it(clone):
    silent = {"env_args": {"mode": "silent"}, "episodes": 1}
    offline_rl.record(Errands, clone, task="go west", out="west.jsonl", **silent)
    offline_rl.record(Errands, clone, episodes=6, out="drawn.jsonl")
    for episode in (*offline_rl.load("west.jsonl"), *offline_rl.load("drawn.jsonl")):
        assert np.allclose(episode["new_obs"][-1], GOALS[episode["task"][0]], atol=0.2)
    assert set(offline_rl.load("west.jsonl")["task"]) == {"go west"}
    with pytest.raises(OfflineRLError, match=KNOWN):
        offline_rl.record(Errands, clone, out="none.jsonl", **silent)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_the_export_takes_the_number_of_the_task(clone, suffix):
    inputs = {"obs": np.zeros((4, 2), np.float32), "task": np.float32([0, 1, 2, 3])}
    runtime = pytest.importorskip("onnxruntime") if suffix == ".onnx" else None
    result = offline_rl.export(clone, path := f"policy{suffix}")
    if runtime:
        session = runtime.InferenceSession(path)
        actions, stored = session.run(None, inputs)[0], session.get_modelmeta().custom_metadata_map
    else:
        program = torch.export.load(path, extra_files=(stored := {"tasks.json": ""}))
        actions = program.module()(*map(torch.tensor, inputs.values())).numpy()
    assert [each["name"] for each in result["inputs"]] == list(inputs)
    assert json.loads(stored["tasks.json"]) == result["tasks"] == list(GOALS)
    assert np.allclose(actions[:3], first_actions(offline_rl.load_policy(clone)), atol=1e-5)
    assert np.isnan(actions[3]).all()


def test_an_exported_flow_policy_follows_its_task_across_smooth_joins():
    chunks = {"length": 4, "executed": 3, "width": 8, "blocks": 1, "sampling_steps": 1}
    run = train("flow", options={f"model.chunks.{key}": value for key, value in chunks.items()})
    described = offline_rl.export(run, "policy.onnx")["inputs"]
    session = pytest.importorskip("onnxruntime").InferenceSession("policy.onnx")
    policies, state = [run.load_policy() for _ in GOALS], np.zeros((3, described[-1]["shape"][1]), np.float32)
    run.options["model"]["chunks"]["smooth"] = False
    for policy, task in zip([*policies, rough := run.load_policy()], [*GOALS, "go east"]):
        policy.reset(task=task)
    for obs in np.float32(np.linspace([0, 0], [0.5, 0.3], 7) ** 2):
        inputs = {"obs": np.tile(obs, (3, 1)), "task": np.float32([0, 1, 2]), "state": state}
        (actions, state), unsmoothed = session.run(None, inputs), rough(obs)
        np.testing.assert_allclose(actions, [policy(obs) for policy in policies], atol=1e-5)
    assert [each["name"] for each in described] == list(inputs)
    assert not np.allclose(actions[0], unsmoothed, atol=1e-3) and not np.allclose(actions[0], actions[2], atol=0.1)
