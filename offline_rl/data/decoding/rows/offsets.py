"""Arrays with one entry per episode that say where the episodes lie among the rows."""

import numpy as np

from offline_rl.core.errors import DataError

_ENDS = ("episode_ends", "episode_end_indices", "episode_end_idxs", "ep_ends", "traj_ends", "trajectory_ends")
_STARTS = (
    *("episode_starts", "episode_start_indices", "episode_start_idxs", "ep_starts", "traj_starts"),
    *("trajectory_starts", "episode_offsets", "ep_offsets", "traj_offsets", "offsets"),
)
LENGTHS = (
    *("episode_lengths", "episode_length", "episode_lens", "ep_lengths", "ep_lens", "ep_len"),
    *("traj_lengths", "traj_lens", "trajectory_lengths", "path_lengths", "seq_lens", "lengths"),
)
NAMES = (*_ENDS, *_STARTS, *LENGTHS)


def lengths(name: str, entries: np.ndarray, steps: int) -> np.ndarray:
    """Of the episodes. Since they must cover all rows, the entries show whether an end is its last row or the next."""
    entries = entries.reshape(-1).astype(np.int64)
    if name in LENGTHS:
        stops = entries.cumsum()
    elif name in _ENDS:
        stops = entries + (entries[-1] == steps - 1)
    elif entries[0] == 0:
        stops = entries[1:] if entries[-1] == steps else np.append(entries[1:], steps)
    else:
        stops = entries
    found = np.diff(stops, prepend=0)
    if (found < 0).any():
        raise DataError(f"{name} does not rise from episode to episode. Correct it")
    if found.sum() != steps:
        raise DataError(f"{name} accounts for {found.sum():,} rows, but there are {steps:,}. Correct it or the arrays")
    return found


def episode_numbers(lengths: np.ndarray) -> np.ndarray:
    """Of each row."""
    return np.repeat(np.arange(len(lengths)), lengths)
