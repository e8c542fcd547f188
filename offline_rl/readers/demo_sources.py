"""How a run reads its demonstrations: in one way from the command, from Python and when it resumes."""

from collections.abc import Iterator, Mapping
from typing import Any

from offline_rl.core import imports
from offline_rl.core.environments import Environment
from offline_rl.data.loading import Source, Sources, Stream, listed, options_of, source_names, with_defaults


def read_for(demos: Sources, env: Environment | None, needs_actions: bool) -> list[Source]:
    """A source that names no environment of its own is read for this one."""
    return [with_defaults(source, {"env": env, "needs_actions": needs_actions}) for source in listed(demos)]


def describe(demos: Sources) -> list[dict[str, Any]]:
    """Each source's paths and reading options, for config.toml."""
    described = [{"paths": source_names(source), **options_of(source)} for source in listed(demos)]
    return [each | ({"env": imports.name_of(each["env"])} if "env" in each else {}) for each in described]


def readings(demos: Sources | None, settings: Mapping[str, Any]) -> Iterator[Sources | None]:
    """The ways in which a resuming run may come by the demonstrations that it had, the likeliest first."""
    saved = [dict(each) for each in settings.get("demos_reading", [{"paths": [x]} for x in settings.get("demos", [])])]
    paths = [each.pop("paths") for each in saved]
    if demos is None:
        demos = [Stream(own, **options) for own, options in zip(paths, saved)] or None
    elif any(saved):  # the same files may have moved, or have been converted and need no options now
        usual = saved if len(saved) == len(listed(demos)) else [saved[0]] * len(listed(demos))
        yield [with_defaults(source, options) for source, options in zip(listed(demos), usual)]
    yield demos
