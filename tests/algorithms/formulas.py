"""Each learner's losses, written out again from the papers, as functions of numbers alone.

They take two copies of the networks. A gradient is meant to pass through `live`, and never through `fixed`, so
differences between nearby `live` copies give the right gradient without any help from autograd.
"""

import math

import torch
from gymnasium.spaces import Discrete
from torch.distributions import Categorical, Independent, Normal, kl_divergence

from offline_rl import Batch

HALF_RANGE = 2.0  # of TORQUE


def from_inputs(inputs, space):
    if isinstance(space, Discrete):
        return Categorical(logits=inputs)
    mean, log_std = inputs.chunk(2, -1)
    return Independent(Normal(mean, log_std.exp()), 1)


def pi(networks, obs):
    return from_inputs(networks.model.distribution(Batch(obs=obs)).inputs, networks.model.action_space)


def mu(networks, obs):
    return networks.model.distribution(Batch(obs=obs)).mode()


def v(networks, obs):
    return networks.model(Batch(obs=obs)).value


def q(networks, obs, actions):
    """`[critics, steps]`."""
    return networks.critic(networks.critic.features(Batch(obs=obs)), actions)


def clip(actions):
    return actions.clamp(-HALF_RANGE, HALF_RANGE)


def distance(actions, others):
    return ((actions - others) / HALF_RANGE).square().mean(-1)


def backup(batch, following):
    return batch["rewards"] + batch["discounts"] * following


def actor_critic(config, policy, value):
    return {"policy": policy + value} if config.model.vf_share_layers else {"policy": policy, "value": value}


def ppo(live, fixed, batch):
    config, policy, advantages = fixed.config, pi(live, batch["obs"]), batch["advantages"]
    ratio = (policy.log_prob(batch["actions"]) - batch["action_logp"]).exp()
    capped = torch.where(advantages > 0, ratio.clamp(max=1 + config.clip_param), ratio.clamp(min=1 - config.clip_param))
    kl = kl_divergence(from_inputs(batch["action_dist_inputs"], live.model.action_space), policy)
    loss = -capped * advantages - config.entropy_coeff * policy.entropy() + config.kl_coeff * kl
    errors = (v(live, batch["obs"]) - batch["value_targets"]).square().clamp(max=config.vf_clip_param or math.inf)
    return actor_critic(config, loss.mean(), config.vf_loss_coeff * errors.mean())


def a3c(live, fixed, batch):
    config, policy = fixed.config, pi(live, batch["obs"])
    loss = -policy.log_prob(batch["actions"]) * batch["advantages"] - config.entropy_coeff * policy.entropy()
    errors = (v(live, batch["obs"]) - batch["value_targets"]).square()
    return actor_critic(config, loss.sum(), config.vf_loss_coeff * errors.sum() / 2)


def cloning(live, fixed, obs, actions, fixed_spread=False):
    if fixed.config.model.action_distribution == "deterministic":
        return distance(mu(live, obs), actions).mean()
    if fixed_spread:
        return -Normal(pi(live, obs).mean, pi(fixed, obs).stddev).log_prob(actions).sum(-1).mean()
    return -pi(live, obs).log_prob(actions).mean()


def bc(live, fixed, batch):
    return {"policy": cloning(live, fixed, batch["obs"], batch["actions"], fixed.config.fixed_spread)}


def flow(live, fixed, batch):
    head, obs = live.model.head, torch.cat([batch["obs"][:, None], batch["past_obs"]], 1)
    frames = torch.cat([obs, live.model.actor.encoder(obs.flatten(0, 1)).unflatten(0, obs.shape[:2])], -1)
    context = head.context_layer(torch.cat([frames[:, 0], 0 * frames[:, 0], frames[:, 0] - frames[:, 1]], -1))
    chunk = torch.cat([batch["actions"][:, None], batch["future_actions"]], 1).flatten(1)
    noise, t = torch.randn_like(chunk), torch.rand(len(chunk), 1)
    return {"policy": (head.velocity(context, (1 - t) * noise + t * chunk, t) - (chunk - noise)).square().mean()}


def marwil(live, fixed, batch):
    config, obs = fixed.config, batch["obs"]
    returns = batch["returns"] / fixed.value_scale + batch["final_discounts"] * v(fixed, batch["final_obs"])
    policy = _weighted_cloning(live, config, batch, returns - v(fixed, obs))
    return actor_critic(config, policy, config.vf_coeff * (returns - v(live, obs)).square().mean() / 2)


def _weighted_cloning(live, config, batch, advantages):
    weights = (config.beta * advantages / advantages.square().mean().sqrt()).exp().clamp(max=config.max_weight)
    return -(weights * pi(live, batch["obs"]).log_prob(batch["actions"])).mean()


def _smoothed_target_actions(fixed, obs):
    config, actions = fixed.config, mu(fixed.targets, obs)
    noise = (config.target_noise * torch.randn_like(actions)).clamp(-config.target_noise_clip, config.target_noise_clip)
    spread = torch.tensor(getattr(config, "action_spread", None) or [1.0])
    return clip(actions + HALF_RANGE * noise * config.smooth_target_policy * spread / spread.mean())


def _lower_or_mean(config, values):
    return (values[0] + values[1]) / 2 if config.average_critics else values.amin(0)


def _first_or_mean(config, values):
    return (values[0] + values[1]) / 2 if getattr(config, "average_critics", False) else values[0]


def _greedy(live, fixed, obs, normalize):
    size = _first_or_mean(fixed.config, q(fixed, obs, mu(fixed, obs))).abs().mean() if normalize else 1
    return -_first_or_mean(fixed.config, q(fixed, obs, mu(live, obs))).mean() / size


def _anchored(live, fixed, obs, value_of, actions, fixed_actions):
    unit, step = HALF_RANGE * torch.tensor(fixed.config.action_spread), 1e-2
    slopes = [value_of(fixed_actions + x) - value_of(fixed_actions - x) for x in step * torch.diag(unit)]
    steepness = (torch.stack(slopes) / (2 * step)).square().sum(0).mean().sqrt()
    distance = ((mu(live, obs) - mu(fixed.anchor, obs)) / unit).square().sum(-1)
    return (-value_of(actions) / steepness + distance / (2 * fixed.config.trust_radius)).mean()


def ddpg(live, fixed, batch):
    config, following = fixed.config, batch["new_obs"]
    target = backup(
        batch, _lower_or_mean(config, q(fixed.targets, following, _smoothed_target_actions(fixed, following)))
    )
    size = (q(live, batch["obs"], batch["actions"]) - target).abs()
    quadratic = size.clamp(max=config.huber_threshold) if config.use_huber else size
    value = (batch["weights"] * (quadratic * (size - quadratic / 2)).sum(0)).mean()
    if config.trust_radius:
        obs = batch["obs"]
        policy = _anchored(
            live, fixed, obs, lambda x: _first_or_mean(config, q(fixed, obs, x)), mu(live, obs), mu(fixed, obs)
        )
    else:
        policy = _greedy(live, fixed, batch["obs"], config.normalize_q)
    actor, critic = (
        config.l2_reg / 2 * sum(x.square().sum() for name, x in part.named_parameters() if "bias" not in name)
        for part in (live.model, live.critic)
    )
    return {"policy": policy + actor, "value": value + critic}


td3 = ddpg


def _squashed_draw(networks, obs, normal):
    """An action, and the log-density of that action scaled to [-1, 1]."""
    inner = networks.model.distribution(Batch(obs=obs)).inner
    drawn = inner.mean + inner.log_std.exp() * normal
    density = Normal(inner.mean, inner.log_std.exp()).log_prob(drawn) - (1 - drawn.double().tanh().square()).log()
    return HALF_RANGE * drawn.tanh(), density.sum(-1).float()


def sac(live, fixed, batch):
    config, obs, alpha = fixed.config, batch["obs"], fixed.log_alpha.exp()
    ahead, ahead_density = _squashed_draw(fixed, batch["new_obs"], torch.randn_like(batch["actions"]))
    following = _lower_or_mean(config, q(fixed.targets, batch["new_obs"], ahead))
    last = batch["discounts"]  # gamma^k, of the geometric series gamma + ... + gamma^k
    series = torch.where(last > 0, (config.gamma - config.gamma * last) / (1 - config.gamma), 0)
    entropy = -config.backup_entropy * series * alpha * ahead_density
    errors = q(live, obs, batch["actions"]) - backup(batch, following) - entropy
    normal = torch.randn_like(batch["actions"])
    (actions, density), (fixed_actions, fixed_density) = (_squashed_draw(x, obs, normal) for x in (live, fixed))
    improving = -_lower_or_mean(config, q(fixed, obs, actions)).mean()
    if config.trust_radius:
        improving = _anchored(
            live, fixed, obs, lambda x: _lower_or_mean(config, q(fixed, obs, x)), actions, fixed_actions
        )
    return {
        "policy": improving + alpha * density.mean(),
        "value": (batch["weights"] * errors.square().sum(0) / 2).mean(),
        "temperature": -live.log_alpha * (fixed_density.mean() + config.target_entropy),
    }


def _action_values(networks, config, obs):
    advantages = config.temperature * networks.model(Batch(obs=obs)).distribution.logits
    return advantages + config.dueling * (v(networks, obs)[:, None] - advantages.mean(1, keepdim=True))


def dqn(live, fixed, batch):
    config, rows = fixed.config, torch.arange(batch.count)
    ahead = _action_values(fixed.targets, config, batch["new_obs"])
    best = (_action_values(fixed, config, batch["new_obs"]) if config.double_q else ahead).argmax(1)
    target = config.reward_scale * batch["rewards"] + batch["discounts"] * ahead[rows, best]
    size = (_action_values(live, config, batch["obs"])[rows, batch["actions"]] - target).abs()
    quadratic = size.clamp(max=config.huber_threshold)
    return {"policy": (batch["weights"] * quadratic * (size - quadratic / 2)).mean()}


def td3bc(live, fixed, batch):
    config, obs, actions = fixed.config, batch["obs"], batch["actions"]
    ahead = _smoothed_target_actions(fixed, batch["new_obs"])
    penalty = config.critic_penalty * distance(ahead, batch["next_actions"]) * batch["has_next_action"]
    target = backup(batch, q(fixed.targets, batch["new_obs"], ahead).amin(0) - penalty)
    return {
        "policy": config.alpha * _greedy(live, fixed, obs, True) + distance(mu(live, obs), actions).mean(),
        "value": (q(live, obs, actions) - target).square().sum(0).mean(),
    }


def iql(live, fixed, batch):
    config, obs, actions = fixed.config, batch["obs"], batch["actions"]
    target_q = q(fixed.targets, obs, actions).amin(0)
    gap = target_q - v(live, obs)
    expectile = torch.where(gap > 0, config.expectile, 1 - config.expectile) * gap.square()
    errors = (q(live, obs, actions) - backup(batch, v(fixed, batch["new_obs"]))).square().sum(0)
    policy = _weighted_cloning(live, config, batch, target_q - v(fixed, obs))
    return {"policy": policy, "value": (expectile + errors).mean()}


def cql(live, fixed, batch):
    config, obs = fixed.config, batch["obs"]
    parts = _discrete_cql if isinstance(fixed.model.action_space, Discrete) else _continuous_cql
    ahead, scores, policy = parts(live, fixed, obs, batch["new_obs"])
    logged, target = q(live, obs, batch["actions"]), backup(batch, q(fixed.targets, batch["new_obs"], ahead).amin(0))
    value = (logged - target).square() + config.min_q_weight * (config.temperature * scores.logsumexp(0) - logged)
    if config.bc_iters:
        policy = cloning(live, fixed, obs, batch["actions"])
    return {"policy": policy.mean(), "value": value.sum(0).mean()}


def _discrete_cql(live, fixed, obs, new_obs):
    def of_all_actions(networks, obs):
        return torch.stack([q(networks, obs, torch.full((len(obs),), a)) for a in range(fixed.model.action_space.n)])

    now, ahead = (of_all_actions(fixed, x).mean(1).argmax(0) for x in (obs, new_obs))
    return ahead, of_all_actions(live, obs) / fixed.config.temperature, -pi(live, obs).log_prob(now)


def _continuous_cql(live, fixed, obs, new_obs):
    """Random numbers are drawn in the learner's order."""

    def draw(policy):
        return policy.mean + policy.stddev * torch.randn_like(policy.mean)

    config, ahead = fixed.config, clip(draw(pi(fixed, new_obs)))
    own = torch.stack([draw(pi(fixed, obs)) for _ in range(config.num_actions)])
    uniform, dimensions = HALF_RANGE * (2 * torch.rand_like(own) - 1), own.shape[-1]
    proposals = [(x, pi(fixed, obs).log_prob(x) + dimensions * math.log(HALF_RANGE)) for x in own]
    proposals += [(x, -dimensions * math.log(2)) for x in uniform]
    scores = torch.stack([q(live, obs, clip(x)) / config.temperature - density for x, density in proposals])
    policy = pi(live, obs)
    return ahead, scores, -q(fixed, obs, clip(draw(policy))).amin(0) - config.entropy_coeff * policy.entropy()
