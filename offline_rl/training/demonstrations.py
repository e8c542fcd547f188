"""Loading demonstrations for a run, and refusing those that would teach it nonsense."""

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl import spaces
from offline_rl.batch import leaves, named_leaves
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Sources, as_dataset, source_names
from offline_rl.errors import DataError, warn


def load_demonstrations(sources: Sources, both: tuple[Space, Space] | None) -> Dataset:
    demos = as_dataset(sources, both)
    for (name, column), leaf in zip(
        named_leaves(demos.batch["actions"], "actions"), spaces.leaf_spaces(demos.action_space)
    ):
        if count := int(spaces.outside(leaf, column).sum()):
            problem = (
                f"{count:,} of the {demos.steps:,} {name} in {', '.join(source_names(sources))} lie outside {leaf}"
            )
            if not isinstance(leaf, Box):
                raise DataError(f"{problem}. Check --env; `offline-rl validate --env` shows where they are.")
            warn(f"{problem}, and are clipped to it. If they are in other units, convert them first.")
    return demos.with_columns(actions=spaces.clip(demos.action_space, demos.batch["actions"]))


def check_legal(demos: Dataset, mask_key: str) -> None:
    """An action that its own mask forbids has no likelihood to learn from."""
    mask, position = spaces.action_mask(demos.batch["obs"], mask_key), 0
    pairs = zip(spaces.leaf_spaces(demos.action_space), leaves(demos.batch["actions"]))
    for leaf, column in pairs if isinstance(mask, np.ndarray) and mask.ndim == 2 else ():
        if isinstance(leaf, Box):
            continue
        low, high = (bound.astype(np.int64).ravel() for bound in spaces.bounds(leaf))
        ends = position + np.cumsum(high - low + 1)
        if (position := ends[-1]) > mask.shape[1]:
            return  # not a mask for these actions, as the model will say
        chosen = column.reshape(demos.steps, -1) - high + ends - 1
        if (illegal := np.flatnonzero((np.take_along_axis(mask, chosen, 1) == 0).any(axis=1))).size:
            episode, t = demos.batch["eps_id"][illegal[0]], demos.batch["t"][illegal[0]]
            raise DataError(
                f"The demonstrations take {len(illegal):,} actions that their '{mask_key}' forbids, first in "
                f"episode {episode} at t={t}. Correct the masks, or leave those episodes out."
            )
