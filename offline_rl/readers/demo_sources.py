"""How a run reads its demonstrations: in one way from the command, from Python and when it resumes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from offline_rl.core import imports
from offline_rl.core.environments import Environment
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Source, Sources, Stream, listed, source_names
from offline_rl.data.read_options import Limits, ReadOptions


def read_for(demos: Sources, env: Environment | None, needs_actions: bool) -> list[Source]:
    """A source that names no environment of its own is read for this one."""
    return [_with_defaults(source, {"env": env, "needs_actions": needs_actions}) for source in listed(demos)]


def describe(demos: Sources) -> list[dict[str, Any]]:
    """Each source's paths and reading options, for config.toml."""
    described = [{"paths": source_names(source), **_options_of(source)} for source in listed(demos)]
    return [each | ({"env": imports.name_of(each["env"])} if "env" in each else {}) for each in described]


def readings(demos: Sources | None, settings: Mapping[str, Any]) -> Iterator[Sources | None]:
    """The ways in which a resuming run may come by the demonstrations that it had, the likeliest first."""
    saved = [dict(each) for each in settings.get("demos_reading", [{"paths": [x]} for x in settings.get("demos", [])])]
    paths = [each.pop("paths") for each in saved]
    if demos is None:
        demos = [Stream(own, **options) for own, options in zip(paths, saved)] or None
    elif any(saved):  # the same files may have moved, or have been converted and need no options now
        usual = saved if len(saved) == len(listed(demos)) else [saved[0]] * len(listed(demos))
        yield [_with_defaults(source, options) for source, options in zip(listed(demos), usual)]
    yield demos


def _options_of(source: Source) -> dict[str, Any]:
    """Those that are set."""
    options = _changed(source.options, ReadOptions()) if isinstance(source, Stream) else {}
    return options | ({"limits": _changed(options["limits"], Limits())} if "limits" in options else {})


def _changed(given: Any, default: Any) -> dict[str, Any]:
    values = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    return {name: value for name, value in values.items() if value != getattr(default, name)}


def _with_defaults(source: Source, defaults: Mapping[str, Any]) -> Source:
    if isinstance(source, Dataset):
        return source
    return Stream(source.paths if isinstance(source, Stream) else source, **{**defaults, **_options_of(source)})
