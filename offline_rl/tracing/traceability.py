"""Which networks a trace can stand in for: ours, and those whose class says `traceable = True`."""

import enum
from collections import deque
from collections.abc import Iterable, Sized
from typing import Any

from torch import nn

_STATELESS = (
    *(nn.Linear, nn.Conv2d, nn.LSTM, nn.LayerNorm, nn.GroupNorm, nn.Flatten, nn.Identity),
    *(nn.ReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.Sequential, nn.ModuleList, nn.ModuleDict),
)


class Traceability(enum.Enum):
    BUILT_IN = "The options alone say what the networks compute."
    KNOWN_LAYERS = "They are a user's arrangement of layers that keep no state."
    DECLARED = "The user has declared them traceable, which is checked."
    NONE = "They have to run as written."


def is_ours(thing: object) -> bool:
    return type(thing).__module__.startswith("offline_rl.")


def is_declared_traceable(part: nn.Module) -> bool:
    return getattr(part, "traceable", False) is True


def is_traceable(part: nn.Module) -> bool:
    """A declaration covers everything inside the part that makes it."""
    is_known = (is_ours(part) or type(part) in _STATELESS) and not is_watched([part])
    return is_declared_traceable(part) or (is_known and all(map(is_traceable, part.children())))


def is_watched(parts: Iterable[nn.Module]) -> bool:
    """Whether someone's Python runs when they do, through one of torch's hooks or a patched `forward`."""
    return any(
        part._forward_hooks
        or part._forward_pre_hooks
        or part._backward_hooks
        or part._backward_pre_hooks
        or "forward" in vars(part)
        or any(parameter is not None and parameter._backward_hooks for parameter in part._parameters.values())
        for part in parts
    )


def python_state(network: nn.Module) -> dict[str, Any]:
    """The attributes that a trace would freeze: plain values, and the sizes of collections."""
    return {
        f"{path}.{name}".lstrip("."): len(value) if isinstance(value, Sized) else value
        for path, part in network.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | list | dict | set | deque)
    }
