"""Judging policies by one set of logs: each estimator's figures, or the reason why it has none.

An estimator is a method of `_Trial`, listed in `ALL_ESTIMATORS`, that returns an `Estimate` or raises `Unsupported`.
Intervals, gains and the check against what the rewards allow are the same for all.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from offline_rl.acting.policy import Actor
from offline_rl.core.errors import DataError
from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.estimation import endings, fitted_q, importance, support
from offline_rl.estimation.endings import NEGLIGIBLE
from offline_rl.estimation.estimate import (
    IN_SAMPLE,
    Estimate,
    Fit,
    Unsupported,
    figures,
    independent_parts,
    sampling_error,
    withheld,
)
from offline_rl.estimation.logged import Choices, choices, has_boxes
from offline_rl.estimation.rollouts import Simulator
from offline_rl.estimation.table import Table
from offline_rl.models.model import Model
from offline_rl.world.table import is_tabular
from offline_rl.world.transitions import can_imagine

_OUT_OF_REACH = 1e-4
_USUALLY_FAR, _TOO_FAR = 0.05, 0.25
_WEIGHTED = ("is", "wis", "dr")


class Judge:
    def __init__(
        self, logs: Dataset, gamma: float, fqe_updates: int = 4000, seed: int = 0, comparisons: int = 1
    ) -> None:
        if "rewards" not in logs:
            raise DataError(
                "The logs have no rewards to estimate from. Give them with --map rewards=COLUMN or --reward."
            )
        self.logs, self.gamma, self.fqe_updates, self.seed = logs, gamma, fqe_updates, seed
        self.comparisons = comparisons
        self.endings, self.parts, self.notes = endings.endings_of(logs), independent_parts(logs), list[str]()
        self.has_clock, longest = endings.ends_by_the_clock(logs), int(logs.lengths.max())
        if not self.endings.limit and (self.has_clock or (gamma == 1 and not logs["terminateds"].any())):
            self.endings = endings.Endings(longest, self.endings.cut & (logs.lengths < longest))
            if not self.has_clock:
                self.notes.append(
                    f"No logged episode ends, so at gamma 1 returns count {longest:,} steps, as in the longest. "
                    "Lower --gamma to count them all."
                )
        limit = self.endings.limit
        self.horizon = limit if limit and gamma**limit > _OUT_OF_REACH else None
        self.missing = endings.missing_share(logs, self.endings, gamma)
        self.returns = endings.discounted_returns(logs, logs["rewards"].astype(float), gamma)
        self.possible = endings.possible_returns(logs, limit, gamma)

    def __call__(
        self,
        policy: Model | Actor,
        estimators: Sequence[str] | None = None,
        *,
        stochastic: bool = False,
        is_in_sample: bool = False,
        strict: bool = True,
    ) -> dict[str, Any]:
        """`is_in_sample` says that the policy learned from these logs' rewards.

        Unless `strict`, an estimator that was asked for and cannot apply is left out, and no error.
        """
        names, notes = list(estimators or ESTIMATORS), list(self.notes)
        trial = _Trial(self, policy, stochastic, is_in_sample)
        if names != ["world"]:  # which needs no answer at the logged steps
            if trial.obstacle:
                if strict and set(estimators or ()) & set(_WEIGHTED):
                    raise DataError(f"{trial.obstacle} Only --estimator fqe and --estimator world do without.")
                notes += [] if estimators else [f"{trial.obstacle} So is, wis and dr are left out."]
                names = [name for name in names if name not in _WEIGHTED]
            clipped = trial.chosen.clipped
            if not isinstance(policy, Model) and clipped is not None and clipped.mean() > NEGLIGIBLE:
                notes.append(f"{clipped.mean():.0%} of the policy's actions are clipped to {self.logs.action_space}.")
        estimates = {}
        for name in names:
            try:
                found = ALL_ESTIMATORS[name](trial)
                estimates[name] = figures(
                    found, self.logged, self.parts, self._extremes, self.possible, self.comparisons
                )
            except Unsupported as reason:
                estimates[name] = withheld(str(reason))
        size = trial.weights.effective_sample_size if set(names) & set(_WEIGHTED) else None
        return {"estimates": estimates, "effective_sample_size": size, "warnings": notes}

    @cached_property
    def logged(self) -> Estimate | None:
        """The value of the logs' own policy: their mean return, with what followed any cuts estimated."""
        if self.missing <= NEGLIGIBLE:
            # The spread of a few episodes is no measure of their luck.
            is_few = self.logs.episodes < 5 and len(self.parts) > self.logs.episodes
            error = np.ptp(self.returns) + (self.logs.episodes == 1) * abs(self.returns[0]) if is_few else 0
            influence = endings.at_starts(self.logs, self.returns)
            return self.with_missing(Estimate(float(self.returns.mean()), influence, model_error=float(error)))
        try:
            found = self.fit(Choices.of_logs(self.logs)).estimate
            value = figures(found, None, self.parts, self._extremes, self.possible)["value"]
        except Unsupported:
            return None
        return dataclasses.replace(found, value=value)

    @cached_property
    def simulator(self) -> Simulator:
        if not can_imagine(self.logs.action_space):
            raise DataError(f"--estimator world needs Discrete actions or a vector, not {self.logs.action_space}.")
        return Simulator(self.logs, self.gamma, self.endings.limit, self.seed)

    def with_missing(self, found: Estimate) -> Estimate:
        """For an estimate that counts only the logged rewards."""
        if self.missing > NEGLIGIBLE:
            raise Unsupported(
                f"{self.endings.cut.sum():,} of {self.logs.episodes:,} episodes are cut short, and it would miss the "
                "rewards after the cuts."
            )
        return dataclasses.replace(found, model_error=found.model_error + self.missing * abs(found.value))

    def fit(self, chosen: Choices, is_in_sample: bool = False, is_covered: bool = False) -> Fit:
        """By table or networks. `is_covered` says that importance weights found the policy's actions in the logs."""
        logs, timed = self.logs, chosen
        if self.has_clock:
            times = np.append(endings.positions(logs), logs.lengths)[:, None]
            timed = dataclasses.replace(chosen, memory=times if chosen.memory is None else np.c_[chosen.memory, times])
        if table := Table.of(logs, timed, self.gamma, self.horizon):
            return table.fit(is_in_sample)
        if is_in_sample:
            raise Unsupported(IN_SAMPLE)
        if (far := 0 if is_covered or chosen.samples is None else support.far_share(logs, chosen)) > _TOO_FAR:
            raise Unsupported(
                f"{far:.0%} of the policy's actions lie far from those logged in similar states, so the logs do not "
                "show what follows them. It takes logs that try such actions."
            )
        if chosen.samples is not None and self.possible[0] == self.possible[1] and support.actions_move_states(logs):
            raise Unsupported(
                "Every logged step has the same reward and no episode terminates, so the logs do not show where "
                "other actions lead to failure. It takes logs in which some episodes go wrong."
            )
        with borrowed_globals(self.seed):  # every policy gets the same first weights and the same batches
            fit = fitted_q.fit(logs, chosen, self.gamma, self.horizon, self.fqe_updates)
        return dataclasses.replace(fit, estimate=dataclasses.replace(fit.estimate, unseen=max(far - _USUALLY_FAR, 0)))

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        """The lowest and the highest logged return. A cut episode counts as going on at its own mean reward."""
        returns, steps, gamma = self.returns, self.endings.limit or np.inf, self.gamma
        if self.missing > NEGLIGIBLE and gamma < 1:
            returns = returns * np.where(self.endings.cut, (1 - gamma**steps) / (1 - gamma**self.logs.lengths), 1)
        elif self.missing > NEGLIGIBLE and self.endings.limit:
            returns = returns * np.where(self.endings.cut, steps / self.logs.lengths, 1)
        return float(returns.min()), float(returns.max())


@dataclasses.dataclass
class _Trial:
    """One policy before the judge, with what several estimators share."""

    judge: Judge
    policy: Model | Actor
    stochastic: bool
    has_learned_here: bool

    @cached_property
    def chosen(self) -> Choices:
        with borrowed_globals(self.judge.seed):
            return choices(self.policy, self.judge.logs, self.stochastic)

    @cached_property
    def obstacle(self) -> str | None:
        return importance.obstacle(self.judge.logs, self.chosen)

    @property
    def is_in_sample(self) -> bool:
        """Only a choice among separate actions can single out the steps that were lucky."""
        return self.has_learned_here and not has_boxes(self.judge.logs.action_space)

    @cached_property
    def weights(self) -> importance.Weights:
        return importance.Weights(self.judge.logs, self.chosen, self.judge.gamma)

    def ordinary(self) -> Estimate:
        return self.judge.with_missing(self._sound_weights().ordinary())

    def weighted(self) -> Estimate:
        return self.judge.with_missing(self._sound_weights().weighted())

    def fitted(self) -> Estimate:
        found = self._fit().estimate
        if self._is_covered and self.judge.missing <= NEGLIGIBLE:
            check = self.weighted()  # it assumes nothing about what the observation shows
            noise = sampling_error(found.influence - check.influence, self.judge.parts)
            allowed = 2 * (noise + found.model_error + check.model_error) + 0.01 * abs(check.value)
            if abs(found.value - check.value) > allowed + found.unseen * np.ptp(self.judge.returns) + max(
                check.leverage
            ):
                raise Unsupported(
                    "Importance sampling contradicts it, as happens where the observation hides part of the state."
                )
        return found

    def doubly_robust(self) -> Estimate:
        weights, fit = self._sound_weights(), self._fit()
        found = weights.doubly_robust(fit.starts, fit.errors)
        # After a cut, and in a table's gaps, there is nothing to correct the model with.
        error = sampling_error(fit.estimate.influence, self.judge.parts) + fit.estimate.model_error
        return dataclasses.replace(found, unseen=fit.estimate.unseen, model_error=np.sqrt(self.judge.missing) * error)

    def imagined(self) -> Estimate:
        judge = self.judge
        if is_tabular(judge.logs):  # the model is then the table of fqe
            return self.fitted()
        rollouts = judge.simulator.play(self.policy, self.stochastic)
        return judge.simulator.estimate(rollouts, judge.logged, self.has_learned_here)

    def _sound_weights(self) -> importance.Weights:
        if self.is_in_sample:
            self._fit()  # only a table of few cells leaves little room for luck
        self.weights.check()
        return self.weights

    @cached_property
    def _is_covered(self) -> bool:
        try:
            return not self.obstacle and self.weights.check() is None  # type: ignore[func-returns-value]
        except Unsupported:
            return False

    @cached_property
    def _outcome(self) -> Fit | Unsupported:
        try:
            return self.judge.fit(self.chosen, self.is_in_sample, self._is_covered)
        except Unsupported as reason:
            return reason

    def _fit(self) -> Fit:
        if isinstance(self._outcome, Unsupported):
            raise self._outcome
        return self._outcome


ESTIMATORS: dict[str, Callable[[_Trial], Estimate]] = {
    "is": _Trial.ordinary,
    "wis": _Trial.weighted,
    "fqe": _Trial.fitted,
    "dr": _Trial.doubly_robust,
}
"""Those that are used unless others are asked for."""
ALL_ESTIMATORS = ESTIMATORS | {"world": _Trial.imagined}
