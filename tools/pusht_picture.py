"""Draw docs/pusht.png: five moments of the first episode that a run solves. `python tools/pusht_picture.py RUN`."""

import sys

import gymnasium
import numpy as np
from peers import ROOT
from PIL import Image

import offline_rl
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.vector_env import Copies


def main(run):
    size = {"visualization_width": 200, "visualization_height": 200}
    env, policy = (
        gymnasium.make("gym_pusht:gym_pusht/PushT-v0", render_mode="rgb_array", **size),
        offline_rl.load_policy(run),
    )
    for seed in range(100):
        frames, solved = zip(*((env.render(), step.terminateds[0]) for step in Episodes(Copies([env]), policy, [seed])))
        if solved[-1]:
            strip = np.hstack([frames[i] for i in np.linspace(0, len(frames) - 1, 5).astype(int)])
            return Image.fromarray(strip).quantize(32).save(ROOT / "docs/pusht.png", optimize=True)
    sys.exit("The run solves none of 100 episodes.")


if __name__ == "__main__":
    main(sys.argv[1])
