"""How often do the intervals of `ope` hold the truth, over many small problems whose values are known exactly?"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from offline_rl.estimation.judge import ESTIMATORS
from tests.estimation.problems import PROBLEMS, coverage

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--fqe-updates", type=int, default=4000)
    given = parser.parse_args()
    print("| Problem | Estimator | Figures given | Hold the value | Hold the gain | Half-width | RMS error |")
    for problem in given.problems:
        counts = coverage(problem, range(given.first_seed, given.first_seed + given.seeds), given.fqe_updates)
        for name in ESTIMATORS:
            if count := counts[name, "given"]:
                value, gain, width, error = (
                    counts[name, kind] / count for kind in ("value", "gain", "half-width", "squared error")
                )
                cells = f"{count:.0f} of {given.seeds} | {value:.0%} | {gain:.0%} | {width:.3f} | {error**0.5:.3f}"
                print(f"| {problem} | `{name}` | {cells} |", flush=True)
