from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import offline_rl
from offline_rl import Evaluation
from tests.envs import Counter, Drawn
from tests.helpers import cli, cli_json, refused
from tests.learners import tiny


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (1001, 1.9623)])
def test_the_interval_of_the_return_is_students(count, quantile):
    returns = np.arange(count, dtype=float)
    margin = quantile * returns.std(ddof=1) / count**0.5
    low, high = Evaluation(returns.tolist(), [1] * count, []).return_interval
    assert (returns.mean() - low, high - returns.mean()) == pytest.approx((margin, margin), rel=1e-4)


@pytest.mark.parametrize(("successes", "interval"), [(8, (0.4902, 0.9433)), (10, (0.7225, 1)), (0, (0, 0.2775))])
def test_the_interval_of_the_success_rate_is_wilsons(successes, interval):
    result = Evaluation([0.0] * 10, [1] * 10, [index < successes for index in range(10)])
    assert result.success_interval == pytest.approx(interval, abs=1e-4)


@pytest.fixture
def run():
    return offline_rl.train("ppo", env=Drawn, steps=16, out="run", options=tiny("ppo"))


def test_the_command_gives_intervals_where_there_are_any(run):
    assert "100% (95% interval 72% to 100%)" in cli("evaluate", "run", "--episodes", 10).stdout
    result = cli_json("evaluate", "run", "--episodes", 1, "--env", "tests.envs:Counter")
    assert [result[key] for key in ("return_interval", "success_rate", "success_interval")] == [None] * 3


@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "films/a.webm"])
def test_a_video_shows_every_step_of_the_first_three_episodes(run, name):
    assert cli_json("evaluate", "run", "--episodes", 5, "--video", name) == cli_json("evaluate", "run", "--episodes", 5)
    if name.endswith(".gif"):
        with Image.open(name) as film:
            frames = [np.array(film.seek(index) or film.convert("RGB")) for index in range(film.n_frames)]
    else:
        with av.open(name) as film:
            frames = [frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]
    assert [frame.mean() for frame in frames] == pytest.approx([0, 50, 100, 150, 200] * 3, abs=6)
    assert "--overwrite" in refused("evaluate", "run", "--video", name)


def test_a_video_that_cannot_be_made_leaves_no_file(run):
    assert ".gif, .mp4 or .webm" in refused("evaluate", "run", "--video", "a.avi")
    with pytest.raises(offline_rl.OfflineRLError, match="draws no pictures"):
        offline_rl.evaluate(run, Counter, video="a.mp4")
    assert not list(Path().glob("*a.*"))
