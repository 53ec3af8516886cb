"""Deep Q-learning (Mnih et al., 2015) and double Q-learning (van Hasselt et al., 2016)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter.data.keys import Leaves, under
from canter.modules.actors import Spec
from canter.modules.program import BatchShape, Call, Step, flatten, run
from canter.modules.q_value import Greedy, QValueActor, QValueModule, action_space_of, allowed
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms
from canter.objectives.off_policy import OffPolicyLoss, next_step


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
        self._online, self._target = _valuing(self.value_network), _valuing(self._target_of("value_network"))

    def _values(self, steps: list[Step], values: Leaves, batch: BatchShape) -> Tensor:
        key = self.tensor_keys.action_value
        return self._fetch(run(steps, {name: v for name, v in values.items() if name != key}, batch), key)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        keys = self.tensor_keys
        with torch.no_grad():
            next_values, next_batch = next_step(values, batch)
            mask = self._fetch(next_values, keys.action_mask) if self._masked else next_values.get(keys.action_mask)
            next_q = self._values(self._target, next_values, next_batch)
            self._check_scalar(next_q.shape[:-1], self._fetch(values, under("next", keys.reward)))
            ranking = self._values(self._online, next_values, next_batch) if self.double_dqn else next_q
            target = self._td_target(greedy_value(next_q, ranking, mask), values, batch)
        action_value, action = self._values(self._online, values, batch), self._fetch(values, keys.action)
        if self.action_space == "one_hot":
            if action.shape != action_value.shape:
                raise ValueError(
                    f"{keys.action!r} has shape {list(action.shape)}, but one-hot actions would have "
                    f"{list(action_value.shape)}. For indices, pass action_space='categorical'."
                )
            action = action.long().argmax(-1)
        index = per_sample(action, target.shape, keys.action).long().unsqueeze(-1)
        losses = self._td_losses(action_value.gather(-1, index).movedim(-1, 0), target, values).squeeze(0)
        values[keys.priority] = values[keys.priority].unsqueeze(-1)
        return {"loss": self._reduce(losses, values)}


def _valuing(network: TensorDictModuleBase) -> list[Step]:
    """The steps before the action is chosen."""
    steps = flatten(network)
    choosing = (i for i, step in enumerate(steps) if isinstance(step, Call) and isinstance(step.function, Greedy))
    return steps[: next(choosing, None)]
