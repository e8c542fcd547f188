"""The docstrings that the API reference is made of: each argument and result is described, and each example runs."""

import inspect
import re
import runpy
import shutil
import textwrap
from pathlib import Path

import pytest

import offline_rl
from offline_rl import algorithms
from offline_rl.acting.policy import Agent
from offline_rl.algorithms import losses
from offline_rl.data import formats
from offline_rl.models import distributions
from tests.helpers import ROOT

PINNED = runpy.run_path(str(ROOT / "tools/pin_interface.py"))
NOT_CONSTRUCTED = {*PINNED["NOT_CONSTRUCTED"], "Agent", "OfflineCriticConfig", "Reading", "Source"}
MEMBERS = PINNED["MEMBERS"] | {
    "ActionErrors": "as_dict",
    "Agent": "__call__ reset tasks predict probabilities plan drop_plan",
    "Algorithm": " ".join(
        name for name, x in vars(algorithms.Algorithm).items() if inspect.isroutine(x) and name[0] != "_"
    ),
    "BC": "episodes_to_learn validate prepares",
    "Comparison": "best as_dict",
    "Distribution": " ".join(name for name in vars(distributions.Distribution) if name[0] != "_"),
    "OffPolicy": "target_values take_critic",
    "OnPolicy": "by_group",
    "Window": "steps_left ahead",
}


def public_things():
    for module in (offline_rl, algorithms, formats):
        yield from filter(callable, (getattr(module, name) for name in module.__all__))
    for module in (losses, distributions):
        own = (x for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
        yield from (x for x in own if x.__name__[0] != "_" and x is not distributions.Wrapped)
    yield Agent


THINGS = {f"{thing.__module__}.{thing.__name__}": thing for thing in public_things()}
PARTS = {
    f"{name}.{member}": getattr(thing, member)
    for name, thing in THINGS.items()
    for member in MEMBERS.get(thing.__name__, "").split()
    if not issubclass(thing, tuple)  # whose members are its arguments
}


def section(thing, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", inspect.cleandoc(thing.__doc__ or "") + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def examples(thing):
    return re.findall(r"```python\n(.*?)```", section(thing, "Example"), re.DOTALL)


def undescribed_arguments(thing):
    """A field of a class may have a docstring of its own."""
    described = re.findall(r"^\**(\w+):", section(thing, "Args") + section(thing, "Attributes"), re.MULTILINE)
    if inspect.isclass(thing):
        if thing.__name__ in NOT_CONSTRUCTED or issubclass(thing, BaseException):
            return []
        described += re.findall(r'^    (\w+): .*\n    """', inspect.getsource(thing), re.MULTILINE)
    signature = inspect.signature(inspect.unwrap(thing))
    if "keywords" in described:  # those of Trainer
        described += re.findall(r"^(\w+):", section(offline_rl.Trainer, "Args"), re.MULTILINE)
    return [name for name in signature.parameters if name not in (*described, "self")]


def faults_of(name, thing):
    if not thing.__doc__:
        yield "no docstring"
    if callable(thing):
        yield from (f"no line for the argument {each}" for each in undescribed_arguments(thing))
    gives_result = (
        callable(thing)
        and inspect.isroutine(thing)
        and inspect.signature(thing).return_annotation not in (None, "None")
    )
    if gives_result and not section(thing, "Returns"):
        yield "no Returns:"
    if (name in THINGS or section(thing, "Example")) and not examples(thing):
        yield "no fenced python block under Example:"


def test_every_public_name_describes_its_arguments_and_its_result():
    faults = [f"{name}: {fault}" for name, thing in (THINGS | PARTS).items() for fault in faults_of(name, thing)]
    assert not faults, "\n".join(faults)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """What the examples call "run"."""
    demos, out = ROOT / "datasets/cartpole-expert.parquet", tmp_path_factory.mktemp("docstrings") / "run"
    options = {"report_interval": 10, "evaluation_duration": 1}
    return offline_rl.train("bc", env="CartPole-v1", demos=demos, steps=20, out=out, options=options)


@pytest.fixture
def shortcuts(monkeypatch, short_candidates):
    """No worker processes, no updates for the networks that model a process, and no format that stays registered."""
    monkeypatch.setattr("offline_rl.data.formats.registry._added", {})
    monkeypatch.setattr("offline_rl.training.side_by_side.usable_cores", lambda: 1)
    for module in ("dynamics", "outcomes", "coverage", "policies"):
        monkeypatch.setattr(f"offline_rl.world.{module}.minimize", lambda *_, **__: None)


@pytest.mark.parametrize("name", [name for name, thing in (THINGS | PARTS).items() if examples(thing)])
@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_the_example_runs(name, run, shortcuts):
    Path("datasets").symlink_to(ROOT / "datasets")
    for code in examples((THINGS | PARTS)[name]):
        if 'out="run"' not in code:
            shutil.copytree(run.path, "run", dirs_exist_ok=True)
        code = re.sub(r"\b(steps|fqe_updates)=[0-9_]{4,}", r"\1=2", code)
        exec(code, {"offline_rl": offline_rl, "__name__": "example"})
