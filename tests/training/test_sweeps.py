import os
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import Dataset, OfflineRLError, OfflineRLWarning, Run
from offline_rl.runs.sweep import Sweep, combinations
from offline_rl.training import ranking, side_by_side
from tests.helpers import cli, cli_json, refused
from tests.runs.test_resume import assert_same_run

DEMOS = "demos.jsonl"
SMALL = {"model.fcnet_hiddens": [4], "report_interval": 2, "evaluation_interval": 0}
IN_ENV = {"demos": DEMOS, "env": "Pendulum-v1", "env_args": {"max_episode_steps": 3}}


@pytest.fixture(autouse=True)
def _short_demos_and_one_core(monkeypatch):
    offline_rl.record("Pendulum-v1", "random", env_args=IN_ENV["env_args"], episodes=5, out=DEMOS)
    monkeypatch.setattr(side_by_side, "usable_cores", lambda: 1)


def decisions(has_rewards=True):
    """One step each. The logs choose by the sign of the observation four times in five, and that choice pays 1."""
    rng = np.random.default_rng(0)
    obs, is_right = rng.uniform(-1, 1, (600, 1)).astype(np.float32), rng.random(600) < 0.8
    columns = {"obs": obs, "actions": ((obs[:, 0] > 0) == is_right).astype(int), "new_obs": obs}
    columns |= {"terminateds": np.ones(600, bool), "action_logp": np.log(np.where(is_right, 0.8, 0.2))}
    columns |= {"rewards": is_right.astype(np.float32)} if has_rewards else {}
    return Dataset.from_arrays(columns).with_spaces(Box(-1, 1, (1,)), Discrete(2))


class Fragile(offline_rl.Model):
    def __init__(self, *arguments, fate):
        super().__init__(*arguments)
        self.fate = fate

    def custom_loss(self, losses, batch):
        if self.fate == "dies":
            os._exit(1)
        return {name: loss * (np.nan if self.fate == "diverges" else 1) for name, loss in losses.items()}


def fragile(*fates):
    return {"options": SMALL | {"model.custom_model": Fragile}, "sweep": {"model.custom_model_config.fate": fates}}


def test_runs_are_ranked_on_the_same_episodes_by_their_mean_over_seeds():
    flags = "--env Pendulum-v1 --steps 2 --seeds 0,1 --set evaluation_duration=2 --set report_interval=2 --out s"
    sweep = "--sweep lr=0.001,0.5 --sweep model.fcnet_hiddens=[4,4],[8]"
    result = cli_json("train", "bc", "--demos", DEMOS, *flags.split(), *sweep.split())
    assert (result["ranked_by"], [each["rank"] for each in result["runs"]]) == ("return_mean", [1, 2, 3, 4])
    assert Path("s/lr=0.5,model.fcnet_hiddens=4x4/seed-1").is_dir()
    for each in result["runs"]:
        assert each["score"] == pytest.approx(
            offline_rl.evaluate(each["run"], episodes=2, seed=ranking._FIRST_SEED).return_mean
        )
        options = Run(each["runs"][1]["run"]).options
        assert each["options"] == {"lr": options["lr"], "model.fcnet_hiddens": options["model"]["fcnet_hiddens"]}
    assert [x["score"] for x in result["runs"]] == sorted((x["score"] for x in result["runs"]), reverse=True)

    for command in (["evaluate", "s"], ["export", "s", "--out", "s.pt2"]):
        assert f"the best, {result['runs'][0]['run']}/seed-0" in refused(*command)
    assert cli_json("report", "s", "--out", "page.html")["runs"] == 8
    page = Path("page.html").read_text()
    assert "</span>lr=0.5, model.fcnet_hiddens=[4,4]</li>" in page and "The ranking of s" in page


def test_without_an_environment_they_are_ranked_by_ope_on_episodes_that_none_trained_on():
    logs, options = decisions(), SMALL | {"report_interval": 60, "fqe_updates": 60}
    sweep = offline_rl.train("marwil", demos=logs, steps=60, out="s", sweep={"lr": [1e-9, 0.1]}, options=options)
    best, worst = sweep.ranking["runs"]
    assert sweep.ranking["ranked_by"] in ("fqe", "dr", "wis") and sweep.ranking["episodes"] == 120
    assert best["options"] == {"lr": 0.1} and best["score"] > 0.85 and sweep.best.options["lr"] == 0.1
    assert worst["rank"] == 2 or worst["reason"]
    seen = [offline_rl.evaluate(run, demos=logs).training_episodes for run in sweep.runs]
    assert len(set(seen[0]) | set(seen[1])) <= 480
    assert len(offline_rl.ope(sweep, decisions().select(range(100)), estimators=["wis"])["runs"]) == 2


def test_clones_of_logs_without_rewards_are_ranked_by_their_actions():
    options = SMALL | {"report_interval": 60}
    sweep = offline_rl.train(
        "bc", demos=decisions(False), steps=60, out="s", sweep={"lr": [1e-9, 0.1]}, options=options
    )
    assert sweep.ranking["ranked_by"] == "action_error" and sweep.best.options["lr"] == 0.1


def test_rewards_that_never_vary_rank_no_run():
    columns = {"rewards": np.ones(600, np.float32), "truncateds": np.arange(600) % 60 == 59}
    logs = Dataset.from_arrays({**columns, **decisions().batch.select("obs", "actions")})
    task = {"demos": logs, "sweep": {"lr": [1e-9, 0.1]}, "options": SMALL | {"report_interval": 40}}
    sweep = offline_rl.train("bc", steps=40, out="clones", **task)
    assert sweep.ranking["ranked_by"] == "action_error" and sweep.best.options["lr"] == 0.1
    with pytest.warns(OfflineRLWarning, match="the same reward at every step"):
        assert offline_rl.train("marwil", steps=1, out="others", **task).ranking["ranked_by"] is None


def test_resumed_runs_and_added_ones_compile_as_the_first_did():
    options = SMALL | {"fqe_updates": 1}
    offline_rl.train("bc", demos=DEMOS, steps=1, out="s", sweep={"lr": [0.1]}, options=options, compile=True)
    sweep = offline_rl.train("bc", steps=2, out="s", sweep={"lr": [0.2]}, resume=True)
    assert [run.settings["compile"] for run in sweep.runs] == [True, True]


def test_a_start_that_has_seen_the_held_out_episodes_leaves_no_rank():
    task = {"demos": decisions(False), "steps": 2, "options": SMALL}
    for name, share in (("saw", None), ("fair", 0.2)):
        offline_rl.train("bc", out=name, hold_out=share, **task)
    assert offline_rl.train("bc", out="a", init="fair", sweep={"lr": [0.1]}, **task).best
    with pytest.warns(OfflineRLWarning, match="will have no rank"):
        sweep = offline_rl.train("bc", out="b", init="saw", sweep={"lr": [0.1]}, **task)
    with pytest.raises(OfflineRLError, match="has trained on held-out"):
        _ = sweep.best


def test_a_withheld_figure_in_any_seed_has_no_rank_and_ties_share_one():
    def seeds(*values):
        return [{"figures": {"fqe": {"value": value, "reason": "Too far."}}} for value in values]

    measure, entries = ranking.ranked({"a": seeds(9, None), "b": seeds(1, 3), "c": seeds(-5, 0), "d": seeds(2, 2)})
    assert measure == "fqe" and entries[-1]["reason"] == "Too far."
    assert [(x["run"], x["rank"]) for x in entries] == [("b", 1), ("d", 1), ("c", 3), ("a", None)]


def test_it_resumes_by_itself_with_more_steps_and_with_further_values():
    def interrupt(row):
        raise KeyboardInterrupt

    task = {**IN_ENV, "steps": 4, "seeds": [0], "options": SMALL}
    with pytest.raises(KeyboardInterrupt):
        offline_rl.train("bc", out="s", sweep={"lr": [0.1, 0.2]}, on_row=interrupt, **task)
    resume = ["train", "bc", "--out", "s", "--resume", "--steps"]
    assert "Ranked by the mean return" in cli(*resume, 4).stdout
    assert len(cli_json(*resume, 4, "--sweep", "lr=0.3,0.1", "--seeds", "1")["runs"]) == 3
    whole = offline_rl.train("bc", out="whole", sweep={"lr": np.array([0.1, 0.2, 0.3])}, **task | {"seeds": [0, 1]})
    for ours, theirs in zip(Sweep("s").runs, whole.runs, strict=True):
        for pair in zip(ours.runs, theirs.runs, strict=True):
            assert_same_run(*pair)
    assert {run["steps"] for each in cli_json(*resume, 6)["runs"] for run in each["runs"]} == {6}
    assert "--steps 6 or more" in refused(*resume, 4, "--sweep", "lr=0.4")
    assert "further option" in refused(*resume, 6, "--sweep", "grad_clip=1,2")
    assert "is swept" in refused(*resume, 6, "--set", "lr=1")
    assert "train_batch_size was" in refused(*resume, 6, "--set", "train_batch_size=3")


def test_a_run_that_diverges_or_dies_loses_no_other(monkeypatch):
    monkeypatch.setattr(side_by_side, "usable_cores", lambda: 2)
    monkeypatch.setattr("offline_rl.workers.pool.MAX_FAILURES", 1)
    with pytest.warns(OfflineRLWarning, match="failed"):
        sweep = offline_rl.train("bc", steps=2, out="s", **IN_ENV, **fragile("diverges", "lives", "dies"))
    lives, diverges, dies = sweep.ranking["runs"]
    assert lives["rank"] == 1 and "policy" in diverges["reason"] and "died" in dies["reason"]


def test_overwriting_keeps_the_old_sweep_until_the_new_one_has_ended():
    def interrupt(row):
        raise KeyboardInterrupt

    task = {**IN_ENV, "steps": 2, "out": "s", "overwrite": True}
    before = offline_rl.train("bc", sweep={"lr": [0.1, 0.2]}, options=SMALL, **task).ranking
    Path("s/lr=0.1/notes.txt").write_text("mine")
    with pytest.raises(OfflineRLError, match="Every run"), pytest.warns(OfflineRLWarning):
        offline_rl.train("bc", **fragile("diverges"), **task)
    with pytest.raises(KeyboardInterrupt):
        offline_rl.train("bc", sweep={"lr": [0.1, 0.3]}, options=SMALL, on_row=interrupt, **task | {"seed": 5})
    assert Sweep("s").ranking == before and all(run.settings["seed"] == 0 for run in Sweep("s").runs)
    after = offline_rl.train("bc", steps=2, out="s", resume=True)
    assert [run.settings["seed"] for run in after.runs] == [5, 5] and Path("s/lr=0.1/notes.txt").exists()
    assert sorted(x.name for x in Path("s").iterdir()) == ["lr=0.1", "lr=0.3", "ranking.json", "sweep.toml"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep lr=0.1,-1", "With lr=-1"),
        ("--sweep lr=0.1,1e-1", "twice"),
        ("--sweep lr=0.1 --sweep lr=0.2", "given twice"),
        ("--sweep lr=0.1,", "KEY=VALUE,VALUE"),
        ("--sweep lr=0.1 --set lr=0.2", "one place"),
        ("--sweep learning_rate=1,2", "Did you mean 'lr'"),
        ("--sweep seed=1,2", "--seeds"),
        ("--sweep model.fcnet_hiddens=[4],[4", "not valid TOML"),
        ("--sweep model.custom_model=nowhere:Model", "Cannot import"),
        ("--sweep lr=0.1 --hold-out 2", "share"),
        ("--sweep lr=0.1 --explain", "one run"),
        (" ".join(f"--sweep {key}=1,2,3,4,5,6" for key in "abcdefghijklmnop"), "the limit is"),
    ],
)
def test_a_mistake_writes_nothing(flags, message):
    assert message in refused("train", "bc", "--demos", DEMOS, "--steps", 1, "--out", "s", *flags.split())
    assert not Path("s").exists()


def test_folders_are_safe_and_distinct():
    values = ["../../up", "/a/up", "a b", "a_b", "A_b", "x" * 500, "1", 1, -1, "", "true", True, [1], [], [1, 2], "1x2"]
    names = list(combinations({"key": [*values, [[1, 2]], [1.5], {"a": 1}, "$(ls)"]}, None))
    assert len({name.lower() for name in names}) == len(values) + 4
    assert all(len(name) < 120 and name.strip("-_=.,+").translate(dict.fromkeys(b"-_=.,+")).isalnum() for name in names)


def test_someone_elses_sweep_imports_nothing_and_a_later_format_is_refused():
    offline_rl.train("bc", steps=2, out="s", sweep={"lr": [0.1]}, options=SMALL, **IN_ENV)
    text = (path := Path("s/sweep.toml")).read_text()
    Path("theirs.py").write_text("open('ran', 'w').close()")
    path.write_text(text.replace("[sweep]", '[sweep]\n"model.custom_model" = ["theirs:Model"]'))
    assert "--trust" in refused("train", "bc", "--steps", 2, "--out", "s", "--resume") and not Path("ran").exists()
    path.write_text(text.replace("format_version = 1", "format_version = 2"))
    assert "Upgrade" in refused("train", "bc", "--steps", 2, "--out", "s", "--resume")
    assert str(Path.cwd()) not in text + Path("s/ranking.json").read_text()
