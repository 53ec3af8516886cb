"""What the losses that learn from replayed transitions share: target networks and the bootstrapped target."""

from typing import TypeVar

import torch
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.keys import Key, Leaves, inside, under
from canter.data.specs import Device
from canter.modules.program import BatchShape, Step, run
from canter.objectives.critics import Critics, Encoded, Networks, ensemble
from canter.objectives.keyed import aligned, per_sample
from canter.objectives.loss import LossModule, Terms, ValueEstimators, distance_of
from canter.objectives.scoring import choices
from canter.objectives.targets import target_of
from canter.objectives.value import td_lambda_return_estimate

LossT = TypeVar("LossT", bound="OffPolicyLoss")


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float, steps: Tensor | None) -> Tensor:
    """r + gamma^n V(s'), or r where terminated. n is `steps`, or 1. All are [*batch], to which `steps` broadcasts."""
    future = torch.where(terminated.bool(), 0, next_value)
    return torch.add(reward, future, alpha=gamma) if steps is None else torch.addcmul(reward, gamma**steps, future)


def td_priority(q_values: Tensor, target: Tensor, squared: bool) -> Tensor:
    """max_i |Q_i - y|, or its square. `q_values` is [critics, *batch], and `target` [*batch]."""
    errors = q_values.detach() - target
    return (errors.square_() if squared else errors.abs_()).amax(0)


def action_index(action: Tensor, space: str, values_shape: torch.Size, key: Key) -> Tensor:
    """A "categorical" or "one_hot" action as [*batch, 1], to gather from values of [*batch, actions]."""
    if space == "one_hot":
        if action.shape != values_shape:
            raise ValueError(
                f"{key!r} has shape {list(action.shape)}, but one-hot actions would have "
                f"{list(values_shape)}. For indices, pass action_space='categorical'."
            )
        action = action.long().argmax(-1)
    return per_sample(action, values_shape[:-1], key).long().unsqueeze(-1)


class OffPolicyLoss(LossModule):
    """The target is r + gamma^n V(s'), without V where the episode terminated. n is "steps_to_next_obs", or 1.
    `loss_function` is the distance to it: "l1", "l2" or "smooth_l1". Calling the loss writes each sample's "td_error"
    into the batch, for prioritised replay: its square if `squares_td_error`, and else its size, as in TorchRL.
    """

    default_keys = {**LossModule.default_keys, "action": "action", "priority": "td_error"}
    squares_td_error = True
    _written = ("priority",)
    _scratch_keys = "value", "advantage", "value_target", "log_prob", "pred_val"
    _fixed: tuple[str, ...] = "delay_actor", "delay_qvalue", "delay_value"

    def __init__(self, loss_function: str, reduction: str | None) -> None:
        super().__init__(reduction)
        distance_of(loss_function)
        self.loss_function, self.gamma, self.lmbda = loss_function, 0.99, 0.0

    def _delay(self, **delayed: bool) -> None:
        """Give each named network a `target_NAME`, which is None if it is not delayed."""
        self._delayed = tuple(name for name, delay in delayed.items() if delay)
        memo: dict[int, object] = {}
        for name, delay in delayed.items():
            target = target_of(getattr(self, name), memo) if delay else None
            setattr(self, f"target_{name}", target)
            self._fixed += (name if delay else f"target_{name}",)  # A target would stay a copy of the old network.

    def make_value_estimator(
        self: LossT,
        value_type: ValueEstimators = ValueEstimators.TD0,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        device: Device = None,
    ) -> LossT:
        """Set the discount `gamma`. A `value_type` of TD1, or TDLambda with `lmbda`, needs time last in the batch.

        Both are kept as numbers, so `device` makes no difference.
        """
        shares = {ValueEstimators.TD0: 0.0, ValueEstimators.TD1: 1.0, ValueEstimators.TDLambda: lmbda}
        if ValueEstimators(value_type) not in shares:
            raise ValueError(f"{type(self).__name__} takes TD0, TD1 or TDLambda, not {value_type}.")
        if not (0 <= gamma <= 1 and 0 <= lmbda <= 1):
            raise ValueError(f"gamma and lmbda must be from 0 to 1, not {gamma} and {lmbda}.")
        self.gamma, self.lmbda = float(gamma), float(shares[ValueEstimators(value_type)])
        return self

    def _td_target(self, next_value: Tensor, values: Leaves, batch: BatchShape) -> Tensor:
        """The target, in the shape of `next_value`, which has one value per sample."""
        return self._td_targets(next_value, next_value.shape, values, batch)

    def _td_targets(self, next_value: Tensor, shape: torch.Size, values: Leaves, batch: BatchShape) -> Tensor:
        """For samples of `shape`, to which `next_value` may add an axis of quantiles or atoms."""
        reward, *flags = self._outcome(values)
        several = next_value.ndim > len(shape)
        # An env's flags are shared by all its agents.
        flags = [flag if flag.numel() == reward.numel() else flag.expand_as(reward) for flag in flags]
        reward = per_sample(reward, shape, self.tensor_keys.reward).to(next_value.dtype)
        terminated, steps = per_sample(flags[1], shape, self.tensor_keys.terminated), values.get("steps_to_next_obs")
        if self.lmbda:
            if several:
                raise ValueError("Critics of quantiles or atoms learn by TD0 alone.")
            if steps is not None or len(batch.size) < 1:
                raise ValueError("TD1 and TDLambda need one-step transitions, with time as the last dimension.")
            columns = [x.reshape(*shape, 1) for x in (next_value, reward, *flags)]
            return td_lambda_return_estimate(self.gamma, self.lmbda, *columns, time_dim=len(batch.size) - 1)[..., 0]
        if steps is not None:
            steps = aligned(per_sample(steps, batch.size, "steps_to_next_obs").to(next_value.dtype), next_value)
        if several:
            reward, terminated = reward.unsqueeze(-1), terminated.unsqueeze(-1)
        return td_target(reward, next_value, terminated, self.gamma, steps)

    def _scalar(self, q_values: Tensor, values: Leaves) -> Tensor:
        """`q_values`, of [critics, *batch], unless they have a further axis."""
        self._check_scalar(q_values.shape[1:], self._fetch(values, under("next", self.tensor_keys.reward)))
        return q_values

    def _td_losses(self, q_values: Tensor, target: Tensor, values: Leaves) -> Tensor:
        """Each critic's distance to the target, [critics, *batch]. Writes the priority."""
        values[self.tensor_keys.priority] = td_priority(q_values, target, self.squares_td_error)
        return distance_of(self.loss_function)(q_values, target.expand_as(q_values))


def check_network(name: str, network: object) -> None:
    if not hasattr(network, "in_keys"):
        raise TypeError(f"{name} must be a TensorDict module, not a {type(network).__name__}.")


def next_step(values: Leaves, batch: BatchShape) -> tuple[Leaves, BatchShape]:
    """What is under "next", as a batch of its own."""
    groups = {path[1:]: dims for path, dims in (batch.groups or {}).items() if path[0] == "next" and path[1:]}
    return inside(values, "next"), BatchShape(batch.size, groups)


class ActorCriticLoss(OffPolicyLoss):
    """`actor_network` acts, and `qvalue_network` gives Q(s, a). That is a list of `num_qvalue_nets` critics, or one
    that is copied with other weights. The attribute lists them all. A trunk that the networks start with runs once, and
    with `separate_losses` only the actor's terms train it. `delay_actor` and `delay_qvalue`, where a loss has them,
    bootstrap from target networks. Without `with_actor`, `terms` leaves out the actor's.
    """

    default_keys = {**OffPolicyLoss.default_keys, "state_action_value": "state_action_value"}
    _critics_name = "qvalue_network"
    _critics_key = "state_action_value"  # Which of the keys the critics write.
    _wide = False  # Whether they give several numbers for a sample.

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic: Networks,
        count: int,
        delays: tuple[bool, bool],
        loss_function: str,
        separate_losses: bool,
        reduction: str | None,
        **others: nn.Module,
    ) -> None:
        super().__init__(loss_function, reduction)
        critics = ensemble(critic, count, [actor_network, *others.values()])
        for name, network in {"actor_network": actor_network, self._critics_name: critics, **others}.items():
            for part in network if network is critics else [network]:
                check_network(name, part)
            setattr(self, name, network)
        self.num_qvalue_nets, self.separate_losses, self._others = count, separate_losses, list(others)
        self._delay(**dict(zip(("actor_network", self._critics_name), delays, strict=True)))
        self._fixed += "num_qvalue_nets", self._critics_name
        self._follow()

    def _wire(self) -> None:
        names, used = ("actor_network", self._critics_name), self.tensor_keys
        actor, critics = (getattr(self, name) for name in names)
        others = [getattr(self, name) for name in self._others]
        keys = used.action, getattr(used, self._critics_key)
        self._online = Critics(actor, critics, *keys, self.separate_losses, others, self._wide)
        target_actor, target_critics = map(self._target_of, names)
        self._target = Critics(target_actor, target_critics, *keys, wide=self._wide)

    def _policy_terms(self, state: Encoded, values: Leaves, diagnose: bool) -> Terms:
        raise NotImplementedError

    def _actor_part(self, values: Leaves, batch: BatchShape) -> Terms:
        return self._policy_terms(self._online.encode(values, batch), values, True)

    def _critic_part(self, values: Leaves, batch: BatchShape) -> Terms:
        terms = self.terms(values, batch, with_actor=False)  # type: ignore[call-arg]
        return {"td_error": values[self.tensor_keys.priority], **terms}

    def _stored_action(self, values: Leaves) -> Tensor:
        return self._fetch(values, self.tensor_keys.action).detach()

    def _act(self, networks: Critics, state: Encoded) -> Tensor:
        """The actor's action, without exploration."""
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return self._fetch(run(networks.actor, dict(state.actor), state.batch), self.tensor_keys.action)

    def _distribution(self, networks: Critics, state: Encoded) -> Distribution:
        return self._drawn_by(networks.actor, state.actor, state.batch)

    def _drawn_by(self, actor: list[Step], values: Leaves, batch: BatchShape) -> Distribution:
        found = choices(actor, dict(values), batch)
        if len(found) != 1 or found[0].action != self.tensor_keys.action:
            raise KeyError(
                f"{type(self).__name__} needs an actor that draws {self.tensor_keys.action!r} alone, but it draws "
                f"{[choice.action for choice in found]}. See set_keys(action=...)."
            )
        return found[0].distribution
