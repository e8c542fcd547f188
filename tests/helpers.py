import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from offline_rl import Dataset
from offline_rl.cli import main

ROOT = Path(__file__).parent.parent
EXTERNAL = Path(os.environ.get("OFFLINE_RL_TEST_DATA", "/nonexistent")).resolve()
needs_external_data = pytest.mark.skipif(not EXTERNAL.is_dir(), reason="OFFLINE_RL_TEST_DATA is not set")
COMMAND = [sys.executable, "-m", "offline_rl"]


def cli(*arguments):
    """Run a command in this process. An exception that escapes it fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refused(*arguments):
    """The message of a command that must fail."""
    result = cli(*arguments)
    assert result.exit_code != 0, result.output
    return result.output


def process(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def columns(lengths=(3, 2), **extras):
    """Episodes in which `obs` counts the rows. The first terminates, and the others meet a time limit."""
    steps, last = sum(lengths), np.cumsum(lengths) - 1
    obs = np.arange(steps, dtype=np.float32)[:, None] + 100 * np.repeat(np.arange(len(lengths)), lengths)[:, None]
    return {
        "obs": obs.astype(np.float32),
        "actions": np.arange(steps) % 2,
        "rewards": np.arange(steps, dtype=np.float32),
        "new_obs": (obs + 1).astype(np.float32),
        "terminateds": np.isin(np.arange(steps), last[:1]),
        "truncateds": np.isin(np.arange(steps), last[1:]),
        "eps_id": np.repeat(np.arange(len(lengths)), lengths),
        "t": np.concatenate([np.arange(length) for length in lengths]),
        **extras,
    }


def small_dataset(lengths=(3, 2), **extras):
    return Dataset.from_arrays(columns(lengths, **extras))


def assert_same(actual, expected, path=""):
    """Equal in structure, type, dtype, shape and every bit, except for the payloads of NaNs."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected) and len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{path}.{index}")
    elif isinstance(expected, np.ndarray | np.generic | float):
        assert isinstance(actual, np.ndarray) == isinstance(expected, np.ndarray), path
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        if expected.dtype == object:
            assert_same(actual.tolist(), expected.tolist(), path)
        else:
            known = expected == expected
            assert (actual == actual).tolist() == known.tolist(), path
            assert actual[known].tobytes() == expected[known].tobytes(), path
    else:
        assert type(actual) is type(expected) and actual == expected, path


def assert_same_dataset(actual, expected):
    assert_same(dict(actual.batch), dict(expected.batch))
    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert (actual.observation_space, actual.action_space) == (expected.observation_space, expected.action_space)
    assert actual.env_id == expected.env_id
    assert_same(actual.metadata, expected.metadata)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)
