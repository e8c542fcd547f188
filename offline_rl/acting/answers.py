"""Actions in the words of the data that a policy learned from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space

from offline_rl.acting.inputs import code_of
from offline_rl.core.batch import Tree, named_leaves
from offline_rl.core.names import Names
from offline_rl.data.schema.alignment import labelled_space

if TYPE_CHECKING:
    import pandas as pd


class Answers:
    def __init__(self, space: Space, names: Names) -> None:
        self.names, self.are_text = names, space == labelled_space(names)

    def labelled(self, actions: Tree) -> Tree:
        """A column of actions, with labels for codes."""
        if not self.are_text:
            return actions
        labels = [np.array(self.names.labels[name], object) for name in self.names.actions]
        codes = actions.reshape(len(actions), len(labels)).T
        return np.stack([each[code] for each, code in zip(labels, codes)], 1).reshape(actions.shape)

    def coded(self, action: Any) -> Any:
        """One action, which may be given by names and labels, as numbers."""
        names = self.names.actions
        if names and isinstance(action, Mapping) and action.keys() >= set(names):
            action = [action[name] for name in names]
        if not self.are_text or len(parts := np.ravel(np.array(action, object))) != len(names):
            return action
        labels = self.names.labels
        return [code_of(name, x, labels[name]) if isinstance(x, str) else x for name, x in zip(names, parts)]

    def frame(self, actions: Tree, index: "pd.Index") -> "pd.DataFrame":
        import pandas as pd

        columns = {
            f"{path}{list(place) or ''}": leaf[:, *place]
            for path, leaf in named_leaves(self.labelled(actions), "actions")
            for place in np.ndindex(leaf.shape[1:])
        }
        return pd.DataFrame(dict(zip(self.names.actions or columns, columns.values())), index)
