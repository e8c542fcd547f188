from pathlib import Path

import gymnasium
import pygame
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import OfflineRLError
from tests.envs import Drawn
from tests.helpers import cli_json, refused


@pytest.fixture(autouse=True)
def _a_screen_that_nobody_sees(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


class Typing(gymnasium.Wrapper):
    """Posts one line of key events before each step: `+name` presses, and `-name` releases."""

    def __init__(self, env, script):
        super().__init__(env)
        self.lines = iter(script)

    def render(self):
        return self.env.render()

    def post(self):
        for word in next(self.lines, "+escape").split():
            kind = pygame.KEYDOWN if word[0] == "+" else pygame.KEYUP
            pygame.event.post(pygame.event.Event(kind, key=pygame.key.key_code(word[1:])))

    def reset(self, **keywords):
        self.post()
        return self.env.reset(**keywords)

    def step(self, action):
        outcome = self.env.step(action)
        if not any(outcome[2:4]):
            self.post()
        return outcome


def played(space, script, policy="keyboard", **keywords):
    def env(render_mode):
        drawn = Drawn(render_mode)
        drawn.action_space = space
        return Typing(drawn, script)

    offline_rl.record(env, policy, episodes=9, out="mine.parquet", **{"fps": 1000} | keywords)
    assert offline_rl.validate("mine.parquet")["valid"]
    return offline_rl.load("mine.parquet")


def test_held_keys_repeat_taps_count_once_and_escape_keeps_what_was_played():
    demos = played(Discrete(3), ["", "+left", "", "+right", "-right", "-left +q", "+2 -2"])
    assert demos["actions"].tolist() == [1, 0, 0, 2, 0, 1, 2]
    assert demos.lengths.tolist() == [4, 3] and demos["truncateds"][-1] and "action_logp" not in demos


def test_of_two_actions_the_last_one_chosen_stays():
    assert played(Discrete(2, start=5), ["", "+right -right", "", "+0"])["actions"].tolist() == [5, 6, 6, 5]


def test_keys_on_different_axes_combine():
    demos = played(Box(-2, 2, (2,)), ["", "+left", "+up", "+right"])
    assert demos["actions"].tolist() == [[0, 0], [-2, 0], [-2, 2], [0, 2]]


def test_own_keys_and_waiting_for_each():
    demos = played(Discrete(20), ["+space", "-space +q +b"], keys={"space": 17, "b": 4}, fps=0)
    assert demos["actions"].tolist() == [17, 4]


def test_leaving_at_once_writes_nothing():
    with pytest.raises(OfflineRLError, match="nothing was written"):
        played(Discrete(3), [])
    assert not Path("mine.parquet").exists()


def test_the_command_on_a_real_environment_and_its_mistakes(monkeypatch):
    arguments = ["record", "CartPole-v1", "--policy", "keyboard", "--episodes", 1, "--out", "a.jsonl", "--fps", 1000]
    assert "no key has that name" in refused(*arguments, "--key", "lefft=0")
    assert "0.5 is not an action of Discrete(2)" in refused(*arguments, "--key", "left=0.5")
    assert "Leave out --workers" in refused(*arguments, "--workers", 2)
    assert "are for --policy keyboard" in refused(*arguments, "--policy", "random")
    assert cli_json(*arguments, "--key", "none=1")["episodes"] == 1
    assert set(offline_rl.load("a.jsonl")["actions"]) == {1}
    monkeypatch.delenv("SDL_VIDEODRIVER")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "offscreen")
    assert "needs a screen" in refused(*arguments, "--overwrite")


def test_a_supervisor_takes_over_while_a_key_is_down_and_space_holds_still():
    script = ["", "+left", "", "-left", "+space", "-space"]
    demos = played(Box(-2, 2, (1,)), script, lambda obs: [0.5], supervisor="keyboard")
    assert demos["actions"].ravel().tolist() == [0.5, -2, -2, 0.5, 0, 0.5]
    assert demos["intervened"].tolist() == [False, True, True, False, True, False]


def test_step_by_step_return_lets_the_policy_act():
    demos = played(Discrete(2), ["+return", "+left", "+return"], lambda obs: 1, supervisor="keyboard", fps=0)
    assert demos["actions"].tolist() == [1, 0, 1] and demos["intervened"].tolist() == [False, True, False]
