"""Random nested spaces, columns and Python values."""

import datetime

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from offline_rl import Dataset, Simplex
from offline_rl.core import spaces
from offline_rl.core.batch import object_column, tree_map

NUMERIC = [np.dtype(name) for name in ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]]
shapes = npst.array_shapes(min_dims=0, max_dims=3, max_side=3)
keys = st.sampled_from(["a", "b.c", "0", "type", "é y", "$types", "$value", "offline_rl", "dict", "dtype"])


@st.composite
def boxes(draw):
    dtype, shape = draw(st.sampled_from(NUMERIC[1:])), draw(shapes)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)


leaf_spaces = st.one_of(
    boxes(),
    st.builds(Discrete, st.integers(1, 9), start=st.integers(-5, 5)),
    st.sampled_from([MultiDiscrete([2, 3], start=[-1, 4]), MultiDiscrete([[2], [5]], np.int16), Simplex(3)]),
    st.sampled_from([MultiBinary(3), MultiBinary([2, 2]), Box(np.float32([0, -np.inf]), np.float32([0.1, 3]))]),
)
nested_spaces = st.recursive(
    leaf_spaces,
    lambda inner: (
        st.dictionaries(keys, inner, min_size=1, max_size=3).map(Dict)
        | st.lists(inner, min_size=1, max_size=3).map(Tuple)
    ),
    max_leaves=4,
)
arrays = npst.arrays(st.sampled_from(NUMERIC), npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=2))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    st.binary(max_size=3),
    st.dates(),
    st.just(datetime.datetime(2020, 1, 2, 3, 4, 5, 6)),
    arrays,
    st.sampled_from(NUMERIC).flatmap(npst.from_dtype),
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(keys | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def datasets(draw):
    lengths = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    steps, last = sum(lengths), np.cumsum(lengths) - 1

    def finite(leaf):
        is_real = leaf.dtype.kind == "f"
        return draw(
            npst.arrays(
                leaf.dtype,
                (steps, *leaf.shape),
                elements={"allow_nan": False, "allow_infinity": False} if is_real else None,
            )
        )

    def objects(strategy):
        return st.lists(strategy, min_size=steps, max_size=steps).map(object_column)

    def flags():
        return np.isin(np.arange(steps), last) & draw(npst.arrays(bool, steps))

    observation_space, action_space = draw(nested_spaces), draw(nested_spaces)
    ids = draw(st.sampled_from([np.array([10**18 + 1, 5, 10**18]), np.array(["007", "b", "1"])]))
    numeric = npst.arrays(st.sampled_from(NUMERIC), shapes.map(lambda shape: (steps, *shape)))
    extra = st.one_of(
        numeric,
        objects(st.text(max_size=4)),
        objects(values),
        st.tuples(numeric, st.fixed_dictionaries({"x": numeric})),
    )
    columns = {
        "obs": tree_map(finite, spaces.space_tree(observation_space)),
        "actions": tree_map(finite, spaces.space_tree(action_space)),
        "rewards": finite(Box(0, 1, (), draw(st.sampled_from([np.float32, np.float64])))),
        "new_obs": tree_map(finite, spaces.space_tree(observation_space)),
        "terminateds": flags(),
        "truncateds": flags(),
        "eps_id": np.repeat(ids[: len(lengths)], lengths),
        "t": np.concatenate([np.arange(length) for length in lengths]),
        **draw(st.dictionaries(keys | st.sampled_from(["state", "done", "count"]), extra, max_size=3)),
        **draw(st.fixed_dictionaries({}, optional={"infos": objects(st.dictionaries(keys, values, max_size=2))})),
    }
    metadata = draw(st.dictionaries(keys, values, max_size=1))
    return Dataset.from_arrays(columns, observation_space, action_space, env_id="Some-v0", metadata=metadata), columns
