"""Gymnasium spaces: walking them, storing them, inferring them, and fitting data to them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple, flatdim

from offline_rl.core.arrays import copied, is_tensor, like
from offline_rl.core.batch import Tree, leaves, named_leaves, tree_map, with_leaves
from offline_rl.core.errors import DataError, OfflineRLError

OBS, TASK = "~obs", "~task"
"""The keys that `core.tasks` adds to an observation. They sort last, so that the other leaves keep their places."""


class Tasks(Discrete):
    """The number of a task, which is its place in `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        super().__init__(len(texts))
        self.texts = tuple(texts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tasks) and self.texts == other.texts

    def __repr__(self) -> str:
        return f"Tasks({self.n})"


class Simplex(Box):
    """A Gymnasium space of vectors with non-negative entries that sum to 1, such as the shares of a portfolio.

    Use it as an action space. Stochastic policies then use a Dirichlet distribution.

    Args:
        n: The number of entries.
        dtype: Their floating-point type.
        seed: The seed for `sample`.

    Example:
        ```python
        space = offline_rl.Simplex(3)
        assert space.contains(space.sample())
        ```
    """

    def __init__(self, n: int, dtype: Any = np.float32, seed: int | None = None) -> None:
        super().__init__(0.0, 1.0, (n,), dtype, seed)

    def sample(self, mask: None = None, probability: None = None) -> np.ndarray:
        return self.np_random.dirichlet(np.ones(self.shape)).astype(self.dtype)

    def contains(self, x: Any) -> bool:
        return super().contains(x) and math.isclose(np.sum(x), 1, abs_tol=1e-4)

    def __repr__(self) -> str:
        return f"Simplex({self.shape[0]})"


def space_tree(space: Space) -> Tree:
    """The space as a tree of leaf spaces, shaped like its values."""
    if isinstance(space, Dict):
        if not all(isinstance(key, str) for key in space.spaces):
            raise OfflineRLError(f"The keys of {space} must be strings. Rename them in a wrapper.")
        return {key: space_tree(member) for key, member in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(space_tree(member) for member in space.spaces)
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return space
    raise OfflineRLError(
        f"The space {space} is not supported. Wrap the environment so that it uses Box, Discrete, "
        "MultiDiscrete and MultiBinary, in Dict and Tuple nested in any way."
    )


def leaf_spaces(space: Space) -> list[Any]:
    return leaves(space_tree(space))


def narrowed(whole: Any, keys: Sequence[str]) -> Any:
    """A Dict space, or a value of one, with only those of `keys` that it has. Anything else stays as it is.

    A key may be a path into nested entries, such as `images.top` or `images/top`. The task is always kept.
    """
    if not keys or not isinstance(whole, Dict | dict):
        return whole
    kept = {}
    for key, member in whole.items():
        inner = [path[len(key) + 1 :] for path in keys if path.startswith((f"{key}.", f"{key}/"))]
        if key in keys or key in (OBS, TASK):
            kept[key] = member
        elif inner and isinstance(member, Dict | dict) and len(part := narrowed(member, inner)):
            kept[key] = part
    return Dict(kept) if isinstance(whole, Dict) else kept


def entry_paths(space: Any) -> list[str]:
    """The `keys` under which `narrowed` keeps exactly the entries of a Dict space, or of a value of one."""
    if not isinstance(space, Dict | dict):
        return []
    return [path for key, x in space.items() for path in [f"{key}.{inner}" for inner in entry_paths(x)] or [key]]


def flat_size(space: Space) -> int:
    """The length of a value as one vector, with discrete leaves one-hot."""
    return int(flatdim(space))


def is_categorical(space: Space) -> bool:
    return isinstance(space, Discrete | MultiDiscrete)


def is_image(space: Space) -> bool:
    """Whether a leaf is a single image: bytes on a grid of at least 8 by 8, or any large grid with channels."""
    if not isinstance(space, Box) or len(space.shape) not in (2, 3):
        return False
    side = sorted(space.shape)[-2]
    return side >= 8 and (space.dtype == np.uint8 or len(space.shape) == 3)


def is_picture(space: Space) -> bool:
    """An image, a stack of colour images, or a grid of brightnesses: numbers from 0 to 1, or to 255."""
    if not isinstance(space, Box) or len(space.shape) not in (2, 4):
        return is_image(space)
    is_brightness = space.dtype == np.uint8 or ((space.low == 0).all() and space.high.max() in (1, 255))
    return sorted(space.shape)[-2] >= 8 and bool(is_brightness or len(space.shape) == 4)


def has_pictures(space: Space) -> bool:
    return any(map(is_picture, leaf_spaces(space)))


def category_counts(space: Any) -> np.ndarray:
    return np.asarray(space.n if isinstance(space, Discrete) else space.nvec)


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of a leaf space."""
    if isinstance(space, Box):
        return space.low, space.high
    if isinstance(space, MultiBinary):
        return np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8)
    return np.asarray(space.start), space.start + category_counts(space) - 1


def stack(space: Space, values: Sequence[Any]) -> Tree:
    """Single values of a space as one column."""
    if isinstance(space, Dict):
        return {key: stack(member, [value[key] for value in values]) for key, member in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(stack(member, [value[i] for value in values]) for i, member in enumerate(space.spaces))
    return np.array(values, dtype=space.dtype).reshape(len(values), *(space.shape or ()))


def zeros(space: Space, count: int) -> Tree:
    return tree_map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), space_tree(space))


def clip(space: Any, actions: Tree) -> Tree:
    """A column of actions as the environment accepts them: inside the bounds, in the space's dtypes."""
    if isinstance(space, Dict | Tuple):
        return tree_map(clip, space_tree(space), actions)
    if is_tensor(actions) and not actions.is_cpu:
        if isinstance(space, Box):
            actions = actions.clamp(like(space.low, actions), like(space.high, actions))
            actions = actions if space.dtype.kind == "f" else actions.round()
        return copied(actions, space.dtype)
    if isinstance(space, Box):
        actions = np.minimum(np.maximum(actions, space.low), space.high)
        if space.dtype.kind != "f":
            actions = np.rint(actions)
    return np.asarray(actions, dtype=space.dtype)


def to_json(space: Any) -> dict[str, Any]:
    """A description in plain JSON; `docs/format.md` specifies it."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {key: to_json(member) for key, member in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(member) for member in space.spaces]}
    dtype = str(space_tree(space).dtype)
    if isinstance(space, Tasks):
        return {"type": "Tasks", "texts": list(space.texts)}
    if isinstance(space, Simplex):
        return {"type": "Simplex", "n": space.shape[0], "dtype": dtype}
    if isinstance(space, Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        return {"type": "Box", "shape": list(space.shape), "dtype": dtype, "low": low, "high": high}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    kind = "Discrete" if isinstance(space, Discrete) else "MultiDiscrete"
    return {"type": kind, "n": category_counts(space).tolist(), "start": space.start.tolist(), "dtype": dtype}


def _bound_to_json(bound: np.ndarray) -> Any:
    numbers = bound.ravel()
    uniform = numbers.size > 0 and bool((numbers == numbers[0]).all())
    # JSON has no infinity.
    listed = [x if math.isfinite(x) else str(x) for x in (numbers[:1] if uniform else numbers).tolist()]
    return listed[0] if uniform else listed


def from_json(description: dict[str, Any]) -> Space:
    match description["type"]:
        case "Dict":
            return Dict([(key, from_json(member)) for key, member in description["spaces"].items()])
        case "Tuple":
            return Tuple([from_json(member) for member in description["spaces"]])
        case "Tasks":
            return Tasks([str(text) for text in description["texts"]])
        case "Simplex":
            return Simplex(description["n"], np.dtype(description["dtype"]))
        case "Box":
            shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
            if math.prod(shape) > 2**27:  # its bounds would be allocated in full
                raise ValueError(f"a Box of shape {shape} is too large")
            low, high = (np.array(description[side], dtype) for side in ("low", "high"))
            low, high = (x.reshape(shape) if x.ndim else np.full(shape, x) for x in (low, high))
            return Box(low, high, shape, dtype.type)
        case "MultiBinary":
            return MultiBinary(description["n"])
        case "Discrete":
            return Discrete(description["n"], start=description["start"], dtype=description["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(description["n"], description["dtype"], start=description["start"])
    raise ValueError(f"unknown kind of space {description['type']!r}")


def infer(column: Tree, *, actions: bool) -> Space:
    """The plainest space that holds a column. Float actions get the bounds that the data spans."""
    if isinstance(column, dict):
        return Dict({key: infer(member, actions=actions) for key, member in column.items()})
    if isinstance(column, tuple):
        return Tuple([infer(member, actions=actions) for member in column])
    shape, dtype = column.shape[1:], column.dtype
    if dtype.kind == "f":
        finite = column[np.isfinite(column)] if actions else np.empty(0)
        if not finite.size:
            return Box(-np.inf, np.inf, shape, dtype.type)
        column = np.where(np.isfinite(column), column, finite[0])
        return Box(np.asarray(column.min(axis=0)), np.asarray(column.max(axis=0)), shape, dtype.type)
    if dtype.kind == "b":
        return MultiBinary(list(shape)) if shape else Discrete(2)
    if dtype == np.uint8 and shape and not actions:
        return Box(0, 255, shape, np.uint8)
    low, high = np.minimum(column.min(axis=0), 0), column.max(axis=0)
    too_many_to_enumerate = np.max(high.astype(float) - low, initial=0) >= 10_000
    if too_many_to_enumerate or (shape and not actions):
        return Box(np.asarray(low), np.asarray(high), shape, dtype.type)
    counts = high.astype(np.int64) - low.astype(np.int64) + 1
    return MultiDiscrete(counts, start=low) if shape else Discrete(int(counts), start=int(low))


def conform(space: Space, column: Tree, name: str) -> Tree:
    """A column in the structure, shapes and dtypes of a space. Refuses any change that alters its meaning."""
    expected = space_tree(space)
    names, found = (sorted(path for path, _ in named_leaves(tree, name)) for tree in (expected, column))
    if names != found:
        raise DataError(f"the data has {', '.join(found)}, but the space {space} needs {', '.join(names)}")
    return _conform(expected, column, name)


def _conform(expected: Tree, column: Tree, name: str) -> Tree:
    if isinstance(expected, dict):
        members = {str(i): member for i, member in enumerate(column)} if isinstance(column, tuple) else column
        return {key: _conform(member, members[key], f"{name}.{key}") for key, member in expected.items()}
    if isinstance(expected, tuple):  # tables have no tuples, so members may come keyed by position
        keys = range(len(expected)) if isinstance(column, tuple) else map(str, range(len(expected)))
        return tuple(_conform(member, column[key], f"{name}.{key}") for member, key in zip(expected, keys))
    shape = column.shape[1:]
    if shape != expected.shape:
        if math.prod(shape) != math.prod(expected.shape) or min(len(shape), len(expected.shape)) > 1:
            raise DataError(f"{name} has shape {shape}, but the space {expected} has shape {expected.shape}")
        column = column.reshape(len(column), *expected.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = column.astype(expected.dtype, copy=False)
    if expected.dtype.kind != "f" and converted is not column and (converted != column).any():
        value = column[converted != column][0]
        raise DataError(f"{name} holds {value}, but the space {expected} takes {expected.dtype} values only")
    return converted


def outside(space: Any, column: np.ndarray, tolerance: float = 1e-5) -> np.ndarray:
    """Which rows of a column lie outside a leaf space, by more than rounding explains."""
    low, high = bounds(space)
    if column.dtype.kind == "f":
        low, high = low - tolerance * (1 + np.abs(low)), high + tolerance * (1 + np.abs(high))
    return np.count_nonzero(((column < low) | (column > high)).reshape(len(column), -1), axis=1) > 0


def check_fit(subject: str, own: tuple[Space, Space], offered: tuple[Space, Space]) -> None:
    """Refuse observation and action spaces in which a policy made for `own` cannot act.

    Bounds and dtypes may differ. Spaces inferred from data know only the values that occurred, so a policy's
    discrete actions may be fewer than those offered.
    """
    for kind, mine, theirs in zip(("observations", "actions"), own, offered):
        mine_named, theirs_named = (dict(named_leaves(space_tree(space))) for space in (mine, theirs))
        fits = mine_named.keys() == theirs_named.keys() and all(
            _leaf_fits(leaf, theirs_named[name], kind == "actions") for name, leaf in mine_named.items()
        )
        if not fits:
            raise OfflineRLError(
                f"{subject} has the {kind} {mine}, which do not fit {theirs}. "
                "Use the environment that it was made for, or train it with --env."
            )


def _leaf_fits(mine: Any, theirs: Any, is_action: bool) -> bool:
    if mine.shape != theirs.shape:
        return False
    if not is_action and is_picture(mine) and is_picture(theirs) and {mine.high.max(), theirs.high.max()} == {1, 255}:
        return False  # one would look black, or white
    if not is_categorical(mine):
        return not is_action or mine.dtype.kind != "f" or isinstance(theirs, Box)
    if is_action and isinstance(theirs, Box):  # whole numbers in a file need not have been discrete
        return True
    (inner_low, inner_high), (outer_low, outer_high) = map(bounds, (mine, theirs) if is_action else (theirs, mine))
    return bool((inner_low >= outer_low).all() and (inner_high <= outer_high).all())


def unflatten(space: Space, vectors: Any, *, one_hot: bool) -> Tree:
    """Cut vectors (arrays or tensors) into a space's leaves, in sorted key order, as RLlib joins them.

    Its observations have `one_hot` discrete leaves; its actions keep them as indices.
    """
    parts, position = [], 0
    for leaf in leaf_spaces(space):
        if one_hot and is_categorical(leaf):
            ends = position + np.cumsum(category_counts(leaf).ravel())
            indices = [vectors[..., a:b].argmax(-1) for a, b in zip([position, *ends], ends)]
            part, position = np.stack(indices, -1) + np.ravel(leaf.start), ends[-1]
        else:
            size = math.prod(leaf.shape)
            part, position = vectors[..., position : position + size], position + size
        parts.append(part.reshape((*vectors.shape[:-1], *leaf.shape)))
    return with_leaves(space_tree(space), iter(parts))


def action_mask(obs: Any, key: str = "action_mask") -> Any:
    """The legal actions that a Dict observation marks with 1, if it does."""
    return obs.get(key) if isinstance(obs, dict) else None
