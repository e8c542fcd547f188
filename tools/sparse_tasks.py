"""Tasks that pay for success alone."""

import gymnasium


class PaysForSuccess(gymnasium.Wrapper):
    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, float(info["is_success"]), terminated, truncated, info


def pusht():
    return PaysForSuccess(gymnasium.make("gym_pusht:gym_pusht/PushT-v0"))
