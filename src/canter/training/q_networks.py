"""The policies and critics of the algorithms that learn from replay."""

import math
from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.data import Bounded, Categorical
from canter.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    IndependentNormal,
    OrnsteinUhlenbeckProcessModule,
    QValueModule,
    TanhNormal,
)
from canter.training.encoder import FEATURES, Encoder
from canter.training.flat_actions import ACTION, ContinuousAction, DiscreteAction, JointMask
from canter.training.heads import WithScale
from canter.training.networks import Policy, make_network
from canter.training.task import Task

MASK = "_mask"
_OU_PULL = 0.15


def flat_action(policy: Policy) -> Any:
    return next(module for module in policy.modules() if isinstance(module, ContinuousAction | DiscreteAction))


def _policy(encoder: Encoder, actor: list[Any], action: Any, *exploration: Any) -> Policy:
    decoder = TensorDictModule(action, [ACTION], list(action.specs))
    return Policy(encoder, TensorDictSequential(*actor), *exploration, decoder)


def greedy_policy(task: Task, settings: Any) -> Policy:
    encoder, action = Encoder(task.observation_specs, settings.normalize_observations), DiscreteAction(task)
    spec, mask = Categorical(action.width), MASK if action.mask_keys else None
    actor = [
        TensorDictModule(make_network(encoder, action.width, settings), [FEATURES], ["action_value"]),
        *([TensorDictModule(JointMask(action), action.mask_keys, [MASK])] if mask else []),
        QValueModule(action_mask_key=mask, out_keys=[ACTION, "action_value", "chosen_action_value"], spec=spec),
    ]
    falling = max(1, round(settings.exploration_fraction * settings.steps))
    exploration = EGreedyModule(spec, 1.0, settings.final_epsilon, falling, action_key=ACTION, action_mask_key=mask)
    return _policy(encoder, actor, action, exploration)


def deterministic_policy(task: Task, settings: Any) -> Policy:
    encoder, action = Encoder(task.observation_specs, settings.normalize_observations), ContinuousAction(task)
    network = nn.Sequential(make_network(encoder, action.width, settings), nn.Tanh())
    level = Bounded(-1, 1, (action.width,)), settings.noise, settings.noise
    exploration: Any = AdditiveGaussianModule(*level, action_key=ACTION)
    if settings.noise_type == "ou":
        sigma = math.sqrt(_OU_PULL * (2 - _OU_PULL))  # The process then has a deviation of 1.
        exploration = OrnsteinUhlenbeckProcessModule(
            *level, theta=_OU_PULL, sigma=sigma, dt=1, action_key=ACTION, is_init_key=None
        )
    return _policy(encoder, [TensorDictModule(network, [FEATURES], [ACTION])], action, exploration)


class _LocAndScale(nn.Module):
    def forward(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = outputs.chunk(2, -1)
        return loc, log_scale.clamp(-10, 2).exp()


def squashed_policy(task: Task, settings: Any) -> Policy:
    encoder, action = Encoder(task.observation_specs, settings.normalize_observations), ContinuousAction(task)
    network = nn.Sequential(make_network(encoder, 2 * action.width, settings), _LocAndScale())
    draw = ProbabilisticTensorDictModule(["loc", "scale"], [ACTION], distribution_class=TanhNormal)
    return _policy(encoder, [TensorDictModule(network, [FEATURES], ["loc", "scale"]), draw], action)


def cloning_policy(task: Task, settings: Any) -> Policy:
    """A normal around a squashed mean. Stored actions often lie on the bounds, where TanhNormal has no mass."""
    encoder, action = Encoder(task.observation_specs, settings.normalize_observations), ContinuousAction(task)
    network = nn.Sequential(make_network(encoder, action.width, settings), nn.Tanh(), WithScale(action.width, 0.0))
    draw = ProbabilisticTensorDictModule(["loc", "scale"], [ACTION], distribution_class=IndependentNormal)
    return _policy(encoder, [TensorDictModule(network, [FEATURES], ["loc", "scale"]), draw], action)


def critics_for(policy: Policy, settings: Any, count: int) -> list[TensorDictModule]:
    width = flat_action(policy).width
    networks = [make_network(policy.encoder, 1, settings, extra_inputs=width) for _ in range(count)]
    return [TensorDictModule(network, [FEATURES, ACTION], ["state_action_value"]) for network in networks]
