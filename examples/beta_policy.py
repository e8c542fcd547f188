"""Train a policy class that has its own networks and optimizers: PPO with a Beta distribution, on Pendulum.

The toolkit collects steps, evaluates and saves, and the class does the learning. Every extra output of
`compute_actions`, even text, arrives in `learn_on_batch` as a column of the batch.
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import offline_rl

GAMMA, LAMBDA, CLIP, EPOCHS, MINIBATCH = 0.99, 0.95, 0.2, 10, 512
EDGE = 1e-6  # at exactly 0 or 1 a Beta's log-density can be infinite


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, outputs))


class BetaPPO:
    """Samples actions in [0, 1], and scales them to the bounds. `reward_scale` keeps the critic's targets small."""

    def __init__(self, observation_space, action_space, distribution="beta", reward_scale=0.1):
        self.low, self.width = action_space.low, action_space.high - action_space.low
        self.is_beta, self.reward_scale = {"beta": True, "gaussian": False}[distribution], reward_scale
        self.actor = network(observation_space.shape[0], 2 * action_space.shape[0])
        self.critic = network(observation_space.shape[0], 1)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-4)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 1e-3)
        self.entropy_coeff = 1e-3

    def distribution(self, obs):
        first, second = self.actor(obs).chunk(2, dim=-1)
        if self.is_beta:
            return torch.distributions.Beta(nn.functional.softplus(first) + 1, nn.functional.softplus(second) + 1)
        return torch.distributions.Normal(first.sigmoid(), 0.3 * nn.functional.softplus(second) + 1e-3)

    @torch.no_grad()
    def compute_actions(self, batch, state, explore):
        distribution = self.distribution(torch.as_tensor(batch["obs"], dtype=torch.float32))
        unit_actions = distribution.sample() if explore else distribution.mean
        if self.is_beta:
            unit_actions = unit_actions.clamp(EDGE, 1 - EDGE)
        extras = {
            "unit_actions": unit_actions.numpy(),
            "action_logp": distribution.log_prob(unit_actions).numpy(),  # [N, action_dim]
            "some_value": ["explored" if explore else "exploited"] * batch.count,
            "other_value": list(range(batch.count)),
        }
        return self.low + self.width * unit_actions.numpy(), state, extras

    def learn_on_batch(self, batch):
        self.entropy_coeff *= 0.99
        obs, actions = (torch.as_tensor(batch[name], dtype=torch.float32) for name in ("obs", "unit_actions"))
        old_logp = torch.as_tensor(batch["action_logp"]).sum(-1)
        advantages, targets = self.advantages_and_targets(batch)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-4)

        actor_losses, critic_losses = [], []
        for _ in range(EPOCHS):
            minibatches = torch.randperm(batch.count).split(MINIBATCH)
            for rows in minibatches:
                distribution = self.distribution(obs[rows])
                ratio = (distribution.log_prob(actions[rows]).sum(-1) - old_logp[rows]).exp()
                surrogate = torch.minimum(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
                loss = (-surrogate - self.entropy_coeff * distribution.entropy().sum(-1)).mean()
                actor_losses.append(descend(self.actor_optimizer, loss, max_norm=40))
            for rows in minibatches:
                loss = (self.critic(obs[rows]).squeeze(-1) - targets[rows]).square().mean()
                critic_losses.append(descend(self.critic_optimizer, loss))
        return {"actor_loss": np.mean(actor_losses), "critic_loss": np.mean(critic_losses)}

    @torch.no_grad()
    def advantages_and_targets(self, batch):
        values, next_values = (
            self.critic(torch.as_tensor(batch[name], dtype=torch.float32)).squeeze(-1).numpy()
            for name in ("obs", "new_obs")
        )
        # Two masks: a termination stops bootstrapping, and the end of any fragment stops the trace.
        deltas = self.reward_scale * batch["rewards"] + GAMMA * ~batch["terminateds"] * next_values - values
        assert deltas.shape == (batch.count,)
        continues = np.append(batch["eps_id"][1:] == batch["eps_id"][:-1], False)
        advantages, following = np.zeros(batch.count, np.float32), 0.0
        for row in reversed(range(batch.count)):
            advantages[row] = following = deltas[row] + GAMMA * LAMBDA * continues[row] * following
        return torch.from_numpy(advantages), torch.from_numpy(advantages + values)

    def get_weights(self):
        """Return what acting needs, as a copy that later updates do not change."""
        return copy.deepcopy(self.actor.state_dict())

    def set_weights(self, weights):
        self.actor.load_state_dict(weights)

    def get_state(self):
        """Return what `--resume` needs in order to continue learning."""
        parts = {name: getattr(self, name).state_dict() for name in STATEFUL}
        return copy.deepcopy({**parts, "entropy_coeff": self.entropy_coeff})

    def set_state(self, state):
        for name in STATEFUL:
            getattr(self, name).load_state_dict(state[name])
        self.entropy_coeff = state["entropy_coeff"]


STATEFUL = ("actor", "critic", "actor_optimizer", "critic_optimizer")


def descend(optimizer, loss, max_norm=None):
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()
    return loss.item()


def main(steps, out, seed):
    options = {"num_envs": 8}
    for row in offline_rl.Trainer(
        BetaPPO, env="Pendulum-v1", steps=steps, out=out, seed=seed, options=options, overwrite=True
    ):
        print(row["steps"], row["actor_loss"], row["critic_loss"], row.get("evaluation/return_mean"))
    print("Mean return over 100 fresh episodes:", offline_rl.evaluate(out).return_mean)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--out", default="runs/beta_policy")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
