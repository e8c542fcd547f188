"""What `improve` found: the verdict, the candidates, and the evidence from the model that judged them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl.data.demos.gathering import Demos, pools
from offline_rl.data.loading import Source
from offline_rl.reporting import charts
from offline_rl.reporting.policy_sections import logs_of
from offline_rl.reporting.sections import Gallery, Picture, Section, Table, shown
from offline_rl.runs.run import Run
from offline_rl.world.transitions import entry_names, flat

_MODEL, _LOGS = charts.COLOURS[:2]


def improvement_section(run: Run, name: str, datasets: Sequence[Source]) -> Section | None:
    if not (found := run.improvement):
        return None
    meaning = {
        "better": "Better than the logs, on episodes that it was not trained on",
        "not shown": "Not shown to be better than the logs, so this run is their clone",
    }
    summary = [
        ["Verdict", meaning[found["verdict"]]],
        ["Chosen", found["chosen"]],
        ["Gain over the logs", "Unknown" if found["gain"] is None else f"{shown(found['gain'])} ({_span(found)})"],
        [f"The logs' discounted return, at gamma {found['gamma']}", shown(found["logged_value"])],
        ["Episodes", f"{found['episodes']:,}, of which {found['held_out_episodes']:,} were held out for judging"],
        *(["It would take", need] for need in found["needs"]),
    ]
    rows = [
        [x["name"], x["algorithm"], x["estimator"], x["gain"], x["reason"] or _span(x)] for x in found["candidates"]
    ]
    tables = [
        Table(
            ["Candidate", "Learner", "Judged by", "Gain", "95% interval, allowing for the choice"], rows, "Candidates"
        )
    ]
    if not (evidence := found["evidence"]):
        return Section(f"Verdict on {name}", Table([], summary), [], tables=tables)

    compared = [
        Picture(title, charts.bands([(_LOGS, each["logs"]), (_MODEL, each["policy"])]))
        for title, each in evidence["comparison"].items()
    ]
    note = "Both run in the model from the held-out episodes' starts. A band holds 80% of the rollouts."
    galleries = [Gallery("The chosen policy beside the logged one", compared, note)]
    galleries += _predictions(evidence["predictions"], logs_of(run, datasets), run)
    errors = evidence["model"]
    header = ["Sensor", "Its deviation in the logs", *(f"Error after {steps}" for steps in errors["steps"])]
    rows = [[sensor, errors["deviation"][sensor], *each] for sensor, each in errors["error"].items()]
    tables.append(
        Table(header, rows, "The model's mean error on held-out episodes, by steps ahead, in each sensor's units")
    )
    header = ["Sensor or control", "Logged from", "to", "The policy from", "to", "Its steps outside"]
    rows = [[*row[:-1], f"{row[-1]:.0%}"] for row in sorted(evidence["ranges"], key=lambda row: -row[-1])]
    tables.append(Table(header, rows[:40], "Where the policy leaves the range that holds 98% of the logs"))
    legend = {"The logs": _LOGS, "The chosen policy, or the model's prediction": _MODEL}
    return Section(f"Verdict on {name}", Table([], summary), galleries, legend, tables)


def _span(entry: dict[str, Any]) -> str:
    return " to ".join(map(shown, entry["gain_interval"] or ()))


def _predictions(predictions: list[dict[str, Any]], logs: Demos | None, run: Run) -> list[Gallery]:
    """The run holds no logged rows, so they are drawn only where the logs are at hand."""
    sensors, galleries = entry_names(run.spaces[0], run.names, "obs"), []
    for each in predictions:
        logged = None
        for pool in pools(logs, whole_episodes=True) if logs else ():
            if (rows := (pool["eps_id"].astype(str) == each["eps_id"]) & (pool["t"] > each["t"])).any():
                logged = flat(pool.observation_space, pool.batch.select("obs").rows(rows)["obs"]).numpy()
        pictures = []
        for sensor, band in each["sensors"].items():
            truth = [] if logged is None else [(_LOGS, np.tile(logged[: len(band[0]), sensors.index(sensor)], (3, 1)))]
            pictures.append(Picture(sensor, charts.bands([(_MODEL, band), *truth])))
        note = "The model is given the first observation and the logged actions. The band holds 80% of its rollouts."
        note += " Give `report` the logs too, to see what was measured." * (logged is None)
        galleries.append(
            Gallery(f"Predictions for held-out episode {each['eps_id']}, from step {each['t']}", pictures, note)
        )
    return galleries
