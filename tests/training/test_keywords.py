import inspect
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import offline_rl
from offline_rl.cli import flags, main
from tests.helpers import ROOT

DEMOS = ROOT / "datasets/cartpole-expert.parquet"


def test_the_command_has_a_flag_for_each_keyword_and_no_other():
    keywords = inspect.signature(offline_rl.train).parameters.keys()
    assert keywords - inspect.signature(offline_rl.Trainer).parameters.keys() == {"seeds", "sweep", "explain"}
    names = {each.name for each in main.commands["train"].params} - set(flags.READING)
    assert keywords - names == {"algorithm", "options", "progress", "on_row"}
    assert names - keywords == {"algo", "config", "assignments", "as_json"}


@pytest.mark.parametrize("function", [offline_rl.train, offline_rl.Trainer])
def test_a_misspelt_keyword_gets_a_suggestion(function):
    with pytest.raises(TypeError, match=r"'recipy'.*'recipe'"):
        function("bc", steps=1, out="run", recipy="none")


def test_explaining_needs_no_folder_and_touches_none():
    Path("taken").mkdir()
    Path("taken/notes.txt").touch()
    explained = offline_rl.train("bc", demos=DEMOS, steps=10, out="taken", explain=True)
    command = ["train", "bc", "--demos", str(DEMOS), "--steps", "10", "--explain"]
    assert json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout) == explained
    assert f"Recipe: {explained['recipe']}" in CliRunner().invoke(main, command).stdout
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken/notes.txt"]
    assert "Missing option '--out'" in CliRunner().invoke(main, command[:-1]).output
