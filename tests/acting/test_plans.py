import functools
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.models.angles import Angles
from offline_rl.models.config import ModelConfig
from offline_rl.models.joins import joined
from offline_rl.models.model import build_model
from offline_rl.tracing import acceleration
from offline_rl.training.chunks import gaps_of
from tests.envs import Spaces
from tests.helpers import ROOT
from tools.joins import Arm, clone_of_reaches, measured

VECTOR, CAMERA = Box(-1, 1, (3,)), Dict(top=Box(0, 255, (24, 32, 3), np.uint8), joints=Box(-1, 1, (2,)))
CHUNKS = {"length": 8, "executed": 4, "width": 8, "blocks": 1, "sampling_steps": 2}


def untrained(space=VECTOR, chunks=CHUNKS, **options):
    torch.manual_seed(0)
    model = build_model(space, Box(-9, 9, (2,)), ModelConfig.build({"chunks": chunks} | options))
    return ModelPolicy(model, patience=0)


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[None, :, None]


def test_plans_join_smoothly_in_closed_loop_and_still_reach():
    run = clone_of_reaches(".", 300, {"model.chunks.width": 128, "model.chunks.blocks": 1, "train_batch_size": 64})
    rough, smooth = measured(run, Arm, 10, smooth=False), measured(run, Arm, 10)
    assert rough["ratio"] > 1.5 > smooth["ratio"] and smooth["at_join"] < rough["at_join"] / 2
    assert smooth["inside"] < 1.5 * rough["inside"]
    assert smooth["highest_reward"] > rough["highest_reward"] - 0.02
    assert all(measured(run, Arm, 10, executed=executed)["ratio"] < 2 for executed in (3, 16))


@pytest.mark.parametrize("executed", [4, 5, 8, 16])
@pytest.mark.parametrize(("jump", "turn"), [(1, 0), (0, 1), (1, -1)])
def test_a_jump_or_a_turn_between_straight_plans_is_spread_out(executed, jump, turn):
    before, plan = torch.zeros(1, executed, 1), jump + turn * column(*range(16))
    found = joined(before, plan, Angles(), None)
    sizes = torch.cat([before[:, -2:], found[:, :executed]], 1).flatten().diff(n=2).abs()
    assert sizes[:2].mean() < 3 * sizes[2:].mean()
    assert torch.equal(found[:, executed - 2 :], plan[:, executed - 2 :])


def test_a_plan_that_continues_well_or_is_rough_anyway_is_left_alone():
    for path in (column(*range(12)) ** 2, column(1, -1, 1, -1, 0.5, -1, 1, -1, 1, -1, 1, -1)):
        assert torch.equal(joined(path[:, :4], path[:, 4:], Angles(), None), path[:, 4:])


def test_a_gripper_jumps_and_is_never_half_open():
    rng = np.random.default_rng(0)
    actions = np.c_[rng.integers(2, size=500), rng.normal(size=500), np.ones(500), rng.integers(-1, 2, 500)]
    assert gaps_of(actions).tolist() == [1, 0, 0, 1]
    found = joined(torch.zeros(1, 8, 2), torch.ones(1, 8, 2), Angles(), torch.tensor([1.0, 0.0]))
    assert (found[0, :, 0] == 1).all() and 0 < found[0, 0, 1] < 0.2


def test_an_angle_joins_the_short_way_round():
    angles = Angles()
    angles.low, angles.turn = torch.tensor([-math.pi]), torch.tensor([2 * math.pi])
    found = joined(torch.full((1, 8, 1), 3.1), torch.full((1, 8, 1), -3.1), angles, None).flatten()
    assert found[0] > 3.1 and found[-1] == pytest.approx(-3.1) and ((found.abs() - math.pi).abs() < 0.05).all()


@pytest.mark.parametrize("space", [VECTOR, CAMERA], ids=["vector", "camera"])
def test_plan_tells_what_the_policy_then_does_and_leaves_the_episode_alone(space):
    asked, plain, observations = untrained(space).agent(), untrained(space).agent(), samples(space, 12)
    actions = np.array([plain(obs) for obs in observations])
    for t, obs in enumerate(observations):
        chunk, left = asked.plan(obs), 4 - t % 4
        assert chunk.shape == (8, 2) and np.array_equal(asked(obs), actions[t])
        np.testing.assert_allclose(chunk[:left], actions[t : t + left], atol=1e-6)
    with pytest.raises(OfflineRLError, match="has no plan"):
        untrained(chunks={}).agent().plan(np.zeros(3))


def test_a_dropped_plan_is_neither_executed_nor_joined_but_the_history_stays():
    first, second, third = samples(VECTOR, 3)

    def after_drop(before, **chunks):
        policy = untrained(chunks=CHUNKS | chunks).agent()
        policy(first)
        policy(before)
        policy.drop_plan()
        return policy(third)

    assert np.array_equal(after_drop(second), after_drop(second, smooth=False))
    assert not np.allclose(after_drop(second), after_drop(first))


def test_pictures_are_shrunk_only_for_a_plan_and_encoded_only_in_it():
    policy, calls = untrained(CAMERA, image_size=[12, 16]), []
    model = policy.model
    for name, part in (("shrink", model.preprocess.shrinks["1"]), ("encode", model.actor.encoder)):
        part.register_forward_hook(lambda *_, name=name: calls.append(name))
    agent, steps = ModelPolicy(model).agent(), []
    for obs in samples(CAMERA, 5):
        agent(obs)
        steps.append(set(calls))
        calls.clear()
    assert steps == [{"shrink", "encode"}, set(), set(), {"shrink"}, {"shrink", "encode"}]
    assert sum(part.size for part in policy.initial_state()) < 12 * 16 * 3 + 20


def test_skipping_pictures_changes_no_action():
    skipping, watching = (untrained(CAMERA, CHUNKS | {"history": 3}) for _ in range(2))
    watching._chunk_actor.has_pictures = False
    skipping, watching = skipping.agent(), watching.agent()
    assert all(np.array_equal(skipping(obs), watching(obs)) for obs in samples(CAMERA, 9))


@pytest.mark.parametrize(
    ("space", "options"),
    [(VECTOR, {}), (CAMERA, {}), (CAMERA, {"chunks": {}}), (VECTOR, {"chunks": {}, "use_lstm": True})],
    ids=["chunks", "chunks-camera", "camera", "memory"],
)
def test_a_warm_policy_traces_nothing_more_and_acts_the_same(space, options, monkeypatch):
    cold, warm = untrained(space, **options).agent(), untrained(space, **options)
    expected, random_state = [cold(obs) for obs in samples(space, 6)], torch.get_rng_state()
    warm.warm_up()
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.delattr(acceleration.Accelerator, "_fastest_faithful")
    warm = warm.agent()
    np.testing.assert_array_equal([warm(obs) for obs in samples(space, 6)], expected)


def test_a_run_of_version_2_does_not_smooth():
    assert not offline_rl.Run(ROOT / "tests/release/v2/run-flow").load_model().config.chunks.smooth


def test_an_export_plans_and_reads_pictures_only_when_due_in_any_row():
    offline_rl.record(functools.partial(Spaces, CAMERA, Box(-1, 1, (2,))), episodes=2, out="demos.parquet")
    options = {f"model.chunks.{key}": value for key, value in CHUNKS.items()} | {"model.image_size": [12, 16]}
    run = offline_rl.train("flow", demos="demos.parquet", steps=2, out="run", options=options)
    size = offline_rl.export(run, "a.onnx")["inputs"][-1]["shape"][1]
    kinds = [node.op_type for node in onnx.load("a.onnx").graph.node]
    assert kinds.count("If") == 2 and not {"Conv", "Gemm", "LayerNormalization"} & set(kinds)
    assert size < 12 * 16 * 3 + 20
    assert str(ROOT).encode() not in Path("a.onnx").read_bytes()

    session, state = onnxruntime.InferenceSession("a.onnx"), np.zeros((2, size), np.float32)
    policies, observations = [run.load_policy() for _ in range(2)], iter(samples(CAMERA, 24))
    for t in range(12):
        if t == 6:  # from here on, the two rows plan at different steps
            state[1] = 0
            policies[1].reset()
        rows = next(observations), next(observations)
        inputs = {f"obs.{key}": np.float32([row[key] for row in rows]) for key in CAMERA}
        broken = inputs | {"obs.top": inputs["obs.top"] * np.float32([1 / 255, np.nan])[:, None, None, None]}
        refused, kept = session.run(None, broken | {"state": state})
        assert np.isnan(refused).all() and np.array_equal(kept, state)
        actions, state = session.run(None, inputs | {"state": state})
        np.testing.assert_allclose(actions, [policy(row) for policy, row in zip(policies, rows)], atol=1e-5)
