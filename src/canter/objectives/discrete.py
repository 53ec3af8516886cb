"""SAC (Christodoulou, 2019), CQL and IQL for discrete actions, whose critics give a value for each action."""

import math

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.keys import Leaves
from canter.modules.actors import Spec
from canter.modules.program import BatchShape
from canter.modules.q_value import action_space_of, allowed
from canter.objectives.critics import Critics, Encoded, Networks
from canter.objectives.dqn import DQNLoss
from canter.objectives.iql import IQLLoss
from canter.objectives.loss import Terms, term
from canter.objectives.off_policy import action_index, next_step
from canter.objectives.soft import TermwiseSoftLoss


def _log_chances(distribution: Distribution) -> Tensor:
    if not isinstance(logits := getattr(distribution, "logits", None), Tensor):
        raise TypeError(
            f"This loss needs an actor that draws one of some actions, not a {type(distribution).__name__}."
        )
    return logits.log_softmax(-1)


def _chances(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """pi and log pi, [*batch, actions]. The second is 0 for a masked action."""
    log_chances = _log_chances(distribution)
    chances = log_chances.exp()
    return chances, torch.where(chances > 0, log_chances, 0)


def _space_of(action_space: str | Spec | None, actor: nn.Module, loss: str) -> str:
    if (given := getattr(actor, "spec", None) if action_space is None else action_space) is None:
        raise ValueError(f"{loss} needs action_space, unless the actor has a spec.")
    return action_space_of(given)


def _at(action_values: Tensor, index: Tensor) -> Tensor:
    """From [critics, *batch, actions] and [*batch, 1] to [critics, *batch]."""
    return action_values.gather(-1, index.expand(len(action_values), *index.shape)).squeeze(-1)


class DiscreteSACLoss(TermwiseSoftLoss):
    """With V(s) = sum_a pi(a | s) (min_i Q_i(s, a) - alpha log pi(a | s)), outputs "loss_actor", -V(s), and
    "loss_qvalue", the critics' summed distances to r + gamma V'(s'). Also "loss_alpha", "alpha" and "entropy".

    The critics write "action_value", [*batch, actions]. `action_space` is "categorical", "one_hot" or a spec. A
    `target_entropy` of "auto" is `target_entropy_weight` times the log of `num_actions`, or without that of the
    number of actions that each sample's mask allows. Near 1, the weight lets alpha grow without end.
    """

    default_keys = {**TermwiseSoftLoss.default_keys, "action_value": "action_value"}
    squares_td_error = False
    _critics_key, _wide = "action_value", True

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        action_space: str | Spec | None = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        delays = False, delay_qvalue
        super().__init__(
            actor_network, qvalue_network, num_qvalue_nets, delays, loss_function, separate_losses, reduction
        )
        if target_entropy == "auto" and num_actions is not None:
            target_entropy = target_entropy_weight * math.log(num_actions)
        self._regularise(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, None)
        self.action_space = _space_of(action_space, actor_network, "DiscreteSACLoss")
        self.target_entropy_weight = target_entropy_weight
        self._fixed += "action_space", "num_actions", "target_entropy_weight"

    def _automatic_entropy(self) -> float | None:
        return None

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        alpha, stored = self._alpha(), self._stored_action(values)
        with torch.no_grad():
            next_state = self._target.encode(*next_step(values, batch))
            chances, log_chances = _chances(self._distribution(self._target, next_state))
            next_q = self._target.values(next_state, stored).amin(0)
            target = self._td_target((chances * (next_q - alpha * log_chances)).sum(-1), values, batch)
        state = self._online.encode(values, batch)
        q_values = self._online.values(state, stored)
        index = action_index(stored, self.action_space, q_values.shape[1:], self.tensor_keys.action)
        terms = {"loss_qvalue": self._reduce(self._td_losses(_at(q_values, index), target, values).sum(0), values)}
        if with_actor:
            terms.update(self._expected_terms(state, q_values, alpha, values))
            del terms["log_prob"]
        return terms

    def _policy_terms(self, state: Encoded, values: Leaves, diagnose: bool) -> Terms:
        q_values = self._online.values(state, values.get(self.tensor_keys.action, self.log_alpha))
        return self._expected_terms(state, q_values, self._alpha(), values)

    def _expected_terms(self, state: Encoded, q_values: Tensor, alpha: Tensor, values: Leaves) -> Terms:
        distribution = self._distribution(self._online, state)
        chances, log_chances = _chances(distribution)
        losses = (chances * (alpha * log_chances - q_values.detach().amin(0))).sum(-1)
        entropy = -(chances * log_chances).sum(-1).detach()
        terms = {"loss_actor": self._reduce(losses, values), "log_prob": -entropy}
        return terms | self._entropy_terms(self.log_alpha, entropy, self._goal(distribution, chances), values)

    def _goal(self, distribution: Distribution, chances: Tensor) -> float | Tensor:
        if self._entropy_goal is not None:
            return self._entropy_goal
        if (mask := getattr(distribution, "mask", None)) is None:
            return self.target_entropy_weight * math.log(chances.shape[-1])
        return self.target_entropy_weight * mask.sum(-1).clamp_min(1).log()


class DiscreteCQLLoss(DQNLoss):
    """Outputs "loss_qvalue", half of DQN's loss, and "loss_cql", log sum_b exp Q(s, b) - Q(s, a) over the allowed
    actions b, times `min_q_weight`. For logging: "td_error", "pred_value" and "target_value".
    """

    value_loss, cql_loss = term("terms", "loss_qvalue"), term("terms", "loss_cql")

    def __init__(
        self,
        value_network: TensorDictModuleBase | nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | Spec | None = None,
        reduction: str | None = None,
        double_dqn: bool = False,
        min_q_weight: float = 1.0,
    ) -> None:
        super().__init__(
            value_network,
            loss_function=loss_function,
            delay_value=delay_value,
            double_dqn=double_dqn,
            action_space=action_space,
            reduction=reduction,
        )
        self.min_q_weight = min_q_weight

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        action_value, chosen, target = self._estimates(values, batch)
        penalty = allowed(action_value, values.get(self.tensor_keys.action_mask)).logsumexp(-1) - chosen
        terms = {"loss_qvalue": 0.5 * self._td_loss(chosen, target, values)}
        terms["loss_cql"] = self.min_q_weight * self._reduce(penalty, values)
        if diagnose:
            logged = {"td_error": values[self.tensor_keys.priority], "pred_value": chosen, "target_value": target}
            terms.update({name: self._average(value, values) for name, value in logged.items()})
        return terms


class DiscreteIQLLoss(IQLLoss):
    """`IQLLoss` for critics that write "state_action_value" as [*batch, actions].

    `action_space` is "categorical", "one_hot" or a spec, and defaults to the actor's spec.
    """

    _wide = True

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        value_network: TensorDictModuleBase,
        *,
        action_space: str | Spec | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            value_network,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            temperature=temperature,
            expectile=expectile,
            separate_losses=separate_losses,
            reduction=reduction,
        )
        self.action_space = _space_of(action_space, actor_network, "DiscreteIQLLoss")
        self._fixed += ("action_space",)

    def _stored_values(self, networks: Critics, state: Encoded, stored: Tensor) -> Tensor:
        q_values = networks.values(state, stored)
        return _at(q_values, action_index(stored, self.action_space, q_values.shape[1:], self.tensor_keys.action))

    def _log_prob(self, state: Encoded, stored: Tensor) -> Tensor:
        log_chances = _log_chances(self._distribution(self._online, state))
        index = action_index(stored, self.action_space, log_chances.shape, self.tensor_keys.action)
        return log_chances.gather(-1, index).squeeze(-1)
