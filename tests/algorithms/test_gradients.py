"""Every loss's gradient against finite differences of `formulas`, and which parameters an update moves, and where."""

import copy

import numpy as np
import pytest
import torch

from offline_rl.algorithms import ALGORITHMS
from offline_rl.learning.learner import Learner
from tests.algorithms import formulas
from tests.learners import CHOICE, TORQUE, VECTOR, batch_for, demos_for, make_algorithm

IMITATION = {"imitation.weight": 0.7, "imitation.exploration_std": 0.0}
SHARED = {"model.vf_share_layers": True}
ANCHORED = {"trust_radius": 0.8, "action_spread": [0.3, 0.6]}
BOTH = (CHOICE, TORQUE)
VARIANTS = [
    ("ppo", "plain", BOTH, {}),
    ("ppo", "penalties", BOTH, {"entropy_coeff": 0.3, "kl_coeff": 0.4, "vf_clip_param": 1.0, "vf_loss_coeff": 0.6}),
    ("ppo", "shared", BOTH, SHARED),
    ("ppo", "imitating", BOTH, IMITATION),
    ("ppo", "imitating-the-mean", [TORQUE], IMITATION | {"imitation.exploration_std": 0.5}),
    ("a3c", "plain", BOTH, {"entropy_coeff": 0.3}),
    ("a3c", "shared-imitating", BOTH, SHARED | IMITATION),
    ("ddpg", "plain", [TORQUE], {}),
    ("ddpg", "huber-l2", [TORQUE], {"use_huber": True, "huber_threshold": 0.5, "l2_reg": 0.1}),
    ("ddpg", "imitating", [TORQUE], IMITATION | {"normalize_q": True}),
    ("ddpg", "shared-encoder", [TORQUE], {"use_state_preprocessor": True}),
    ("td3", "plain", [TORQUE], {}),
    ("td3", "imitating", [TORQUE], IMITATION),
    ("td3", "anchored", [TORQUE], ANCHORED),
    ("td3", "averaged", [TORQUE], ANCHORED | {"average_critics": True}),
    ("sac", "plain", [TORQUE], {}),
    ("sac", "averaged", [TORQUE], {"average_critics": True}),
    ("sac", "anchored", [TORQUE], ANCHORED | {"backup_entropy": False, "model.free_log_std": True}),
    ("dqn", "plain", [CHOICE], {"huber_threshold": 0.3}),
    ("dqn", "single-imitating", [CHOICE], IMITATION | {"double_q": False, "dueling": False}),
    ("bc", "plain", BOTH, {}),
    ("bc", "mean", [TORQUE], {"fixed_spread": True}),
    ("bc", "deterministic", [TORQUE], {"model.action_distribution": "deterministic"}),
    ("flow", "plain", [TORQUE], {"weight_decay": 0.0}),
    ("marwil", "plain", BOTH, {"max_weight": 2.0, "vf_coeff": 0.6}),
    ("marwil", "shared", BOTH, SHARED),
    ("td3bc", "plain", [TORQUE], {"critic_penalty": 0.5, "alpha": 2.0}),
    ("iql", "plain", BOTH, {"max_weight": 5.0}),
    ("cql", "plain", BOTH, {"bc_iters": 0, "temperature": 0.7, "min_q_weight": 1.5}),
    ("cql", "cloning", BOTH, {"bc_iters": 10}),
]


class Case:
    """A learner, with every network shaken so that targets differ from their sources and ratios from 1."""

    def __init__(self, name, space, options):
        smooth = {"model.fcnet_activation": "tanh", "critic_hidden_activation": "tanh"}  # differences stumble on kinks
        known = set(ALGORITHMS[name].Config.dotted_keys())
        self.algorithm = make_algorithm(name, {k: x for k, x in smooth.items() if k in known} | options, VECTOR, space)
        self.formula, self.batch = getattr(formulas, name), batch_for(self.algorithm)
        if "weights" in self.batch:
            self.batch["weights"] = 2 * torch.rand(self.batch.count)
        if "final_discounts" in self.batch:
            self.batch["final_discounts"] = torch.rand(self.batch.count)
        self.demos = one_step_repeated(self.algorithm.model) if "imitation.weight" in options else None
        for parameter in self.algorithm.parameters():
            parameter.data += 0.25 * torch.randn_like(parameter)
        self.before = copy.deepcopy(self.algorithm)
        self.learner = Learner(self.algorithm, 100, self.demos)

    @torch.no_grad()
    def loss(self, group, changes):
        """The group's loss once these are added to the parameters that they name."""
        live = copy.deepcopy(self.before)
        for name, change in changes.items():
            live.get_parameter(name).add_(change)
        torch.manual_seed(1)
        loss = self.formula(live, self.before, self.batch)[group]
        if self.demos is not None and group == "policy":
            imitation, (obs, actions) = live.config.imitation, (torch.tensor(self.demos[x]) for x in ("obs", "actions"))
            steps = self.batch.count if self.formula is formulas.a3c else 1  # whose loss is a sum
            term = formulas.cloning(live, self.before, obs, actions, imitation.exploration_std > 0)
            loss = loss + IMITATION["imitation.weight"] * steps * term
        return float(loss)

    def update(self):
        """Run one, and give each group's gradient by the parameters' names."""
        torch.manual_seed(1)
        gradients, found = self.learner.update(self.batch).gradients, {}
        names = {id(parameter): name for name, parameter in self.algorithm.named_parameters()}
        for group, members in self.algorithm.parameter_groups().items():
            parts = gradients[group].split([parameter.numel() for parameter in members.parameters])
            found[group] = {names[id(x)]: part.view_as(x) for x, part in zip(members.parameters, parts)}
        return found

    def group_of(self, name):
        """The loss that is meant to move a parameter."""
        config = self.algorithm.config
        if name.startswith(("targets.", "anchor.")):
            return None
        if name == "log_alpha":
            return "temperature"
        if name.startswith("model.value_") and self.formula is formulas.dqn:
            return "policy" if config.dueling else None
        if name.startswith("model.value_") and config.model.vf_share_layers:
            return "policy" if self.formula in (formulas.ppo, formulas.a3c, formulas.marwil) else None
        if name.startswith("model.actor.encoder") and getattr(config, "use_state_preprocessor", False):
            return "value"
        if name.endswith("log_std") and getattr(config, "fixed_spread", False):
            return None
        return "value" if name.startswith(("critic.", "model.value_")) else "policy"


def one_step_repeated(model):
    """Demonstrations from which every draw is the same."""
    demos = demos_for(model)
    return demos.with_columns(**{x: demos[x][np.zeros(demos.steps, int)] for x in ("obs", "new_obs", "actions")})


@pytest.fixture(
    params=[
        pytest.param((name, space, options), id=f"{name}-{label}-{type(space).__name__}")
        for name, label, action_spaces, options in VARIANTS
        for space in action_spaces
    ]
)
def case(request):
    return Case(*request.param)


def test_every_learner_is_covered():
    assert {name for name, *_ in VARIANTS} == set(ALGORITHMS) - {"world"}  # which caps its gradients on purpose


def test_gradients_are_the_slopes_of_the_losses(case):
    for group, gradients in case.update().items():
        loss, step = case.loss(group, {}), 2e-3
        for name, gradient in gradients.items():
            direction = torch.randn_like(gradient)
            direction /= direction.norm()
            # The slopes to either side enclose the true one, even next to a kink such as PPO's clip.
            low, high = sorted((case.loss(group, {name: x * direction}) - loss) / x for x in (step, -step))
            rounding = 3e-4 * max(1, abs(loss))
            assert low - rounding <= (gradient * direction).sum() <= high + rounding, (group, name)


def test_an_update_moves_each_parameter_down_its_own_loss_and_no_other(case):
    gradients, after = case.update(), dict(case.algorithm.named_parameters())
    changes = {name: (after[name] - old).detach() for name, old in case.before.named_parameters()}
    for name, change in changes.items():
        if group := case.group_of(name):
            assert [x for x in gradients if name in gradients[x]] == [group], name
            assert change.any() and (change * gradients[group][name] <= 0).all(), name
        elif name.startswith("targets."):
            gap = case.algorithm.get_parameter(name.removeprefix("targets.")) - case.before.get_parameter(name)
            torch.testing.assert_close(
                change, getattr(case.algorithm.config, "tau", 1) * gap.detach(), atol=1e-6, rtol=0
            )
        else:
            assert not change.any(), name
    for group, members in gradients.items():
        assert case.loss(group, {name: changes[name] for name in members}) < case.loss(group, {}), group


@pytest.mark.parametrize("name", ["td3", "td3bc"])
def test_a_delayed_actor_and_the_targets_sit_out_every_second_update(name):
    case = Case(name, TORQUE, {})
    case.update()
    before = copy.deepcopy(dict(case.algorithm.named_parameters()))
    case.learner.update(case.batch)
    moved = {name for name, x in case.algorithm.named_parameters() if not torch.equal(x, before[name])}
    assert moved == {name for name in before if name.startswith("critic.")}
