"""Soft actor-critic, with a learnt entropy weight (Haarnoja et al., 2018)."""

from typing import cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter.data.keys import Leaves, path_of
from canter.modules.actors import Spec
from canter.modules.batch_renorm import BatchRenorm1d, batch_norms_in, in_mode
from canter.modules.program import BatchShape, flatten
from canter.objectives.critics import Encoded, Networks
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms, term
from canter.objectives.off_policy import next_step, td_priority
from canter.objectives.returns import Returns
from canter.objectives.soft import TermwiseSoftLoss, soft_value


class SACLoss(TermwiseSoftLoss):
    """With V(s) = min_i Q_i(s, a) - alpha log pi(a | s) for a fresh a, outputs "loss_actor", -V(s), and "loss_qvalue",
    the critics' summed distances to r + gamma V'(s'). Also "loss_alpha", "alpha" and "entropy".

    With `returns`, `Quantiles` or `Atoms`, the critics give a distribution. With `joint_batch` they take (s, a) and
    (s', a') in one pass, so that batch norm sees both. Then, or with any `BatchRenorm1d`, each network uses a batch's
    statistics only in its own loss. a' is always the present policy's, so `delay_actor` makes no difference.
    """

    squares_td_error = False
    joint_batch = False
    qvalue_v2_loss = term("_critic_part", "loss_qvalue")

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        returns: Returns | None = None,
        joint_batch: bool = False,
    ) -> None:
        delays = False, delay_qvalue
        super().__init__(
            actor_network, qvalue_network, num_qvalue_nets, delays, loss_function, separate_losses, reduction
        )
        self._regularise(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.returns, self.joint_batch, self._wide = returns, joint_batch, returns is not None
        self._fixed += "returns", "joint_batch"
        self._wire()

    def _wire(self) -> None:
        super()._wire()
        self._acting = flatten(self.actor_network)
        valuing = self.get_submodule("qvalue_network")
        networks = cast(list[TensorDictModuleBase], [self.actor_network, *valuing.children()])
        self._read = {key for network in networks for key in network.in_keys}
        found = batch_norms_in(self)
        switched = found if self.joint_batch or any(isinstance(norm, BatchRenorm1d) for norm in found) else []
        self._actor_norms, critics, targets = (
            [norm for norm in batch_norms_in(cast(nn.Module, network)) if norm in switched]
            for network in (self.actor_network, valuing, self._target_of("qvalue_network"))
        )
        self._critic_norms, self._target_norms = [norm for norm in critics if norm not in self._actor_norms], targets

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        alpha, state = self._alpha(), None
        with in_mode(self._actor_norms, False), in_mode(self._critic_norms, self.training):
            if self.joint_batch:
                outputs, next_outputs, next_log_prob = self._together(values, batch)
            else:
                next_outputs, next_log_prob = self._next(values, batch)
                state = self._online.encode(values, batch)
                outputs = self._online.values(state, self._stored_action(values))
        losses = self._critic_losses(outputs, next_outputs, next_log_prob, alpha, values, batch)
        terms = {"loss_qvalue": self._reduce(losses, values)}
        if with_actor:
            terms.update(self._actor_part(values, batch, state, alpha))
            del terms["log_prob"]
        return terms

    def _actor_part(
        self, values: Leaves, batch: BatchShape, state: Encoded | None = None, alpha: Tensor | None = None
    ) -> Terms:
        with in_mode(self._actor_norms, self.training), in_mode(self._critic_norms, False):
            if state is None or self._actor_norms:
                state = self._online.encode(values, batch)
            return self._actor_terms(state, self._alpha() if alpha is None else alpha, values)

    @torch.no_grad()
    def _next(self, values: Leaves, batch: BatchShape) -> tuple[Tensor, Tensor]:
        """The target critics' outputs for (s', a'), and log pi(a' | s')."""
        with in_mode(self._target_norms, False):
            state = self._target.encode(*next_step(values, batch))
            action, log_prob = self._draw(self._distribution(self._target, state))
            return self._target.values(state, action), log_prob

    def _together(self, values: Leaves, batch: BatchShape) -> tuple[Tensor, Tensor, Tensor]:
        """The critics' outputs for (s, a), and then what `_next` gives."""
        if not batch.size:
            raise ValueError("A joint batch needs samples along a first dimension.")
        next_values, next_batch = next_step(values, batch)
        with torch.no_grad():
            next_action, next_log_prob = self._draw(self._drawn_by(self._acting, next_values, next_batch))
        # What follows a terminated step may be NaN, which would spread to the whole batch.
        both = {
            key: torch.cat([values[key], x.detach().nan_to_num()])
            for key, x in next_values.items()
            if key in values and not self._read.isdisjoint((key, path_of(key)[0]))
        }
        doubled = BatchShape((2 * batch.size[0], *batch.size[1:]), batch.groups)
        actions = torch.cat([self._stored_action(values), next_action.nan_to_num()])
        outputs, next_outputs = self._online.values(self._online.encode(both, doubled), actions).chunk(2, 1)
        if self._delayed:
            with torch.no_grad(), in_mode(self._target_norms, self.training):
                next_outputs = self._target.values(self._target.encode(both, doubled), actions).chunk(2, 1)[1]
        return outputs, next_outputs.detach(), next_log_prob

    def _critic_losses(
        self, outputs: Tensor, following: Tensor, log_prob: Tensor, alpha: Tensor, values: Leaves, batch: BatchShape
    ) -> Tensor:
        if (returns := self.returns) is None:
            next_value = soft_value(self._scalar(following, values).amin(0), log_prob, alpha)
            return self._td_losses(outputs, self._td_target(next_value, values, batch).detach(), values).sum(0)
        shape = self._scalar(following[..., 0], values).shape[1:]
        with torch.no_grad():
            cost = (alpha * per_sample(log_prob, shape, "The log-probability")).unsqueeze(-1)
            target = returns.target(following, lambda z: self._td_targets(z - cost, shape, values, batch))
            values[self.tensor_keys.priority] = td_priority(returns.means(outputs), returns.target_mean(target), False)
        return returns.losses(outputs, target).sum(0)

    def _actor_terms(self, state: Encoded, alpha: Tensor, values: Leaves) -> Terms:
        action, log_prob = self._draw(self._distribution(self._online, state))
        outputs = self._online.values(state, action, frozen=True)
        worth = outputs.min(0).values if self.returns is None else self.returns.worth(outputs)
        loss = -self._reduce(soft_value(worth, log_prob, alpha), values)
        alpha_terms = self._alpha_terms(self.log_alpha, action, log_prob, values)
        return {"loss_actor": loss, "log_prob": log_prob.detach(), **alpha_terms}
