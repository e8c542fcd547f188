"""Add an imitation loss to PPO through `custom_loss`, as RLlib's custom-loss example does.

The policy's loss becomes `policy_loss + 10 * imitation_loss`. The built-in way to add the same term is
`--demos PATH --set imitation.weight=10`, which also clones the demonstrations first.
"""

import argparse
import functools

import offline_rl


class ImitatingModel(offline_rl.Model):
    traceable = True  # the loss keeps no Python state and does not branch on values

    def __init__(self, observation_space, action_space, config, input_files):
        super().__init__(observation_space, action_space, config)
        self.input_files, self.logged = input_files, {}

    @functools.cached_property
    def reader(self):
        # Opened on first use: each learner process gets its own, and a trained policy loads without the files.
        return self.make_reader(self.input_files)

    def custom_loss(self, losses, batch):
        demos = self.reader.next()
        imitation_loss = demos.mean(self(demos).distribution.imitation_loss(demos["actions"]))
        self.logged = {"policy_loss": losses["policy"], "imitation_loss": imitation_loss}
        return {**losses, "policy": losses["policy"] + 10 * imitation_loss}

    def metrics(self):
        return self.logged


def main(steps, out):
    demos = f"{out}-demos.jsonl"
    offline_rl.record("CartPole-v1", "expert", episodes=5, out=demos, overwrite=True)
    options = {"model.custom_model": ImitatingModel, "model.custom_model_config": {"input_files": demos}}
    for row in offline_rl.Trainer("ppo", env="CartPole-v1", steps=steps, out=out, options=options, overwrite=True):
        print(row["steps"], row["model/imitation_loss"], row.get("evaluation/return_mean"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--out", default="runs/custom_loss")
    main(**vars(parser.parse_args()))
