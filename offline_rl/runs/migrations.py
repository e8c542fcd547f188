"""What runs of earlier format versions need, in order to act and resume as they did."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from offline_rl.core.batch import Batch, leaves
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Sources, Stream, listed, options_of

FORMAT_VERSION = 3


def upgraded_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run that is older than an option acted as if it had these values, which are not the defaults."""
    options = dict(stored)
    if "model" in options:
        options["model"] = {"wrap_angles": False, "remove_spikes": False} | options["model"]
        if options["model"].get("chunks", {}).get("length"):
            options["model"]["chunks"] = {"smooth": False} | options["model"]["chunks"]
    if "average_decay" in options:
        options.setdefault("validation_fraction", 0.0)
    if "critic_hiddens" in options:
        options.setdefault("reward_scale", 1.0)
    if "replay_buffer_config" in options:
        options.setdefault("normalize_rewards", False)
    if "backup_entropy" in options:
        options.setdefault("n_step_entropy", False)
    return options


def ranks_by_success(settings: Mapping[str, Any]) -> bool:
    """Version 1 chose its best checkpoint by the return alone."""
    return settings["format_version"] > 1


def ways_to_read(
    settings: Mapping[str, Any], readings: Iterable[Sources | None], has_env: bool
) -> Iterator[tuple[Sources | None, bool]]:
    """The demonstrations, and whether they are read for the environment. Their digest tells which way is right.

    Before version 3, reading took files that it now refuses. Version 1 may have read them without the environment.
    """
    for demos in readings:
        for for_env in (True, False) if has_env and "demos_reading" not in settings else (True,):
            yield demos, for_env
            if demos is not None and settings["format_version"] < 3:
                yield [_as_is(source) for source in listed(demos)], for_env


def _as_is(source: Any) -> Dataset | Stream:
    if isinstance(source, Dataset):
        return source
    stream = source if isinstance(source, Stream) else Stream(source)
    return Stream(stream.paths, **options_of(stream) | {"assume": (*stream.options.assume, "as-is")})


def resumed_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run keeps its version, and gains no claim about the recipe or the reading that it started with."""
    kept = {name: x for name, x in settings.items() if name not in ("demos_reading", "recipe") or name in saved}
    return kept | {"format_version": saved["format_version"]}


def replay_with_features(replay: Mapping[str, Any], encoded: Callable[[Batch], Batch]) -> dict[str, Any] | None:
    """Before version 3, replay held pictures in place of a frozen encoder's features. None if this state holds none."""
    after = encoded(before := Batch(replay.get("columns", {})))
    return {**replay, "columns": after} if any(x is not y for x, y in zip(leaves(before), leaves(after))) else None


def lasting_name(name: str) -> str:
    """Before version 3, what a script defined was named `script:name`, and not `script.py:name`."""
    return name.replace(".py:", ":", 1)
