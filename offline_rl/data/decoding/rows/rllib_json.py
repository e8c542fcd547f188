"""RLlib's JSON: one `SampleBatch` or `MultiAgentBatch` per line."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, leaves, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.cells import packed
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.rows.records import column_of
from offline_rl.data.read_state import Place, Reading

_MAY_BE_TUPLES = ("obs", "new_obs", "actions", "prev_actions")


def is_batch(record: Any) -> bool:
    return isinstance(record, dict) and record.get("type") in ("SampleBatch", "MultiAgentBatch")


class Decoder:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.policy = reading.options.policy
        self.tuples: set[str] = set()  # the columns that earlier lines showed to be Tuples

    def __call__(self, record: dict[str, Any], place: Place) -> Iterator[Fragment]:
        columns = self._chosen_policy(record) if record.pop("type") == "MultiAgentBatch" else record
        if not columns:
            return
        was_packed = any(isinstance(value, str) for value in columns.values())
        columns = {name: self._unpacked(value, name) for name, value in columns.items()}
        plain = (columns.get(name) for name in ("rewards", "eps_id", "t", "dones", "terminateds"))
        steps = next((len(column) for column in plain if isinstance(column, list | np.ndarray)), None)
        batch = Batch({name: column_of(self._nested(value, steps, name)) for name, value in columns.items()})
        _spread_over_sequences(batch, steps)
        check_lengths(batch)
        # People write this layout by hand too, in the environment's units. RLlib's sampler leaves its own marks.
        from_rllib = was_packed or bool(batch.keys() & {"unroll_id", "action_dist_inputs", "agent_index"})
        yield Fragment(batch, place, from_rllib=from_rllib)

    def _chosen_policy(self, record: dict[str, Any]) -> dict[str, Any] | None:
        batches = record.get("policy_batches")
        if not isinstance(batches, dict) or not all(isinstance(batch, dict) for batch in batches.values()):
            raise DataError("a MultiAgentBatch needs policy_batches, with the columns of each policy")
        if self.reading.options.policy is None:
            seen = sorted(batches.keys() | ({self.policy} if self.policy else set()))
            if len(seen) > 1:
                raise DataError(f"it holds the policies {', '.join(seen)}. Choose one with --policy NAME")
            self.policy = seen[0] if seen else None
        self.reading.policies_seen.update(batches)
        return batches.get(self.policy)

    def _unpacked(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: self._unpacked(member, f"{name}.{key}") for key, member in value.items()}
        return packed.unpack(value, name, self.reading.limits) if isinstance(value, str) else value

    def _nested(self, value: Any, steps: int | None, name: str) -> Any:
        """A Tuple is written as a list of columns, which differs from a short column only in its lengths."""
        if isinstance(value, dict):
            return {key: self._nested(member, steps, f"{name}.{key}") for key, member in value.items()}
        if not isinstance(value, list | tuple) or name.partition(".")[0] not in _MAY_BE_TUPLES:
            return value
        is_tuple = isinstance(value, tuple) or name in self.tuples
        if not is_tuple and value and all(isinstance(member, list | dict | np.ndarray) for member in value):
            if len(value) != steps:
                is_tuple = all(_has_rows(member, steps) for member in value)
            elif len(value) < 8:
                is_tuple = all(_has_rows(member, steps) for member in value) and column_of(value).dtype == object
        if not is_tuple:
            return value
        self.tuples.add(name)
        return tuple(self._nested(member, steps, f"{name}.{i}") for i, member in enumerate(value))


def _has_rows(value: Any, steps: int | None) -> bool:
    if isinstance(value, dict):
        return all(_has_rows(member, steps) for member in value.values())
    if not isinstance(value, list | np.ndarray):
        return False
    return len(value) == steps or (len(value) > 0 and all(_has_rows(member, steps) for member in value))


def _spread_over_sequences(batch: Batch, steps: int | None) -> None:
    """`seq_lens` and `state_in_N` have a row per sequence. Each step takes that of its sequence."""
    lengths = batch.get("seq_lens")
    if not isinstance(lengths, np.ndarray) or lengths.ndim != 1 or len(lengths) == steps:
        return
    if not len(lengths):
        del batch["seq_lens"]
    elif lengths.dtype.kind in "iu" and lengths.min() >= 0 and sum(lengths.tolist()) == steps:
        for name in [name for name in batch if name == "seq_lens" or name.startswith("state_in")]:
            column: Tree = batch[name]
            if all(np.shape(leaf)[:1] == lengths.shape for leaf in leaves(column)):
                batch[name] = tree_map(lambda leaf: np.repeat(leaf, lengths, axis=0), column)
