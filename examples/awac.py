"""Write a complete offline algorithm in one file: advantage-weighted actor-critic (Nair et al. 2020).

y = r + discount * min_i Q_target_i(s', a'),  a' ~ pi(s')
policy loss = -mean(exp(A / temperature) * log pi(a | s)),  A = Q(s, a) - Q(s, a~),  a~ ~ pi(s)

The command line can train it too. From this folder, run:

    offline-rl train awac:AWAC --demos ../datasets/pendulum-noisy.parquet --steps 5000 --out run
"""

import argparse
from pathlib import Path

import torch

import offline_rl
from offline_rl.algorithms import Objective, OfflineCriticConfig, OffPolicy, Recipe, Source
from offline_rl.algorithms.losses import advantage_weights, td_loss, td_target

LONG_WINDOW = Recipe(
    "long-window",
    when=lambda task: task.demos.steps > 50 * task.demos.episodes,
    options={"n_step": (3, "In long episodes, values have to propagate over many steps.")},
)


class AWAC(OffPolicy):
    source = Source.LOGS

    class Config(OfflineCriticConfig):
        recipes = (LONG_WINDOW,)

        temperature: float = 0.3
        """An advantage of this size multiplies a step's weight in the policy loss by e."""

    def losses(self, batch, wanted=()):
        policy, q = self.model.distribution(batch), self.model.critic_values(batch)
        with torch.no_grad():
            following = offline_rl.Batch(obs=batch["new_obs"])
            next_values = self.target_values(following, self.model.distribution(following).sample())
            targets = td_target(self.config.reward_scale * batch["rewards"], batch["discounts"], next_values)
            advantages = (q - self.model.critic_values(batch, policy.sample())).mean(0)
        weights = advantage_weights(advantages / self.config.temperature, max_weight=20)
        critic_loss = batch.mean(td_loss(q - targets))
        actor_loss = -batch.mean(weights * policy.log_prob(batch["actions"]))
        losses = {"value": critic_loss, "policy": actor_loss}
        return Objective(losses, {"critic_loss": critic_loss, "actor_loss": actor_loss})


def main(steps, out):
    demos = Path(__file__).parents[1] / "datasets/pendulum-noisy.parquet"
    run = offline_rl.train(AWAC, demos=demos, steps=steps, out=out, overwrite=True)
    print(offline_rl.evaluate(run).return_mean)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--out", default="runs/awac")
    main(**vars(parser.parse_args()))
