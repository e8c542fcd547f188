"""Add a file format that can be read and written.

The file begins with a line that states its rate and its number of episodes. Each further line is one step, as
`state | action | reward | terminal`, and a blank line follows each episode:

    STEPLOG rate=10 episodes=1
    0.5 0.25 | 1 | 1.0 | 0

`python step_log.py SOURCE OUT.steps` converts a dataset to this format, and reads the result back. To make the format
known to the command line, name it in your `pyproject.toml`:

    [project.entry-points."offline_rl.formats"]
    steplog = "step_log:STEP_LOG"
"""

import io
import itertools
import sys

import numpy as np

import offline_rl
from offline_rl.data.formats import Facts, Format, register


def read(source, reading):
    with io.TextIOWrapper(source.open(), encoding="utf-8") as file:
        stated = dict(word.split("=") for word in file.readline().split()[1:])
        yield Facts(rate=float(stated.get("rate", 0)) or None, episodes=int(stated.get("episodes", 0)))
        for is_blank, lines in itertools.groupby(file, str.isspace):
            if not is_blank:
                states, actions, rewards, ends = zip(*(line.split("|") for line in lines), strict=True)
                yield {  # one episode, under any names that `load` knows or that `--map` gives
                    "state": np.loadtxt(states, ndmin=2),
                    "action": np.loadtxt(actions, ndmin=2),
                    "reward": np.loadtxt(rewards, ndmin=1),
                    "terminal": np.loadtxt(ends, bool, ndmin=1),
                }


def write(datasets, path):
    with path.open("w", encoding="utf-8") as file:
        for number, dataset in enumerate(datasets):  # chunks of whole episodes, so a dataset need not fit in memory
            if number == 0:
                print(f"STEPLOG rate={dataset.header.rate or 0}", file=file)
            for episode in dataset:
                for step in zip(episode["obs"], episode["actions"], episode["rewards"], 1 * episode["terminateds"]):
                    print(*(" ".join(map(str, np.ravel(value))) for value in step), sep=" | ", file=file)
                print(file=file)


STEP_LOG = register(Format("steplog", read, suffixes=(".steps",), known_by=b"STEPLOG ", write=write))

if __name__ == "__main__":
    source, out = sys.argv[1:]
    offline_rl.convert(source, out, file_format="steplog")
    print(offline_rl.load(out))
