"""Deep Q-learning (Mnih et al., 2015) and double Q-learning (van Hasselt et al., 2016)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter.data.keys import Leaves, under
from canter.modules.actors import Spec
from canter.modules.program import BatchShape, Call, Step, flatten, run
from canter.modules.q_value import Greedy, QValueActor, QValueModule, action_space_of, allowed
from canter.objectives.loss import Terms
from canter.objectives.off_policy import OffPolicyLoss, action_index, next_step
from canter.objectives.returns import quantile_huber


def greedy_value(q_values: Tensor, ranking: Tensor, mask: Tensor | None) -> Tensor:
    """Q(s, argmax_a ranking(s, a)) over the actions that `mask` allows. From [*batch, actions] to [*batch]."""
    return q_values.gather(-1, allowed(ranking, mask).argmax(-1, keepdim=True)).squeeze(-1)


class DQNLoss(OffPolicyLoss):
    """Outputs "loss", the distance from Q(s, a) to r + gamma Q'(s', a'), where a' is the best allowed action:
    by Q', or with `double_dqn` by Q. Q is `value_network`, and Q' its target if `delay_value`, and else Q itself.
    `action_space` is "categorical", "one_hot" or a spec, and defaults to that of the network's `QValueModule`.
    The mask is the one that the network's `QValueModule` reads, or else "action_mask" if the batch has it.
    """

    default_keys = {**OffPolicyLoss.default_keys, "action_value": "action_value", "action_mask": "action_mask"}

    def __init__(
        self,
        value_network: TensorDictModuleBase | nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | Spec | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__(loss_function, reduction)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn needs a target network: pass delay_value=True.")
        space = None if action_space is None else action_space_of(action_space)
        if not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=space)
        self.value_network, self.double_dqn, self._masked = value_network, double_dqn, False
        for greedy in value_network.modules():
            if isinstance(greedy, QValueModule):
                space, self._masked = space or greedy.action_space, greedy.action_mask_key is not None
                action, action_value, _ = greedy.out_keys
                self.set_keys(action=action, action_value=action_value, action_mask=greedy.action_mask_key)
        if space is None:
            raise ValueError("DQNLoss needs action_space, unless the network has a QValueModule.")
        self.action_space = space
        self._delay(value_network=delay_value)
        self._fixed += "value_network", "action_space"
        self._follow()

    def _wire(self) -> None:
        self._online, self._target = valuing_steps(self.value_network), valuing_steps(self._target_of("value_network"))

    def _outputs(self, steps: list[Step], values: Leaves, batch: BatchShape) -> Leaves:
        key = self.tensor_keys.action_value
        return run(steps, {name: v for name, v in values.items() if name != key}, batch)

    def _values(self, steps: list[Step], values: Leaves, batch: BatchShape) -> Tensor:
        return self._fetch(self._outputs(steps, values, batch), self.tensor_keys.action_value)

    @torch.no_grad()
    def _next(self, values: Leaves, batch: BatchShape) -> tuple[Leaves, Tensor]:
        """The target network's outputs at s', and a' as [*batch, 1]."""
        keys = self.tensor_keys
        next_values, next_batch = next_step(values, batch)
        mask = self._fetch(next_values, keys.action_mask) if self._masked else next_values.get(keys.action_mask)
        outputs = self._outputs(self._target, next_values, next_batch)
        ranking = self._fetch(outputs, keys.action_value)
        self._check_scalar(ranking.shape[:-1], self._fetch(values, under("next", keys.reward)))
        if self.double_dqn:
            ranking = self._values(self._online, next_values, next_batch)
        return outputs, allowed(ranking, mask).argmax(-1, keepdim=True)

    def _stored_index(self, values: Leaves, action_value: Tensor) -> Tensor:
        key = self.tensor_keys.action
        return action_index(self._fetch(values, key), self.action_space, action_value.shape, key)

    def _estimates(self, values: Leaves, batch: BatchShape) -> tuple[Tensor, Tensor, Tensor]:
        """Q(s, .), Q(s, a) and the target."""
        following, best = self._next(values, batch)
        next_value = following[self.tensor_keys.action_value].gather(-1, best).squeeze(-1)
        target = self._td_target(next_value, values, batch).detach()
        action_value = self._values(self._online, values, batch)
        return action_value, action_value.gather(-1, self._stored_index(values, action_value)).squeeze(-1), target

    def _td_loss(self, chosen: Tensor, target: Tensor, values: Leaves) -> Tensor:
        losses, key = self._td_losses(chosen.unsqueeze(0), target, values).squeeze(0), self.tensor_keys.priority
        values[key] = values[key].unsqueeze(-1)
        return self._reduce(losses, values)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        _, chosen, target = self._estimates(values, batch)
        return {"loss": self._td_loss(chosen, target, values)}


class QuantileDQNLoss(DQNLoss):
    """QR-DQN (Dabney et al., 2018). `value_network` also writes "action_quantiles", [*batch, actions, quantiles], whose
    means are its action values. Outputs "loss": the quantile Huber loss, summed over the quantiles of Q(s, a).
    """

    default_keys = {**DQNLoss.default_keys, "action_quantiles": "action_quantiles"}
    squares_td_error = False

    def __init__(
        self,
        value_network: TensorDictModuleBase,
        *,
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | Spec | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__(
            value_network,
            delay_value=delay_value,
            double_dqn=double_dqn,
            action_space=action_space,
            reduction=reduction,
        )
        self._fixed += ("loss_function",)

    def _quantiles(self, outputs: Leaves, index: Tensor) -> Tensor:
        quantiles = self._fetch(outputs, self.tensor_keys.action_quantiles)
        return quantiles.gather(-2, index.unsqueeze(-1).expand(*index.shape, quantiles.shape[-1])).squeeze(-2)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        following = self._quantiles(*self._next(values, batch))
        target = self._td_targets(following, following.shape[:-1], values, batch).detach()
        outputs = self._outputs(self._online, values, batch)
        chosen = self._quantiles(outputs, self._stored_index(values, outputs[self.tensor_keys.action_value]))
        values[self.tensor_keys.priority] = (chosen.detach().mean(-1) - target.mean(-1)).abs().unsqueeze(-1)
        return {"loss": self._reduce(quantile_huber(chosen, target) * chosen.shape[-1], values)}


class QRegressionLoss(DQNLoss):
    """Outputs "loss", half the squared distance from Q(s, a) to the batch's "value_target", and "pred_value"."""

    def __init__(self, value_network: TensorDictModuleBase) -> None:
        super().__init__(value_network, delay_value=False)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        action_value = self._values(self._online, values, batch)
        chosen = action_value.gather(-1, self._stored_index(values, action_value)).squeeze(-1)
        errors = chosen - self._fetch(values, "value_target").squeeze(-1)
        return {"loss": self._reduce(errors.square(), values) / 2, "pred_value": self._average(chosen, values)}


def valuing_steps(network: TensorDictModuleBase) -> list[Step]:
    """The steps before the action is chosen."""
    steps = flatten(network)
    choosing = (i for i, step in enumerate(steps) if isinstance(step, Call) and isinstance(step.function, Greedy))
    return steps[: next(choosing, None)]
