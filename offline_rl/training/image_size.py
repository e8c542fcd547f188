"""Choosing the size of a run's pictures. It is needed for reading, and so comes before any recipe."""

from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Space

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.sources import Source
from offline_rl.core import imports
from offline_rl.core.pictures import Shrinker
from offline_rl.models.config import ModelConfig, replaced_part
from offline_rl.models.model import Model

_KEY, _OF_SEEING = "model.image_size", ("image_size", "obs_keys")
_FOR_OWN_ENCODER, _FOR_PRETRAINED = [96, 128], [224, 224]


def shrinker_for(kind: type[Algorithm], given: Mapping[str, Any]) -> Shrinker | None:
    """None for a user-written policy, which gets its pictures as they are."""
    if kind.source is Source.OWN_POLICY:
        return None
    model = ModelConfig.build({key: given[f"model.{key}"] for key in _OF_SEEING if f"model.{key}" in given})
    if _KEY in given or _has_own_encoder(given):
        return Shrinker(model.image_size)
    size = _FOR_PRETRAINED if given.get("model.pretrained_encoder") else _FOR_OWN_ENCODER
    return Shrinker(default=size, keys=model.obs_keys)


def chosen_size(shrinker: Shrinker | None, space: Space) -> dict[str, tuple[Any, str]]:
    """The option and its reason, if observations of this space are shrunk."""
    if shrinker:
        shrinker.expect(space)
    reason = "Large images are shrunk, because time and memory grow with the number of pixels."
    return {_KEY: (shrinker.size, reason)} if shrinker and shrinker.small else {}


def _has_own_encoder(given: Mapping[str, Any]) -> bool:
    """It may have been written for the camera's size."""
    custom = given.get("model.custom_model")
    if replaced_part(custom) == "model":
        methods = ("build_encoder", "build_tower", "forward")
        if any(getattr(imports.resolve(custom), name) is not getattr(Model, name) for name in methods):
            return True
    return bool(given.get("model.conv_filters")) or replaced_part(custom) == "encoder"
