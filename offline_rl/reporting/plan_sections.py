"""The plans of a chunked policy, drawn over logged episodes."""

import contextlib
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Source
from offline_rl.reporting import charts
from offline_rl.reporting.sections import Gallery, Picture, Section, Table
from offline_rl.runs.following import (
    ActionEntries,
    episodes_for,
    flat,
    follow,
    read_logs,
    untraced_policy,
    was_trained_on,
)
from offline_rl.runs.run import Run

log = logging.getLogger(__name__)

_MOST_EPISODES, _MOST_STEPS, _MOST_PLANS, _MOST_ENTRIES = 2, 600, 40, 8
_KINDS = {0: "which the run did not train on", 1: "which the run trained on", 2: "which the run may have trained on"}


def plan_section(run: Run, name: str, datasets: Sequence[Source]) -> Section | None:
    """Draw what a policy would have planned along logged episodes, by preference ones that it did not train on.

    Args:
        run: The run.
        name: What the page calls it.
        datasets: Those that the user gave for the report. No others are read, since the charts show logged rows.

    Returns:
        None for a policy without plans, one that would take the user's code to load, or one that fits none of the data.
    """
    model = run.options.get("model", {})
    if not model.get("chunks", {}).get("length") or not run.checkpoints():
        return None
    if model.get("custom_model") or model.get("pretrained_encoder"):
        return None
    if not (chosen := _episodes_to_draw(run, datasets)):
        log.info("For a section on the plans of %s, give logs that fit it too.", run.path)
        return None
    agent, rows, galleries = untraced_policy(run, "best"), [], []
    policy: Any = agent.policy
    executed = policy.model.head.executed
    for kind, place, episode in chosen:
        logged, own, plans = flat(episode["actions"]), np.zeros_like(flat(episode["actions"])), {}
        interval = executed * -(-max(model["chunks"]["length"] // 2, episode.steps // _MOST_PLANS, 1) // executed)
        for visit in follow(agent, episode):
            own[visit.rows] = flat(visit.actions)
            if visit.rows[0] % interval == 0:
                plans[visit.rows[0]] = flat(spaces.clip(agent.action_space, policy.plan(visit.batch, visit.state)[0]))
        entries = ActionEntries.of(agent, logged, episode.offsets)
        errors = entries.errors(own, logged).mean(0)
        baseline = entries.errors(logged[:-1], logged[1:]).mean(0).tolist() if len(logged) > 1 else [None] * len(errors)
        drawn = sorted(np.argsort(-errors / np.maximum(logged.std(0), 1e-12), kind="stable")[:_MOST_ENTRIES])
        rows += [[place, entries.names[i], float(errors[i]), baseline[i]] for i in drawn]
        pictures = [
            Picture(
                entries.names[i], charts.plans(logged[:, i], {t: x[:, i] for t, x in plans.items()}, entries.turns[i])
            )
            for i in drawn
        ]
        note = f"The logged action is black. Each coloured line is a plan of checkpoint {run.steps_of('best'):,}."
        note += " The policy sees the logged observations, so its mistakes do not add up as they would on a robot."
        note += f" Only the {len(drawn)} entries that differ most are drawn." * (len(drawn) < len(errors))
        note += f" Only the first {_MOST_STEPS} steps are drawn." * (episode.steps == _MOST_STEPS)
        galleries.append(Gallery(f"Episode {place}, {_KINDS[kind]}", pictures, note))
    summary = Table(["Episode", "Action", "Mean error", "Repeating the last action"], rows)
    return Section(f"The plans of {name}", summary, galleries)


def _episodes_to_draw(run: Run, datasets: Sequence[Source]) -> list[tuple[int, int, Dataset]]:
    """From the first dataset that fits: each one's key in `_KINDS`, its place in the data, and its first steps."""
    for source in datasets:
        with contextlib.suppress(OfflineRLError), warnings.catch_warnings(action="ignore"):  # all has been said of it
            found, before = list[tuple[int, int, Dataset]](), 0
            for episodes in episodes_for(run, read_logs(run, source)):
                trained = was_trained_on(run, episodes)
                kinds = np.full(episodes.episodes, 2) if trained is None else trained.astype(int)
                for i in np.argsort(kinds, kind="stable")[:_MOST_EPISODES].tolist():
                    steps = episodes.select([i]).batch.rows(slice(_MOST_STEPS))
                    found.append(
                        (int(kinds[i]), before + i, Dataset(steps, np.array([0, steps.count]), episodes.header))
                    )
                found, before = sorted(found, key=lambda x: x[:2])[:_MOST_EPISODES], before + episodes.episodes
            return found
    return []
