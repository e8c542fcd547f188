"""A chunked policy as a policy gradient sees it: one decision per plan, whose action is its starting noise."""

import numpy as np

from offline_rl.acting.collector import fragment_ends
from offline_rl.core.batch import Batch, take, tree_map

_OF_OUTCOME = ("new_obs", "terminateds", "truncateds")


def decisions(steps: Batch) -> Batch:
    """One row for each plan that began in these steps, with the rewards and the outcome of executing it."""
    firsts = np.flatnonzero(steps["begins_plan"] | np.roll(fragment_ends(steps), 1))
    lasts, rewards = np.append(firsts[1:], steps.count) - 1, np.add.reduceat(steps["rewards"], firsts)
    is_whole = steps["begins_plan"][firsts]  # the others began before these steps
    start, end = steps.without("state_in").rows(firsts[is_whole]), steps.rows(lasts[is_whole])
    decided = Batch(start, **end.select(*_OF_OUTCOME), actions=start["noise"], rewards=rewards[is_whole])
    if "past_obs" in steps:
        newest, older = take(end["obs"], (slice(None), None)), take(end["past_obs"], (slice(None), slice(-1)))
        decided["new_past_obs"] = tree_map(lambda *parts: np.concatenate(parts, 1), newest, older)
    return decided
