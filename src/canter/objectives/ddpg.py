"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import torch
from tensordict.nn import TensorDictModuleBase

from canter.data.keys import Leaves, as_key, path_of
from canter.modules.program import BatchShape
from canter.objectives.critics import Encoded
from canter.objectives.loss import Terms, term
from canter.objectives.off_policy import ActorCriticLoss, next_step


class DDPGLoss(ActorCriticLoss):
    """Outputs "loss_actor", -Q(s, pi(s)), and "loss_value", the distance from Q(s, a) to r + gamma Q'(s', pi'(s')).
    Q is `value_network`, and `delay_value` gives it a target.
    The action is the actor's output that Q reads, under whichever key.
    For logging: "td_error", "pred_value", "target_value", "pred_value_max" and "target_value_max".
    """

    _critics_name = "value_network"
    loss_value, loss_actor = term("_critic_part", "loss_value"), term("_actor_part", "loss_actor")

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        value_network: TensorDictModuleBase,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        delays = delay_actor, delay_value
        super().__init__(actor_network, value_network, 1, delays, loss_function, separate_losses, reduction)
        read = [as_key(key) for key in actor_network.out_keys if key in self.value_network[0].in_keys]
        if read and self.tensor_keys.action not in read:
            self.set_keys(action=([key for key in read if path_of(key)[-1] == "action"] or read)[-1])

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        with torch.no_grad():
            next_state = self._target.encode(*next_step(values, batch))
            next_q = self._target.values(next_state, self._act(self._target, next_state))
            target = self._td_target(self._scalar(next_q, values)[0], values, batch)
        state = self._online.encode(values, batch)
        q_values = self._online.values(state, self._stored_action(values))
        terms = {"loss_value": self._reduce(self._td_losses(q_values, target, values).squeeze(0), values)}
        if with_actor:
            terms.update(self._policy_terms(state, values, diagnose))
        if diagnose:
            logged = {"pred_value": q_values.detach()[0], "target_value": target}
            terms.update(logged, td_error=values[self.tensor_keys.priority])
            terms.update({f"{name}_max": value.max() for name, value in logged.items()})
        return terms

    def _policy_terms(self, state: Encoded, values: Leaves, diagnose: bool) -> Terms:
        policy_q = self._online.values(state, self._act(self._online, state), frozen=True)
        return {"loss_actor": -self._reduce(policy_q.squeeze(0), values)}
