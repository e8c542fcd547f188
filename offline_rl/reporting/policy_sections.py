"""What an engineer asks of a policy on named data: where it departs from the logs, and what it responds to."""

import contextlib
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.addresses import is_remote
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.names import Names
from offline_rl.data.demos.gathering import Demos, gather
from offline_rl.data.loading import Source, Stream
from offline_rl.reporting import charts
from offline_rl.reporting.sections import Gallery, Picture, Section, Table, shown
from offline_rl.runs.run import Run
from offline_rl.runs.sample import random_steps

log = logging.getLogger(__name__)

_MOST_ACTIONS, _MOST_CURVES, _MOST_ROWS, _MOST_INPUTS = 6, 6, 10, 200
_STATES, _POINTS, _BINS = 64, 11, 4
_MOST_LABELS = len(charts.COLOURS)
_COMPARED = ["Action", "In the logs", "The policy", "Mean difference"]


@dataclass(frozen=True)
class _Input:
    name: str
    entries: list[int]
    labels: tuple[str, ...]

    def settings(self, obs: np.ndarray) -> np.ndarray:
        """Rows of values for its entries, over the range that the logs cover."""
        if self.labels:
            return np.eye(len(self.labels))[np.sort(np.argsort(-obs[:, self.entries].sum(0))[:_MOST_LABELS])]
        values = obs[:, self.entries[0]]
        few, (low, high) = np.unique(values), np.percentile(values, [1, 99])
        return (few if len(few) <= _POINTS else np.linspace(low, high, _POINTS))[:, None]

    def groups(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        """Masks over the steps, by their description."""
        if self.labels:
            return {label: obs[:, entry] > 0 for label, entry in zip(self.labels, self.entries)}
        values = obs[:, self.entries[0]]
        if len(few := np.unique(values)) <= _BINS:
            return {shown(float(value)): values == value for value in few}
        bins = np.digitize(values, np.quantile(values, np.arange(1, _BINS) / _BINS))
        masks = [bins == each for each in np.unique(bins)]
        return {f"{shown(float(values[x].min()))} to {shown(float(values[x].max()))}": x for x in masks}


@dataclass(frozen=True)
class _Action:
    name: str
    logged: np.ndarray
    own: np.ndarray
    choices: dict[int, str]
    """The labels of a discrete action's codes, the most frequent first."""

    @property
    def gaps(self) -> np.ndarray:
        """How far the policy is from the logs at each step, in a unit that compares between actions."""
        if self.choices:
            return (self.own != self.logged).astype(float)
        return np.abs(self.own - self.logged) / (self.logged.std() or 1)

    def typical(self, values: np.ndarray) -> str | float:
        if not self.choices:
            return float(values.mean())
        codes, counts = np.unique(values, return_counts=True)
        return f"{self.choices[int(codes[counts.argmax()])]} ({counts.max() / len(values):.0%})"

    def compared(self, where: np.ndarray | slice) -> list[str | float]:
        """A row under `_COMPARED`, for some of the steps."""
        logged, own = self.logged[where], self.own[where]
        difference = f"{(own != logged).mean():.0%} differ" if self.choices else float(np.abs(own - logged).mean())
        return [self.name, self.typical(logged), self.typical(own), difference]


def policy_section(run: Run, name: str, datasets: Sequence[Source]) -> Section | None:
    """None for a run without named logs, or whose policy would take the user's code to load."""
    model, (seen, actions) = run.options.get("model", {}), run.spaces
    if run.has_custom_policy or model.get("custom_model") or model.get("pretrained_encoder") or not run.checkpoints():
        return None
    sample = run.sample() if run.names else {}
    if list(sample.get("ranges", ())) != ["obs"] or None in (seen.shape, actions.shape):
        return None
    if "obs" not in sample:  # which runs held before version 3
        if (logs := logs_of(run, datasets)) is None:
            log.info("For a section on the policy of %s, give its logs too.", run.path)
            return None
        drawn = [pool.batch.select("obs", "actions").rows(rows) for pool, rows in random_steps(logs)]
        sample = {key: np.concatenate([each[key] for each in drawn]) for key in ("obs", "actions")}
    return _Study(run, name, sample["obs"], sample["actions"]).section()


def logs_of(run: Run, datasets: Sequence[Source]) -> Demos | None:
    """The first of `datasets` that has the run's columns, or else its own logs, if they still lie on this machine."""
    with warnings.catch_warnings(action="ignore"):  # all has been said of them
        for source in datasets:
            with contextlib.suppress(OfflineRLError):
                if (logs := gather(source, run.spaces, names=run.names)).names == run.names:
                    return logs
        settings = run.settings | run.improvement
        saved = settings.get("demos_reading", ())
        if not any(is_remote(path) for each in saved for path in each["paths"]):
            with contextlib.suppress(OfflineRLError):
                own = [Stream(**each | {"env": None, "env_args": None}) for each in saved]
                if (logs := gather(own, run.spaces, names=run.names)).steps == settings["demos_steps"]:
                    return logs
    return None


class _Study:
    def __init__(self, run: Run, name: str, obs: np.ndarray, logged: np.ndarray) -> None:
        self.run, self.name = run, name
        self.policy, self.obs = run.load_policy(), obs.reshape(len(obs), -1).astype(float)
        self.inputs = _inputs(run.names, self.obs.shape[1])
        logged, own = logged.reshape(len(obs), -1).astype(float), self._actions_for(self.obs)
        is_discrete = spaces.is_categorical(self.policy.action_space)
        self.actions = []
        for i, name in enumerate(run.names.actions or [f"actions[{i}]" for i in range(own.shape[1])]):
            codes, counts = np.unique([own[:, i], logged[:, i]], return_counts=True)
            labels = dict(enumerate(run.names.labels.get(name, ())))
            by_frequency = codes[np.argsort(-counts, kind="stable")].astype(int).tolist() if is_discrete else []
            choices = {code: labels.get(code, str(code)) for code in by_frequency}
            self.actions.append(_Action(name, logged[:, i], own[:, i], choices))

    def _actions_for(self, obs: np.ndarray) -> np.ndarray:
        space = self.policy.observation_space
        column = obs.reshape(len(obs), *(space.shape or ())).astype(space.dtype)
        return self.policy.first_actions(column).reshape(len(obs), -1).astype(float)

    def section(self) -> Section:
        summary = Table(_COMPARED, [action.compared(slice(None)) for action in self.actions])
        drawn = sorted(np.argsort([-action.gaps.mean() for action in self.actions], kind="stable")[:_MOST_ACTIONS])
        note = f"The checkpoint of step {self.run.steps_of('best'):,}, on {len(self.obs):,} steps drawn from the logs."
        if self.policy.has_memory:
            note += " The policy has memory or a history, and is asked as if each step began an episode."
        if len(drawn) < len(self.actions):
            note += f" Only the {len(drawn)} actions that differ most are drawn."
        comparison = Gallery("Against the logged actions", [_comparison(self.actions[i]) for i in drawn], note)
        sweeps = [self._sweep(each) for each in self.inputs[:_MOST_INPUTS]]
        galleries = [comparison, *(self._responses(i, sweeps) for i in drawn)]
        tables = [self._regions([self.actions[i] for i in drawn])]
        return Section(f"The policy of {self.name}", summary, galleries, tables=tables)

    def _sweep(self, varied: _Input) -> tuple[_Input, np.ndarray, np.ndarray]:
        """The input, its settings, and the actions `[settings, states, actions]` with all other inputs as logged."""
        settings, states = varied.settings(self.obs), self.obs[:: -(-len(self.obs) // _STATES)]
        obs = np.repeat(states[None], len(settings), 0)
        obs[:, :, varied.entries] = settings[:, None]
        return varied, settings, self._actions_for(np.concatenate(obs)).reshape(len(settings), len(states), -1)

    def _responses(self, index: int, sweeps: list[tuple[_Input, np.ndarray, np.ndarray]]) -> Gallery:
        action, pictures = self.actions[index], []
        moves = [np.ptp(answers[..., index], axis=0) for *_, answers in sweeps]
        effects = [float((move > 0 if action.choices else move).mean()) for move in moves]
        strongest = np.argsort(np.negative(effects), kind="stable")[:_MOST_CURVES]
        codes = list(action.choices)[:_MOST_LABELS]
        every = np.concatenate([sweeps[i][2][..., index] for i in strongest])
        for i in strongest:
            varied, settings, answers = sweeps[i]
            at = [varied.labels[k] for k in settings.argmax(1)] if varied.labels else settings[:, 0]
            if action.choices:
                shares = [(action.choices[code], (answers[..., index] == code).mean(1)) for code in codes]
                chart, effect = charts.shares(at, shares), f"Changes the choice in {effects[i]:.0%} of the states."
            else:
                chart = charts.response(at, answers[..., index], (every.min(), every.max()))
                effect = f"Moves it by {shown(effects[i])} on average."
            pictures.append(Picture(f"{action.name} by {varied.name}", chart, effect))
        note = "One input is varied over its logged range, and the others stay as logged. "
        note += "Bands are the shares of each choice." if action.choices else "The band holds 80% of the states."
        if len(strongest) < len(self.inputs):
            note += f" These are the {len(strongest)} strongest of the first {len(sweeps)} inputs."
        return Gallery(f"How {action.name} responds", pictures, note)

    def _regions(self, actions: list[_Action]) -> Table:
        found = [
            (action.gaps[where].mean(), action, f"{each.name}: {description}", where)
            for each in self.inputs[:_MOST_INPUTS]
            for description, where in each.groups(self.obs).items()
            if where.mean() >= 0.01
            for action in actions
        ]
        rows = [
            [place, f"{where.mean():.0%}", *action.compared(where)]
            for _, action, place, where in sorted(found, key=lambda each: -each[0])[:_MOST_ROWS]
        ]
        return Table(["Where", "Share of steps", *_COMPARED], rows, "Where it differs most")


def _inputs(names: Names, size: int) -> list[_Input]:
    entries: dict[str, list[int]] = {}
    for entry, (column, _) in enumerate(names.obs_sources or [(f"obs[{i}]", None) for i in range(size)]):
        entries.setdefault(column, []).append(entry)
    return [_Input(column, own, names.labels.get(column, ())) for column, own in entries.items()]


def _comparison(action: _Action) -> Picture:
    if not action.choices:
        return Picture(action.name, charts.against(action.logged, action.own), "On the line, the two agree.")
    codes = list(action.choices)[:_MOST_LABELS]
    logged = [code for code in codes if code in action.logged]
    shares = [
        (action.choices[code], np.array([(action.own[action.logged == was] == code).mean() for was in logged]))
        for code in codes
    ]
    chart = charts.shares([action.choices[code] for code in logged], shares)
    return Picture(action.name, chart, "For each logged choice, what the policy chooses instead.")
