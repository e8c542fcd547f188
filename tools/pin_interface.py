"""Rewrite the list of what programs may rely on, after adding to it. No released line may leave that list."""

import inspect
from pathlib import Path

import click

import offline_rl
from offline_rl.algorithms import ALGORITHMS
from offline_rl.cli import main

PINNED = Path(__file__).parent.parent / "tests/release/interface.txt"
# Other members of these classes are for the package's own use.
MEMBERS = {
    "Batch": "count rows select without info masked mean sum",
    "Dataset": "steps episodes columns observation_space action_space env_id metadata names lengths returns "
    "return_mean episode select split with_columns with_spaces concatenate from_arrays from_arrow from_pandas "
    "to_arrays to_arrow to_pandas save",
    "Evaluation": "return_mean return_interval success_rate success_interval as_dict",
    "ImitationModel": "custom_loss metrics",
    "Model": "forward distribution initial_state build_encoder build_memory custom_loss custom_optimizers metrics "
    "make_reader critic_values device",
    "ModelOutput": "distribution value state features",
    "Policy": "compute_actions",
    "Reader": "next",
    "Recorder": "add end_episode discard_episode close",
    "RecurrentNetwork": "initial_state forward_rnn",
    "Run": "improvement spaces metrics best checkpoints weights load_model load_policy",
    "RunGroup": "runs seeds options",
    "Sweep": "runs best ranking",
    "Trainer": "run",
}
NOT_CONSTRUCTED = ("Batch", "Dataset", "ModelConfig", "Policy", "RecurrentNetwork", "Window")


def parameters(name, thing):
    """A line for each, with its position where it can be passed by position, and its default."""
    listed = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    for position, each in enumerate(listed):
        place = f" at {position}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({each.replace(annotation=each.empty)}){place}"


def python_lines():
    for name in offline_rl.__all__:
        thing = getattr(offline_rl, name)
        yield f"python {name}"
        if name not in NOT_CONSTRUCTED and not (inspect.isclass(thing) and issubclass(thing, BaseException)):
            yield from parameters(name, thing)
        for member in MEMBERS.get(name, "").split():
            yield f"python {name}.{member}"
            if inspect.isfunction(found := getattr(thing, member)) or inspect.ismethod(found):
                yield from parameters(f"{name}.{member}", found)


def command_lines():
    for name, command in main.commands.items():
        for position, each in enumerate(command.params):
            if isinstance(each, click.Argument):
                yield f"command {name} {each.name.upper()}{'...' * (each.nargs == -1)} at {position}"
            else:
                traits = {"flag": each.is_flag, "repeats": each.multiple, "required": each.required}
                yield " ".join([f"command {name}", *each.opts, *(trait for trait, has in traits.items() if has)])


def lines():
    options = (f"option {name} {key}" for name, kind in ALGORITHMS.items() for key in kind.Config.dotted_keys())
    return sorted({*python_lines(), *command_lines(), *options})


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
