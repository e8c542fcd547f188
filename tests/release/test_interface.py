"""A program written against a release keeps working in every later one."""

import runpy

import offline_rl
from tests.helpers import ROOT, cli_json

TOTALS = "path episodes steps return_mean"
OUTPUTS = {
    "record CartPole-v1 --episodes 4 --out a.parquet": TOTALS,
    "inspect a.parquet": "steps episodes return_mean return_std return_min return_max length_mean length_min "
    "length_max terminated truncated unfinished env_id observation_space action_space spaces_inferred metadata "
    "columns column_statistics return_histogram",
    "validate a.parquet": "valid",
    "convert a.parquet a.jsonl": TOTALS,
    "merge a.parquet a.jsonl --out b.jsonl": TOTALS,
    "filter a.parquet --best-fraction 0.5 --out c.jsonl": TOTALS,
    "train bc --demos a.parquet --steps 2 --out run": "run steps seconds best best_by last demos_return_mean",
    "evaluate run --episodes 2": "episodes return_mean return_interval return_std return_min return_max length_mean "
    "success_rate success_interval returns lengths",
    "ope run --demos a.parquet --estimator wis": "gamma episodes logged_value ranked_by runs",
    "report a.parquet --out a.html": "path runs datasets",
    "export run --out a.pt2": "path inputs outputs",
}


def test_names_arguments_flags_and_options_are_those_that_are_pinned():
    tool = runpy.run_path(str(ROOT / "tools/pin_interface.py"))
    pinned, present = set(tool["PINNED"].read_text().splitlines()), set(tool["lines"]())
    assert not pinned - present, "These were promised. Put them back."
    assert not present - pinned, "If these are to stay for good, run tools/pin_interface.py."


def test_json_outputs_keep_their_keys():
    for command, keys in OUTPUTS.items():
        assert set(keys.split()) <= cli_json(*command.split()).keys(), command
    assert {"steps", "seconds"} <= offline_rl.Run("run").metrics()[0].keys()
