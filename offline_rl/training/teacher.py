"""Trying demonstrations in the environment: is their teacher better than chance, and are their rewards its own?"""

import contextlib
import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from offline_rl.acting.random_actions import RandomActions
from offline_rl.algorithms.sources import Source
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, concatenate, object_column, take
from offline_rl.core.environments import Environment, environment_failure, make_env
from offline_rl.core.pictures import Shrinker
from offline_rl.core.returns import typical_size
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, pools
from offline_rl.data.demos.spool import Spool
from offline_rl.data.schema.header import Header
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.nearest import Neighbours, as_vectors, standardizing
from offline_rl.readers.regression import Regression, blocks, quick_clone, spread_rows

log = logging.getLogger(__name__)

_LEAST_STEPS, _MOST_STEPS = 100, 2000  # of each policy that is tried
_LEAST_EPISODES, _MOST_EPISODES = 5, 100
_LEAST_PAIRS = 10
_GLIMPSE = (64, 64)  # no trial goes by pictures, and at a camera's size they would fill the memory
_OF_IMITATING = ("imitation.weight", "imitation.clone_updates", "trust_radius", "demo_fraction")


def judged(
    demos: Demos, env: Environment, source: Source, steps: int, given: Mapping[str, Any], recipe: str | None
) -> tuple[Demos | None, dict[str, tuple[Any, str]]]:
    """What of the demonstrations is worth learning from, and the options that record that, each with the reason."""
    # Either gives the demonstrations rewards of its own, by which even a poor teacher has something to show.
    is_own_reward = given.get("imitation.reward") == "nearest" or given.get("hindsight.share")
    asks = {
        "imitation.use_teacher": not (recipe or any(given.get(key) for key in _OF_IMITATING)),
        "imitation.use_rewards": source is Source.REPLAY and "rewards" in demos and not given.get("demo_fraction"),
    }
    open_keys = [key for key, is_open in asks.items() if is_open and key not in given and not is_own_reward]
    verdicts: dict[str, tuple[Any, str]] = {}
    if open_keys and given.get("imitation.use_teacher", True) and steps >= 4 * _LEAST_STEPS:
        faults = _faults(sample(demos), env, min(steps // 4, _MOST_STEPS), given)
        for key in (key for key in open_keys if key in faults):
            log.info("The run sets %s=false, because %s.", key, faults[key])
            verdicts[key] = False, f"A test in the environment showed that {faults[key]}."
    options = {**given, **dict.fromkeys(verdicts, False)}
    if not options.get("imitation.use_teacher", True):
        return None, verdicts
    if options.get("imitation.use_rewards", True):
        return demos, verdicts
    return changed(demos, lambda part: Dataset(part.batch.without("rewards"), part.offsets, part.header)), verdicts


def changed(demos: Demos, change: Callable[[Dataset], Dataset]) -> Demos:
    """With `change` made to whole episodes, as many at a time as memory holds."""
    parts = map(change, pools(demos, whole_episodes=True))
    return Spool(parts, demos.budget) if isinstance(demos, Spool) else next(parts)


def _faults(demos: Dataset, env: Environment, steps: int, given: Mapping[str, Any]) -> dict[str, str]:
    """The options to turn off, each with the reason."""
    clone = None if given.get("model.use_lstm") else quick_clone(demos)
    mask_key = given.get("model.action_mask_key", "action_mask")
    has_mask = spaces.action_mask(spaces.space_tree(demos.observation_space), mask_key) is not None
    with contextlib.closing(make_env(env)) as made:
        random = trial(made, RandomActions(made.action_space), steps)
        cloned = trial(made, _acting(clone, demos), steps) if clone and not has_mask else None
    tried = [random] if cloned is None else [random, cloned]
    log.info("Testing the demonstrations took %s steps in the environment.", f"{sum(x.steps for x in tried):,}")

    faults = {}
    if "rewards" in demos and (pair := contradiction(demos, tried, clone)):
        faults["imitation.use_rewards"] = (
            f"the demonstrations have rewards of {pair[0]:.3g} on steps for which the environment gives {pair[1]:.3g}"
        )
    own = _returns(demos, random) if "rewards" in demos and not faults else None
    if (returns := _returns_if_useless(demos, own, cloned, random, bool(clone and clone.is_predictive))) is not None:
        faults["imitation.use_teacher"] = (
            f"the demonstrated behaviour returns {returns.mean():.4g}, and random actions {_returns(random).mean():.4g}"
        )
    return faults


def _returns_if_useless(
    demos: Dataset, own: np.ndarray | None, cloned: Dataset | None, random: Dataset, is_predictable: bool
) -> np.ndarray | None:
    """The teacher's `own` returns count if its rewards are sound, and its clone's if that does what it did.

    Only whole episodes count against it. One that merely equals chance is dropped if it has habits, which would bind
    the learner. A random one binds nobody. Returns that never vary say nothing: nobody came as far as a reward.
    """
    chance, of_clone = _returns(random), None if cloned is None else _returns(cloned)
    if len(chance) < 3 or any(x is not None and len(x) and _is_better(x, chance) for x in (own, of_clone)):
        return None
    returns = own if own is not None or cloned is None or not _goes_where(cloned, demos) else of_clone
    if returns is None or not len(returns) or (own is not None and own.mean() > chance.mean()):
        return None
    is_tie = is_predictable and min(len(returns), len(chance)) >= _LEAST_EPISODES and chance.std() > 0
    return returns if is_tie or _is_better(chance, returns) else None


def trial(env: gymnasium.Env, act: Callable[[Any], Any], steps: int | Sequence[int]) -> Dataset:
    """Episodes from the same seeds every time, within so many steps in all, or so many each."""
    rows: list[Batch] = []
    offsets, shrink = [0], Shrinker(_GLIMPSE, env.observation_space)
    for episode in range(_MOST_EPISODES if isinstance(steps, int) else len(steps)):
        with environment_failure():
            obs = shrink(spaces.stack(env.observation_space, [env.reset(seed=episode)[0]]))
        for _ in range(steps - len(rows) if isinstance(steps, int) else steps[episode]):
            action = act(take(obs, 0))
            with environment_failure():
                seen, reward, terminated, truncated, info = env.step(action)
                new_obs = shrink(spaces.stack(env.observation_space, [seen]))
            row = Batch(obs=obs, actions=spaces.stack(env.action_space, [action]), new_obs=new_obs)
            row.update(rewards=np.array([float(reward)], np.float32), eps_id=np.array([episode]))
            row["infos"] = object_column([copy.copy(info)])
            rows.append(Batch(row, terminateds=np.array([bool(terminated)]), truncateds=np.array([bool(truncated)])))
            obs = new_obs
            if terminated or truncated:
                break
        offsets.append(len(rows))
        if len(rows) == steps:
            break
    return Dataset(concatenate(rows), np.array(offsets), Header(shrink.space(env.observation_space), env.action_space))


def _acting(clone: Regression, demos: Dataset) -> Callable[[Any], Any]:
    """The clone as a policy that strays from its predictions as the teacher does."""
    space, rng = demos.action_space, np.random.default_rng(0)
    shown = take(demos["actions"], spread_rows(demos))
    nearest = Neighbours(as_vectors(space, shown))

    def act(obs: Any) -> Any:
        vector = clone(as_vectors(demos.observation_space, spaces.stack(demos.observation_space, [obs])))
        vector += clone.errors[rng.integers(len(clone.errors))]
        if type(space) is Box:
            return spaces.clip(space, vector.reshape(space.shape)).astype(space.dtype)
        return take(shown, int(nearest(vector)[0][0]))

    return act


def _returns(data: Dataset, beside: Dataset | None = None) -> np.ndarray:
    """Of whole episodes. Where a time limit ended those `beside` them, only of episodes that it could have allowed."""
    last = data.offsets[1:] - 1
    terminated, truncated = data["terminateds"][last], data["truncateds"][last]
    limits = [] if beside is None else beside.lengths[beside["truncateds"][beside.offsets[1:] - 1]]
    if len(limits):
        terminated, truncated = terminated & (data.lengths <= max(limits)), truncated & (data.lengths == max(limits))
    return data.returns[terminated | truncated]


def _is_better(first: np.ndarray, second: np.ndarray) -> bool:
    """By more than two standard errors."""
    variance = sum(x.var(ddof=1) / len(x) for x in (first, second) if len(x) > 1)
    return len(first) + len(second) > 2 and bool(first.mean() - second.mean() > 2 * np.sqrt(variance))


def _goes_where(cloned: Dataset, demos: Dataset) -> bool:
    """Whether a clone ends as its teacher did, and comes about as near the teacher's states as others of those do."""
    ours, theirs = (x["terminateds"].sum() / x.episodes for x in (cloned, demos))
    shown, reached = (as_vectors(demos.observation_space, take(x["obs"], spread_rows(x))) for x in (demos, cloned))
    if abs(ours - theirs) > 0.5 or len(shown) < 2 * _LEAST_PAIRS:
        return False
    mean, scale = standardizing(shown)
    shown, reached, half = (shown - mean) * scale, (reached - mean) * scale, blocks(len(shown)) == 0
    to_clone, to_teacher = (Neighbours(x[: len(reached)])(shown[half])[1] for x in (reached, shown[~half]))
    return bool(np.quantile(to_clone, 0.75) <= 2 * np.quantile(to_teacher, 0.75) + 0.1)


def contradiction(demos: Dataset, tried: Sequence[Dataset], clone: Regression | None) -> tuple[float, float] | None:
    """The mean demonstrated reward and the environment's on like steps, if they differ more than like steps' do.

    Each tried step is paired with the nearest demonstrated one, if that is as near as those lie to each other.
    """
    observations, actions = demos.observation_space, demos.action_space
    if all(map(spaces.is_picture, spaces.leaf_spaces(observations))) or demos.steps < 2 * _LEAST_PAIRS:
        return None

    def described(steps: Batch) -> np.ndarray:
        obs, chosen = as_vectors(observations, steps["obs"]), as_vectors(actions, steps["actions"])
        change = as_vectors(observations, steps["new_obs"]) - obs
        return np.column_stack([obs, change, chosen, steps["terminateds"], *([chosen - clone(obs)] if clone else [])])

    names = ("obs", "actions", "new_obs", "rewards", "terminateds")
    shown = take(demos.batch.select(*names), spread_rows(demos))
    mean, scale = standardizing(points := described(shown))
    points, logged = (points - mean) * scale, shown["rewards"].astype(float)
    gaps, reach = np.zeros(len(points)), np.zeros(len(points))
    for rows in (blocks(len(points)) == half for half in (0, 1)):
        nearest, reach[rows] = Neighbours(points[~rows])(points[rows])
        gaps[rows] = np.abs(logged[rows] - logged[~rows][nearest])

    nearest, distances = Neighbours(points)((np.concatenate([described(x.batch) for x in tried]) - mean) * scale)
    near = distances <= np.quantile(reach, 0.9) + 1e-3
    if near.sum() < _LEAST_PAIRS:
        return None
    all_paid = np.concatenate([x["rewards"] for x in tried]).astype(float)
    paid, claimed = all_paid[near], logged[nearest[near]]
    excess = np.abs(paid - claimed) - 2 * gaps[nearest[near]]
    slight = 0.1 * np.abs(all_paid).mean(keepdims=True)
    differs = _is_better(excess, slight)
    both = (paid != 0) & (claimed != 0) & (np.maximum(np.abs(paid), np.abs(claimed)) > slight)
    if both.sum() >= max(_LEAST_PAIRS, len(paid) / 4):  # rewards that vary widely still show their unit and sign
        differs |= not 0.25 < typical_size(claimed[both]) / typical_size(paid[both]) < 4
        differs |= _is_better(np.array([-0.2]), np.sign(paid[both] * claimed[both]))
    return (float(claimed.mean()), float(paid.mean())) if differs else None
