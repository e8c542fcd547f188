"""Fitted Q evaluation (Le et al. 2019) by networks, cross-fitted and debiased (Chernozhukov et al. 2022).

Each of five networks learns from four fifths of the episodes. Its last layer is then solved exactly, which carries
rewards over any distance. The same linear system gives each logged step's weight in the value, so the errors on the
remaining fifth both correct the value and show its sampling error.
"""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.algorithms.base import ParameterGroup
from offline_rl.core.batch import tree_map
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.endings import at_starts, positions
from offline_rl.estimation.estimate import Estimate, Fit, Unsupported, independent_parts, leverage
from offline_rl.estimation.logged import Choices, has_boxes, vectors
from offline_rl.estimation.table import has_target
from offline_rl.learning.optimizers import FlatAdam
from offline_rl.models.critics import Critics
from offline_rl.readers.tensors import to_tensors

_FOLDS = 5
_WIDTH = 64
_UPDATES_PER_BACKUP = 10
_AT_ONCE = 512


class Transitions:
    """The logs as the networks' inputs. For the logs' own policy the action is left out, which leaves V."""

    def __init__(self, logs: Dataset, choices: Choices, gamma: float, horizon: int | None) -> None:
        self.gamma = gamma
        states = [vectors(logs.observation_space, choices.obs, choices.obs)]
        if choices.memory is not None:
            memory = choices.memory.astype(np.float32)
            states.append(torch.from_numpy((memory - memory.mean(0)) / (memory.std(0) + 1e-6)))
        if horizon:
            left = horizon - np.append(positions(logs), logs.lengths)
            states.append(torch.from_numpy(np.c_[2 * left / horizon - 1, gamma**left, left == 1]).float())
        self.states, self.following = torch.cat(states, 1), torch.from_numpy(choices.following)
        self.taken, self.samples = torch.zeros(logs.steps, 0), torch.zeros(len(self.states), 1, 0)
        self.relevance = torch.ones(logs.steps)
        """How much a step says about the policy: by how likely, or how near, its action is."""
        if choices.samples is not None:
            self.taken = vectors(logs.action_space, logs["actions"], logs["actions"])
            flat = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), choices.samples)
            self.samples = vectors(logs.action_space, flat, logs["actions"]).unflatten(0, (len(self.states), -1))
            if has_boxes(logs.action_space):
                distances = (self.samples[: logs.steps] - self.taken[:, None]).square().sum(-1).mean(1)
                self.relevance = 1 / (1 + distances / (distances.median() + 1e-6))
            else:
                self.relevance = torch.from_numpy(np.asarray(choices.log_probs)).float().exp()
        ends = logs["terminateds"] | (positions(logs) + 1 == (horizon or 0))
        self.is_known, self.discounts = to_tensors((has_target(logs) | ends, (gamma * ~ends).astype(np.float32)))

        # Values are learned in units that keep them near 1, and are held within what the rewards allow.
        lifetime = logs.steps / ends.sum() if ends.any() else np.inf  # of an episode that nothing cuts
        span = min(horizon or np.inf, 1 / (1 - gamma) if gamma < 1 else 10 * max(logs.lengths.max(), lifetime))
        self.unit = float(np.abs(logs["rewards"]).mean() * min(span, 3 * lifetime) / 3) or 1.0
        self.rewards = to_tensors(logs["rewards"] / self.unit)
        self.bounds = min(float(self.rewards.min()), 0) * span, max(float(self.rewards.max()), 0) * span

    def logged(self, steps: Tensor) -> Tensor:
        return torch.cat([self.states[steps], self.taken[steps]], -1)

    def chosen(self, rows: Tensor) -> Tensor:
        """`[rows, samples, inputs]`."""
        return torch.cat([self.states[rows, None].expand(-1, self.samples.shape[1], -1), self.samples[rows]], -1)


def fit(logs: Dataset, choices: Choices, gamma: float, horizon: int | None, updates: int) -> Fit:
    data, parts = Transitions(logs, choices, gamma, horizon), independent_parts(logs)
    if len(parts) < _FOLDS or not data.is_known.any():
        raise Unsupported("The logs have too few steps whose next observation is known.")
    folds = (torch.randperm(len(parts)) % _FOLDS).repeat_interleave(torch.from_numpy(np.diff(parts, append=logs.steps)))
    is_held_out = folds == torch.arange(_FOLDS)[:, None]
    network = _trained(data, ~is_held_out, updates)
    return _debiased(network, data, is_held_out, logs)


@torch.enable_grad()
def _trained(data: Transitions, is_used: Tensor, updates: int) -> Critics:
    network = Critics(_FOLDS, data.states.shape[1] + data.taken.shape[1], [_WIDTH, _WIDTH], "relu", True)
    torch.nn.init.zeros_(network.output.weight)  # random first guesses would linger where the logs are thin
    level = float(data.rewards.mean() / (1 - data.discounts.double().mean()).clamp(min=1e-9))
    torch.nn.init.constant_(network.output.bias, np.clip(level, *data.bounds))  # climbing from 0 would take long
    target, adam = copy.deepcopy(network).requires_grad_(False), FlatAdam(ParameterGroup(list(network.parameters())))
    usable = data.is_known.nonzero()[:, 0]
    for update in range(updates):
        steps = usable[torch.randint(len(usable), (128,))]
        targets = data.rewards[steps]
        if data.discounts[steps].any():
            later = target(data.chosen(data.following[steps])).mean((-1, -2)).clamp(*data.bounds)
            targets = targets + data.discounts[steps] * later
        errors = network(data.logged(steps)).squeeze(-1) - targets
        adam.lr = 2e-3 * (1 - update / updates)
        adam.step(adam.gradient((is_used[:, steps] * errors.square()).mean()))
        if update % _UPDATES_PER_BACKUP == 0:
            target.load_state_dict(network.state_dict())
    return network


@torch.no_grad()
def _debiased(network: Critics, data: Transitions, is_held_out: Tensor, logs: Dataset) -> Fit:
    """With `Q = x . w`, least-squares TD solves `A w = b`, and a step's weight in the value is `x . A^-T mean(x_0)`."""

    def features(inputs: Tensor) -> Tensor:
        """The last hidden layer, a constant, and as many of the inputs, which end with the time and the action."""
        x = given = inputs.reshape(1, -1, inputs.shape[-1]).expand(_FOLDS, -1, -1)
        for layer in network.hidden:
            x = functional.layer_norm(layer(x), (_WIDTH,)).relu()
        x = torch.cat([functional.pad(x, (0, 1), value=1), given[..., -_WIDTH:]], -1)
        return x.view(_FOLDS, *inputs.shape[:-1], -1).double()

    def of_steps(steps: Tensor) -> tuple[Tensor, Tensor]:
        """The features `x`, and `x - gamma * x'`."""
        x = features(data.logged(steps))
        if not data.discounts[steps].any():
            return x, x
        return x, x - data.discounts[steps, None] * features(data.chosen(data.following[steps])).mean(2)

    relevance, blocks = data.relevance * data.is_known, torch.arange(logs.steps).split(_AT_ONCE)
    learned = torch.cat([network.output.weight, network.output.bias], 1).double()
    learned = functional.pad(learned, (0, 0, 0, min(data.states.shape[1] + data.taken.shape[1], _WIDTH)))
    gram, system = torch.zeros(2, _FOLDS, learned.shape[1], learned.shape[1], dtype=torch.float64)
    earned = torch.zeros_like(learned)
    for steps in blocks:
        x, difference = of_steps(steps)
        weighted = (x * (relevance[steps] * ~is_held_out[:, steps])[..., None]).mT
        gram += weighted @ x
        system += weighted @ difference
        earned += weighted @ data.rewards[steps, None].double()
    ridge = torch.stack([_stabilising_ridge(*pair, data.gamma) for pair in zip(gram, system)])
    system += ridge
    solution = torch.linalg.solve(system, earned + ridge @ learned)
    # Results go into arrays made beforehand. Small ones between the large temporaries would fragment the heap.
    start, starts = torch.zeros_like(learned), learned.new_empty(_FOLDS, logs.episodes)
    for episodes in torch.arange(logs.episodes).split(_AT_ONCE):
        x = features(data.chosen(torch.from_numpy(logs.offsets[episodes.numpy()]))).mean(2)
        start += x.sum(1)[..., None] / logs.episodes
        starts[:, episodes] = (x @ solution).squeeze(-1)
    # The weights were found for four fifths of the steps, and the five held-out fifths together are all of them.
    representer = torch.linalg.solve(system.mT, start) * (_FOLDS - 1) / _FOLDS

    pull = data.unit * float((representer.mT @ ridge @ (solution - learned)).mean())  # what the ridge holds back

    held_out = learned.new_empty(logs.steps, 2)
    for steps in blocks:
        x, difference = of_steps(steps)
        both = torch.cat([x @ representer, data.rewards[steps, None] - difference @ solution], -1)
        held_out[steps] = (both * is_held_out[:, steps, None]).sum(0)
    weights, errors = held_out.T
    weights, errors = (weights * relevance).numpy(), data.unit * (errors * data.is_known).numpy()
    values = data.unit * starts.numpy()
    own = (values * is_held_out[:, logs.offsets[:-1]].numpy()).sum(0)
    correction = weights * errors
    estimate = Estimate(
        float(values.mean() + correction.sum()),
        correction - correction.mean() + at_starts(logs, values.mean(0)),
        leverage(weights, np.append(errors[relevance.numpy() > 0], logs["rewards"] - logs["rewards"].mean())),
        model_error=2 * float(np.hypot(values.mean(1).std(ddof=1), pull)),
    )
    return Fit(estimate, own, errors)


def _stabilising_ridge(gram: Tensor, system: Tensor, gamma: float) -> Tensor:
    """The least pull toward the learned weights under which repeated backups stay bounded, as true ones do."""
    ridge = torch.eye(len(gram), dtype=gram.dtype)  # as much as one logged step
    while torch.linalg.eigvals(torch.linalg.solve(gram + ridge, gram - system)).real.max() > (1 + gamma) / 2:
        ridge *= 4
    return ridge
